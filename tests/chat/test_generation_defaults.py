"""Request defaults from generation_config.json."""

import json

import pytest

from kvferry.chat.defaults import GENERATION_CONFIG_NAME, read_generation_defaults
from kvferry.core.errors import StartupError
from tests.support.chat_models import VOCAB_SIZE, ChatModelHarness


def get_params(model, **fields):
    return model.prepare(**fields).choices[0].params


def test_do_sample_false_is_greedy_unless_the_request_sets_a_temperature(tmp_path):
    model = ChatModelHarness(
        tmp_path, generation_config={"do_sample": False, "temperature": 0.7, "top_p": 0.8}
    )
    assert get_params(model).temperature == 0
    params = get_params(model, temperature=0.5)
    assert (params.temperature, params.top_p) == (0.5, 0.8)


@pytest.mark.parametrize(("max_new_tokens", "expected_raw_limit"), [(8, 8), (2048, 16)])
def test_max_new_tokens_is_a_default_and_not_a_cap(tmp_path, max_new_tokens, expected_raw_limit):
    model = ChatModelHarness(tmp_path, generation_config={"max_new_tokens": max_new_tokens})
    assert get_params(model).max_tokens == max_new_tokens
    assert get_params(model, prompt="Ahoy").max_tokens == expected_raw_limit
    assert get_params(model, max_tokens=5000).max_tokens == 5000


def test_stop_strings_and_token_biases(tmp_path):
    config = {
        "stop_strings": "stern",
        "suppress_tokens": [7, VOCAB_SIZE],
        "bad_words_ids": [[8]],
        "sequence_bias": [[[9], 1.5], [[10], float("-inf")]],
    }
    model = ChatModelHarness(tmp_path, generation_config=config)
    assert get_params(model, logit_bias={8: 2.0}).logit_bias == {7: -100, 8: 2, 9: 1.5, 10: -100}
    assert model.decode_output("bow stern keel").text == "bow "
    assert model.decode_output("bow stern keel", stop=("keel",)).text == "bow stern "


@pytest.mark.parametrize(
    "config", [{"temperature": "hot"}, {"top_p": 5}, {"max_new_tokens": 0}, {"suppress_tokens": [-1]}]
)
def test_invalid_value_is_rejected_with_its_key(tmp_path, config):
    (tmp_path / GENERATION_CONFIG_NAME).write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"{GENERATION_CONFIG_NAME}.*{next(iter(config))}"):
        read_generation_defaults(tmp_path)


def test_unimplemented_settings_are_logged(tmp_path, caplog):
    config = {"num_beams": 1, "typical_p": 1.0, "top_k": None, "no_repeat_ngram_size": 3}
    (tmp_path / GENERATION_CONFIG_NAME).write_text(json.dumps(config | {"bad_words_ids": [[1, 2]]}))
    assert read_generation_defaults(tmp_path).logit_bias == {}
    assert caplog.messages[0].endswith("implemented: no_repeat_ngram_size, multi-token bad_words_ids")
