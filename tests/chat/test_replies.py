"""Decoding of scripted model output into events."""

import itertools
import random

import pytest

from kvferry.chat.events import TextDelta, ToolCallDelta, ToolCallStart
from kvferry.chat.request import OutputFormat
from kvferry.core.constraint import CONTENT_LOOP
from kvferry.core.errors import RequestError
from kvferry.core.messages import SequenceOutput, TokenLogprobs
from tests.support.chat_models import EOS_TOKEN_ID, FORMATS, TAGS, TOOLS, VOCAB_SIZE, make_tool, write_call

OPEN_THINKING = {"chat_template_kwargs": {"open_thinking": True}}


@pytest.mark.parametrize(
    "call",
    [
        ("dock", {"berth": 17}),
        ("tide", {}),
        ("label", {"text": "Ærøskøbing 港 🦭"}),
        ("label", {"text": "\t\tcrate 9\n\n"}),
        ("label", {"text": "17"}),
        ("label", {"text": ""}),
        ("label", {"text": 'a "}" \\ {[ \\"'}),
    ],
)
def test_call_round_trips_and_is_accepted_by_its_grammar(format_model, tool_format, call):
    output = write_call(tool_format, *call)
    for chunks in (None, itertools.repeat(1)):
        reply = format_model.decode_output(output, chunks=chunks, tools=TOOLS)
        assert (reply.text, reply.calls, reply.finish_reason) == ("", [call], "tool_calls")
    for choice in ({}, {"tool_choice": "required"}, {"tool_choice": "required", "tool_name": call[0]}):
        assert format_model.accepts_output(output, tools=TOOLS, **choice)


def test_an_end_tag_inside_a_string_is_text(format_model, tool_format):
    call = "label", {"text": "stop at </tool_call> please <think>"}
    assert format_model.decode_output(write_call(tool_format, *call), tools=TOOLS).calls == [call]


def test_tag_made_of_ordinary_tokens_is_text_if_a_control_token_exists(make_model):
    model = make_model("glm")
    before, after = write_call("glm", "label", {"text": "|"}).split("|")
    output = (
        model.encode_as_text("<tool_call>")
        + model.encode(before)
        + model.encode_as_text("</arg_value>")
        + model.encode(after)
    )
    reply = model.decode_output(output, tools=TOOLS)
    assert (reply.text, reply.calls) == ("<tool_call>", [("label", {"text": "</arg_value>"})])
    assert model.accepts_output(output, tools=TOOLS)


# Llama 3 has one call per output.
@pytest.mark.parametrize("tool_format", [tool_format for tool_format in FORMATS if tool_format != "llama3"])
def test_parallel_calls(format_model, tool_format):
    calls = [("dock", {"berth": 3}), ("dock", {"berth": 8})]
    output = "<think>\nTwo.\n</think>\n\nOn it.\n" + "\n".join(
        write_call(tool_format, *call) for call in calls
    )
    reply = format_model.decode_output(output, tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.calls) == ("Two.", "On it.", calls)
    assert [start.index for start in reply.call_starts] == [0, 1]
    assert len({start.id for start in reply.call_starts}) == 2
    assert format_model.accepts_output(output, tools=TOOLS)
    assert format_model.decode_output(output, tools=TOOLS, parallel_tool_calls=False).calls == calls[:1]
    assert not format_model.accepts_output(output, tools=TOOLS, parallel_tool_calls=False)


def test_arguments_stream_before_the_call_ends(format_model, tool_format):
    output = write_call(tool_format, "label", {"text": "crate " * 20})
    events = format_model.decode_output(output, chunks=itertools.repeat(1), tools=TOOLS).events
    assert isinstance(events[0], ToolCallStart)
    assert sum(isinstance(event, ToolCallDelta) for event in events) >= 20


def test_truncated_call_finishes_with_length(format_model, tool_format):
    ids = format_model.encode(write_call(tool_format, "label", {"text": "a long label"}))
    for end in range(1, len(ids)):
        reply = format_model.decode_output(ids[:end], finish="length", tools=TOOLS)
        assert reply.finish_reason == "length"
        assert all('{"text": "a long label"}'.startswith(arguments) for _, arguments in reply.raw_calls)


def test_any_chunking_gives_the_same_reply(format_model, tool_format):
    rng = random.Random(0)
    fragments = [*TAGS, "\n", " ", "port", "🦭", "w stern", "{", '"', "\\", "<", "<function=", "</parameter>"]
    fragments += [
        write_call(tool_format, "label", {"text": "é\n"}),
        write_call(tool_format, "dock", {"berth": 1}),
    ] * 4
    for _ in range(40):
        ids = format_model.encode("".join(rng.choices(fragments, k=rng.randint(1, 8))))
        for _ in range(rng.choice([0, 0, 2])):
            ids[rng.randrange(len(ids))] = rng.randrange(1, VOCAB_SIZE)
        fields = rng.choice([{}, OPEN_THINKING]) | {"tools": TOOLS, "return_token_ids": True}
        fields |= {"stop": rng.choice([(), ("t🦭", "w s")]), "finish": rng.choice(["stop", "length"])}
        unchunked = format_model.decode_output(ids, **fields)
        for chunks in (itertools.repeat(1), iter(lambda: rng.randint(1, 6), None)):
            assert format_model.decode_output(ids, chunks=chunks, **fields).to_tuple() == unchunked.to_tuple()
        (
            unchunked.text + unchunked.reasoning + str(unchunked.raw_calls)
        ).encode()  # Fails if a delimiter symbol leaked.


@pytest.mark.parametrize("tool_format", ["qwen3_coder", "glm"])
def test_schema_determines_the_type_of_a_raw_value(make_model, tool_format):
    schemas = {
        "code": ({"type": "string"}, "007"),
        "deck": ({"enum": [10, 20]}, 20),
        "size": ({"enum": ["10", "20"]}, "20"),
        "memo": ({"type": ["string", "null"]}, None),
        "note": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
        "either": ({"type": ["string", "integer"]}, 12),
        "many": ({"anyOf": [{"type": "string"}, {"type": "array"}]}, ["a"]),
        "wait": ({"anyOf": [{"const": "1h"}, {"type": "integer", "minimum": 1}]}, 15),
        "flag": ({"type": "boolean"}, True),
        "free": ({}, {"a": 1}),
    }
    tools = (make_tool("t", **{key: schema for key, (schema, _) in schemas.items()}),)
    arguments = {key: value for key, (_, value) in schemas.items()}
    assert make_model(tool_format).decode_output(
        write_call(tool_format, "t", arguments), tools=tools
    ).calls == [("t", arguments)]
    assert make_model(tool_format).accepts_output(
        write_call(tool_format, "t", arguments), tools=tools, tool_choice="required"
    )


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ('{"arguments":{"berth":1},"id":7,"name":"dock"}', ("dock", {"berth": 1})),
        ('{"name": "tide"}', ("tide", {})),
    ],
)
def test_json_calls_with_other_key_order_or_omitted_arguments_are_parsed(model, body, call):
    assert model.decode_output(f"<tool_call>{body}</tool_call>", tools=TOOLS).calls == [call]


@pytest.mark.parametrize("text", ['{"name": "Bob", "age": 3}', '{"name": "dock"}', '{"a": 1}', "So {}"])
def test_llama_json_that_is_not_a_call_is_text(make_model, text):
    reply = make_model("llama3").decode_output(text, tools=TOOLS)
    assert (reply.text, reply.calls, reply.finish_reason) == (text, [], "stop")


def test_a_formatted_answer_may_quote_the_call_tag(make_model):
    answer = '{"a": "<tool_call>"}'
    assert (
        make_model("hermes", tags=False)
        .decode_output(answer, tools=TOOLS, output_format=OutputFormat("json"))
        .text
        == answer
    )


def test_text_keeps_its_whitespace(format_model):
    assert format_model.decode_output(" \n a <tool\n\n", tools=TOOLS).text == " \n a <tool\n\n"


def test_reasoning_opened_by_the_prompt_is_parsed(model):
    reasoning, answer = model.encode("Six sevens.\n</think>"), model.encode("\n\n42")
    reply = model.decode_output(reasoning + answer, **OPEN_THINKING)
    assert (reply.reasoning, reply.text) == ("Six sevens.", "42")
    assert reply.token_counts == (len(reasoning + answer) + 1, len(reasoning))
    assert model.decode_output("Six sev", finish="length", **OPEN_THINKING).reasoning == "Six sev"


def test_stop_strings(model):
    stop = ("w stern k", "")
    for chunks in (None, itertools.repeat(1)):
        reply = model.decode_output("port bow stern keel", finish="length", chunks=chunks, stop=stop)
        assert (reply.text, reply.finish_reason, reply.stop_string) == ("port bo", "stop", "w stern k")
    assert model.decode_output("bow stern mast", stop=stop).text == "bow stern mast"
    assert model.decode_output("bow ster", finish="length", stop=stop).text == "bow ster"
    assert model.decode_output("abcd", stop=("abcd", "bc")).text == "a"


def test_stop_strings_do_not_truncate_reasoning_or_calls(model):
    reply = model.decode_output(
        "<think>a b</think>" + write_call("hermes", "label", {"text": "a b"}), tools=TOOLS, stop=("a b",)
    )
    assert (reply.reasoning, reply.calls) == ("a b", [("label", {"text": "a b"})])


@pytest.mark.parametrize("kind", ["qwen", "gpt2", "sentencepiece"])
def test_text_equals_the_tokenizers_own_decoding(make_model, kind):
    model = make_model("plain", kind)
    for text in ["🦭鱻 and  é\n", "plain words"]:
        reply = model.decode_output(text, chunks=itertools.repeat(1))
        assert reply.text == text == model.tokenizer.decode(model.encode(text))
        assert all(event.text for event in reply.events if isinstance(event, TextDelta))
    assert model.decode_output([VOCAB_SIZE - 1, 1, *model.encode("a")]).text == "a"


def test_incremental_decoding_of_random_bytes_equals_full_decoding(make_model):
    model, rng = make_model("plain"), random.Random(0)
    ids = [rng.randrange(7, 300) for _ in range(2000)]
    assert model.decode_output(ids, chunks=itertools.repeat(1)).text == model.tokenizer.decode(ids)


def test_ignored_eos_does_not_end_the_reply(model):
    reply = model.decode_output(
        [*model.encode("a"), EOS_TOKEN_ID, *model.encode("b")], finish="length", ignore_eos=True
    )
    assert (reply.text, reply.finish_reason) == ("ab", "length")


def test_logprobs_carry_bytes_and_are_finite(model):
    (a,), (b,) = model.encode("a"), model.encode("b")
    decoder = model.prepare(logprobs=1).choices[0].decoder
    tokens, _ = decoder.feed(SequenceOutput("r", [a], logprobs=[TokenLogprobs(-0.5, [(b, float("-inf"))])]))
    (entry,) = tokens.logprobs
    assert (entry.token, entry.logprob, entry.top[0].token, entry.top[0].logprob) == (b"a", -0.5, b"b", -9999)


def test_output_ended_by_the_watchdog_finishes_with_length(model):
    decoder = model.prepare(loop_watchdog=True).choices[0].decoder
    events = decoder.feed(SequenceOutput("r", [50], "stop", interventions=[CONTENT_LOOP]))
    assert events[-1].reason == "length"


def test_worker_error_is_raised(model):
    with pytest.raises(RequestError, match="out of memory"):
        model.prepare().choices[0].decoder.feed(SequenceOutput("r", [], "error", error="out of memory"))
