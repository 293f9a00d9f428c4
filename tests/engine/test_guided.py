"""Structured output in a real engine."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import snapshot_download
from msgspec.structs import asdict

from kvferry.chat.codec import ChatCodec
from kvferry.chat.events import FinishEvent, ToolCallDelta, ToolCallStart
from kvferry.chat.request import GenerationRequest, OutputFormat, Tool
from tests.support.chat_models import DOCK_TOOL, TIDE_TOOL, crate, make_tool, make_user_message
from tests.support.engines import EngineHarness
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model

STOW = make_tool(
    "stow", deck={"enum": [10, 20]}, side={"enum": ["port", "starboard"]}, wet={"type": "boolean"}
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


async def generate(directory, *requests, vocab_size=VOCAB_SIZE, **settings):
    """Return the engine, and each choice's outputs and events."""
    codec = ChatCodec(directory)
    prepared = [await codec.prepare(request, 2048, vocab_size) for request in requests]
    choices = [(p.tokens, choice) for p in prepared for choice in p.choices]
    harness = EngineHarness(directory, **settings)
    sequences = [harness.add_request(tokens, **asdict(choice.params)) for tokens, choice in choices]
    await harness.run_until_idle()
    outputs = [harness.outputs[sequence.request_id] for sequence in sequences]
    pairs = zip(choices, outputs, strict=True)
    events = [
        [event for output in each for event in choice.decoder.feed(output)] for (_, choice), each in pairs
    ]
    return harness.engine, outputs, events


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_random_model_makes_valid_calls_in_few_steps(directory, overlap):
    request = GenerationRequest(
        messages=(make_user_message("Go"),),
        tools=(STOW,),
        tool_choice="required",
        tool_name="stow",
        n=4,
        seed=0,
    )
    _, outputs, replies = await generate(directory, request, overlap=overlap)
    for steps, events in zip(outputs, replies, strict=True):
        jsonschema.validate(get_arguments(events), STOW.parameters)
        assert events[-1] == FinishEvent(events[-1].choice, "tool_calls")
        assert len(steps) * 4 < sum(len(output.token_ids) for output in steps)


async def test_overlap_logprobs_and_drafts_do_not_change_constrained_output(directory):
    async def run(logprobs=None, **settings):
        output_format = OutputFormat("regex", "([xyz]{3}-){12}")
        request = GenerationRequest(
            prompt="xxx-yyy-zzz-xyz-" * 4,
            output_format=output_format,
            max_tokens=64,
            temperature=0,
            logprobs=logprobs,
        )
        engine, _, (events,) = await generate(directory, request, **settings)
        return engine.stats, "".join(getattr(event, "text", "") for event in events)

    _, expected = await run(overlap=False, num_speculative_tokens=0)
    assert len(expected) == 48
    assert (await run(overlap=True, num_speculative_tokens=0))[1] == expected
    assert (await run(logprobs=1))[1] == expected  # With logprobs, forced tokens are sampled too.
    stats, text = await run(overlap=False)
    assert text == expected
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


SLOW = pytest.mark.skipif(
    not os.environ.get("KVFERRY_SLOW_TESTS"), reason="set KVFERRY_SLOW_TESTS=1 to run it"
)
REAL_MODEL = {"vocab_size": 49152, "num_blocks": 2048, "max_num_batched_tokens": 512}
SHORT_TEXT, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}


def describe_object(required=True, **properties):
    return make_tool("", required, **properties).parameters | {"additionalProperties": False}


# Every call of these is shorter than 256 bytes, so no call can reach `max_tokens=256`.
BOUNDED_TOOLS = (
    STOW,
    TIDE_TOOL,
    make_tool("label", text=SHORT_TEXT),
    crate("load", describe_object(kg=DIGIT, fragile={"type": "boolean"})),
    make_tool(
        "hail",
        hull={"type": "string", "pattern": r"^[a-z]{3}-\d{1,3}$"},
        memo=SHORT_TEXT | {"type": ["string", "null"]},
    ),
    make_tool("opt", required=False, a=DIGIT, ab={"type": "boolean"}, b={"const": "<|im_end|> 港"}),
    make_tool("mix", x={"anyOf": [SHORT_TEXT, DIGIT, {"type": "array", "items": DIGIT, "maxItems": 3}]}),
    Tool(name="one", parameters={"oneOf": [describe_object(a=DIGIT), describe_object(b=SHORT_TEXT)]}),
)


@pytest.fixture(scope="module")
def real_model_directory():
    return Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )


def get_arguments(events):
    return json.loads("".join(event.text for event in events if isinstance(event, ToolCallDelta)))


@SLOW
async def test_200_forced_calls_on_a_real_model(real_model_directory):
    tools = [BOUNDED_TOOLS[index % len(BOUNDED_TOOLS)] for index in range(200)]
    settings = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 256}
    requests = [
        GenerationRequest(
            messages=(make_user_message(f"Use {tool.name}."),), tools=(tool,), seed=seed, **settings
        )
        for seed, tool in enumerate(tools)
    ]
    _, _, replies = await generate(real_model_directory, *requests, **REAL_MODEL)
    for tool, events in zip(tools, replies, strict=True):
        assert events[-1].reason == "tool_calls"
        jsonschema.validate(get_arguments(events), tool.parameters or {"maxProperties": 0})


@SLOW
async def test_a_real_model_ends_its_turn_after_a_call(real_model_directory):
    request = GenerationRequest(
        messages=(make_user_message("Dock at 2"),),
        tools=(DOCK_TOOL,),
        tool_choice="required",
        temperature=0,
        max_tokens=200,
    )
    _, (outputs,), (events,) = await generate(real_model_directory, request, **REAL_MODEL)
    assert [event.name for event in events if isinstance(event, ToolCallStart)] == ["dock"]
    assert get_arguments(events) == {"berth": 2}
    assert (events[-1].reason, outputs[-1].finish) == ("tool_calls", "stop")
