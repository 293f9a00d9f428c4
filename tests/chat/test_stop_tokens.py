"""Stop strings that contain special tokens or a parser's delimiters."""

import random
from itertools import repeat

import pytest

from tests.support.chat_models import DOCK_TOOL, write_call


@pytest.mark.parametrize("tools", [(), (DOCK_TOOL,)])
@pytest.mark.parametrize(
    ("output", "stop", "expected_text", "is_match"),
    [
        ("bow<|im_start|>user", "<|im_start|>", "bow", True),
        ("bow\n<|im_start|>user\nstern", "\n<|im_start|>user", "bow", True),
        ("bow<|user|><|tool|>stern", "<|user|><|tool|>", "bow", True),
        ("bow\n<|im_start|>tool", "\n<|im_start|>user", "bow\ntool", False),
        ("bow\n<|im_start|>us", "\n<|im_start|>user", "bow\nus", False),
        ("bow<|im_start|> stern", "start", "bow stern", False),
        ("bow<|user|> stern", "<|im_start|>", "bow stern", False),
        ("bow<|user|> stern", "w s", "bo", True),
    ],
)
def test_special_token_in_stop_string(model, tools, output, stop, expected_text, is_match):
    for chunks in (None, repeat(1)):
        reply = model.decode_output(output, chunks=chunks, stop=(stop,), tools=tools)
        assert (reply.text, reply.finish_reason) == (expected_text, "stop")
        assert reply.stop_string == (stop if is_match else None)


def test_special_token_spelled_with_ordinary_tokens_also_matches(model):
    reply = model.decode_output(model.encode_as_text("bow<|im_start|>user"), stop=("<|im_start|>",))
    assert (reply.text, reply.stop_string) == ("bow", "<|im_start|>")


def test_end_token_is_a_stop_string_under_ignore_eos(model):
    reply = model.decode_output("bow<|im_end|>stern", finish="length", ignore_eos=True, stop=("<|im_end|>",))
    assert (reply.text, reply.finish_reason, reply.token_counts[0]) == (
        "bow",
        "stop",
        len(model.encode("bow")) + 1,
    )


@pytest.mark.parametrize("stop", ["</think>", "<|im_start|>"])
def test_control_token_stops_reasoning(model, stop):
    reply = model.decode_output(f"<think>ebb{stop}flood", stop=(stop,))
    assert (reply.reasoning, reply.text, reply.stop_string) == ("ebb", "", stop)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen3_coder", "glm"])
def test_closing_tag_as_stop_string_completes_the_call(make_model, tool_format):
    output = write_call(tool_format, "dock", {"berth": 1}) + write_call(tool_format, "dock", {"berth": 2})
    reply = make_model(tool_format).decode_output(output, tools=(DOCK_TOOL,), stop=("</tool_call>",))
    assert (reply.calls, reply.finish_reason) == ([("dock", {"berth": 1})], "tool_calls")


def test_call_that_a_stop_token_truncates_is_not_reported_as_complete(model):
    output = '<tool_call>\n{"name": "dock", "arguments": {"berth": <|im_start|>'
    assert model.decode_output(output, tools=(DOCK_TOOL,), stop=("<|im_start|>",)).finish_reason == "length"


def test_random_outputs_end_before_the_first_match(model):
    rng, pieces = random.Random(0), ["a", "b", "\n", "港", "<|im_start|>", "<|user|>"]
    for _ in range(200):
        output = "".join(rng.choices(pieces, k=12))
        stop = "".join(rng.sample([*rng.choices(pieces, k=rng.randrange(2)), "<|user|>"] * 2, 2))
        stop += "" if "<|" in stop else "<|user|>"
        visible_output = output if "<|im_start|>" in stop else output.replace("<|im_start|>", "")
        if "<|user|>" not in stop:
            visible_output = visible_output.replace("<|user|>", "")
        expected_text = visible_output.partition(stop)[0].replace("<|user|>", "").replace("<|im_start|>", "")
        assert (
            model.decode_output(output, stop=(stop,), chunks=repeat(rng.randint(1, 5))).text == expected_text
        )
