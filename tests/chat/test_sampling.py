import pytest

from kvferry.chat.request import Tool
from kvferry.core.errors import RequestError
from tests.support.chat_models import DOCK_TOOL, EOS_TOKEN_ID, VOCAB_SIZE, ChatModelHarness

NAN = float("nan")


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("temperature", NAN),
        ("temperature", -1.0),
        ("temperature", float("inf")),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", NAN),
        ("presence_penalty", 3.0),
        ("repetition_penalty", 0.0),
        ("n", 0),
        ("max_tokens", 0),
        ("thinking_budget", 2**64),
        ("logprobs", 21),
        ("logit_bias", {VOCAB_SIZE: 1.0}),
        ("logit_bias", {1: NAN}),
        ("stop_token_ids", (-1,)),
        ("stop", ("a",) * 65),
        ("prompt", (2**40,)),
        ("prompt", ()),
        ("tools", (DOCK_TOOL, DOCK_TOOL)),
        ("tools", (Tool(name='a"\n'),)),
        ("tool_choice", "required"),
        ("continue_final_message", True),
    ],
)
def test_invalid_value_is_rejected_with_its_parameter_name(model, param, value):
    with pytest.raises(RequestError) as error_info:
        model.prepare(**{param: value})
    assert (error_info.value.status, error_info.value.param) == (400, param)
    assert param in error_info.value.message or param == "tools"


def test_a_named_tool_must_exist(model):
    with pytest.raises(RequestError, match="'sail'"):
        model.prepare(tools=(DOCK_TOOL,), tool_choice="required", tool_name="sail")


def test_context_length_limits_prompt_and_max_tokens(model):
    size = len(model.prepare().tokens)
    assert model.prepare(max_model_len=size + 5, max_tokens=100).choices[0].params.max_tokens == 5
    assert model.prepare(max_model_len=size + 5, max_tokens=3).choices[0].params.max_tokens == 3
    with pytest.raises(
        RequestError, match=f"maximum context length is {size - 1} .* {size} tokens"
    ) as error_info:
        model.prepare(max_model_len=size - 1)
    assert error_info.value.code == "context_length_exceeded"


def test_checkpoint_defaults_apply_to_unset_fields(tmp_path):
    model = ChatModelHarness(
        tmp_path, generation_config={"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 6]}
    )
    params = model.prepare(top_k=-1, stop_token_ids=(9,)).choices[0].params
    assert (params.temperature, params.top_k, params.stop_token_ids) == (0.6, 0, (9, EOS_TOKEN_ID, 5, 6))
    assert params.constraint is None
    assert model.prepare(ignore_eos=True).choices[0].params.stop_token_ids == ()


def test_each_choice_has_a_distinct_seed(model):
    def get_seeds(**fields):
        return [choice.params.seed for choice in model.prepare(n=3, **fields).choices]

    assert get_seeds(seed=-7) == get_seeds(seed=-7)
    all_seeds = [*get_seeds(seed=1), *get_seeds(seed=2), *get_seeds(seed=2**70), *get_seeds(), *get_seeds()]
    assert len(set(all_seeds)) == 15
    assert all(0 <= seed < 2**63 for seed in all_seeds)
