"""Every output that the token masks allow is valid."""

import json
import random
import re

import jsonschema
import pytest

from kvferry.chat.request import OutputFormat, Tool
from kvferry.core.errors import RequestError
from tests.support.chat_models import (
    DOCK_TOOL,
    EOS_TOKEN_ID,
    STRING,
    TIDE_TOOL,
    TOOLS,
    VARIED_TOOLS,
    make_tool,
    write_call,
)

SCHEMA_FORMAT = OutputFormat(
    "json_schema", json.dumps(make_tool("", name=STRING, safe={"type": "boolean"}).parameters)
)


def sample_random_output(model, rng, limit=300, **fields):
    """Sample random allowed tokens, with a bias towards closing delimiters, and decode them."""
    grammar_state, ids, preferred = model.create_grammar_state(**fields), [], []
    preferred_sequences = [
        '"',
        "]",
        "}",
        ", ",
        "\n</parameter>",
        "</arg_value>",
        "</tool_call>",
        "</function>",
        "</think>",
    ]
    preferred_sequences = [
        model.encode(text)
        for text in [*preferred_sequences, "<tool_call>", "<think>", '{"name": "', "abc-1", "3"]
    ]
    while not grammar_state.is_finished and len(ids) < limit:
        step = grammar_state.get_forced_tokens() if rng.random() < 0.9 else []
        if not step:
            (allowed,) = model.get_allowed_tokens(grammar_state)
            preferred = rng.choice([*preferred_sequences, [EOS_TOKEN_ID]])
            is_allowed = preferred[0] in allowed and (
                preferred == [EOS_TOKEN_ID] or grammar_state.count_valid_drafts(preferred) == len(preferred)
            )
            others = (
                [w for w in preferred_sequences if grammar_state.count_valid_drafts(w) == len(w)]
                if rng.random() < 0.5
                else []
            )
            step = preferred if is_allowed else rng.choice(others) if others else [rng.choice(allowed)]
        for token in step:
            grammar_state.accept_token(token)
        ids += step
    assert grammar_state.error is None
    return model.decode_output(
        [i for i in ids if i != EOS_TOKEN_ID],
        finish="stop" if grammar_state.is_finished else "length",
        **fields,
    )


def test_every_finished_call_is_valid(format_model):
    rng, validated_names = random.Random(0), set()
    schemas = {t.name: t.parameters or {"maxProperties": 0} for t in VARIED_TOOLS}
    choices = [{"tool_choice": "required", "tool_name": name} for name in schemas] * 3
    for choice in [*choices, *[{"tool_choice": "required"}, {}] * 8]:
        reply = sample_random_output(format_model, rng, tools=VARIED_TOOLS, **choice)
        if reply.finish_reason == "length":
            continue
        if choice:
            assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        for name, arguments in reply.calls:
            assert name == choice.get("tool_name", name)
            jsonschema.validate(arguments, schemas[name])
            validated_names.add(name)
    assert len(validated_names) >= len(schemas) - 2


def test_a_sentencepiece_model_makes_valid_calls(make_model):
    reply = sample_random_output(
        make_model("plain", "sentencepiece", tags=False),
        random.Random(0),
        tools=(TIDE_TOOL,),
        tool_choice="required",
        tool_name="tide",
    )
    assert reply.calls == [("tide", {})]


@pytest.mark.parametrize("tide", [TIDE_TOOL, make_tool("tide"), Tool(name="tide", parameters={})])
def test_call_without_arguments_consists_of_forced_tokens(format_model, tide):
    grammar_state = format_model.create_grammar_state(
        tools=(tide,), tool_choice="required", tool_name="tide", thinking=False
    )
    num_steps = 0
    while not grammar_state.is_finished:
        num_steps += 1
        for token in (
            grammar_state.get_forced_tokens() or format_model.get_allowed_tokens(grammar_state)[0][-1:]
        ):
            grammar_state.accept_token(token)
    assert num_steps <= 6


@pytest.mark.parametrize("bounds", [{"maxLength": 50_000}, {"minLength": 20, "maxLength": 5000}])
def test_wide_length_bounds_do_not_exhaust_the_lexer(format_model, tool_format, bounds):
    tools = (make_tool("note", text=STRING | bounds),)
    assert sample_random_output(
        format_model, random.Random(0), tools=tools, tool_choice="required", thinking=False
    ).call_starts
    assert format_model.accepts_output(write_call(tool_format, "note", {"text": "<a>\n" * 30}), tools=tools)
    assert format_model.accepts_output(write_call(tool_format, "note", {"text": "a"}), tools=tools) == (
        "minLength" not in bounds
    )


def test_auto_allows_text_and_rejects_invalid_calls(format_model, tool_format):
    assert format_model.accepts_output("Good morning", tools=TOOLS)
    assert format_model.accepts_output("", tools=TOOLS)
    for call in [("sail", {}), ("dock", {"berth": "x"}), ("dock", {}), ("dock", {"berth": 1, "more": 2})]:
        assert not format_model.accepts_output(write_call(tool_format, *call), tools=TOOLS)
        assert not format_model.accepts_output(
            "<think>a</think>\n\n" + write_call(tool_format, *call), tools=TOOLS
        )


def test_none_forbids_calls_and_keeps_the_prompt(format_model, tool_format):
    assert format_model.accepts_output("Good morning", tools=TOOLS, tool_choice="none")
    assert not format_model.accepts_output(
        write_call(tool_format, "tide", {}), tools=TOOLS, tool_choice="none"
    )
    assert format_model.render_prompt(tools=TOOLS, tool_choice="none") == format_model.render_prompt(
        tools=TOOLS
    )


def test_response_format_still_allows_tool_calls(format_model, tool_format):
    fields = {"tools": TOOLS, "output_format": SCHEMA_FORMAT}
    assert format_model.accepts_output(write_call(tool_format, "tide", {}), **fields)
    assert format_model.accepts_output('{"name": "Bob", "safe": true}', **fields)
    assert not format_model.accepts_output("We can sail", **fields)


def test_the_grammar_starts_after_reasoning(format_model, tool_format):
    call = write_call(tool_format, "dock", {"berth": 42})
    fields = {"tools": TOOLS, "tool_choice": "required"}
    open_thinking_fields = fields | {"chat_template_kwargs": {"open_thinking": True}}
    assert format_model.accepts_output(f"<think>6 x 7</think>\n\n{call}", **fields)
    assert format_model.accepts_output(f"6 x 7</think>{call}", **open_thinking_fields)
    assert not format_model.accepts_output(call, **open_thinking_fields)
    assert not format_model.accepts_output(f"<think>6 x 7</think>{call}", thinking=False, **fields)


@pytest.mark.parametrize(
    ("output_format", "pattern"),
    [
        (OutputFormat("json"), r"(?s)\{.*\}"),
        (SCHEMA_FORMAT, r'(?s)\{"name": ".*", "safe": (true|false).*\}'),
        (OutputFormat("regex", r"^\d{2}/[ab]+$"), r"[0-9]{2}/[ab]+"),
        (OutputFormat("choice", ("yes", "yes/no", 'a"\n<think>')), 'yes|yes/no|a"\n<think>'),
        (OutputFormat("lark", 'start: r0 "!"\nr0: /[ab]{2}/'), "[ab]{2}!"),
        (OutputFormat("gbnf", 'root ::= "<" [0-9] ">"'), "<[0-9]>"),
    ],
)
def test_response_formats(model, output_format, pattern):
    rng = random.Random(0)
    replies = [sample_random_output(model, rng, output_format=output_format) for _ in range(8)]
    texts = [reply.text for reply in replies if reply.finish_reason == "stop"]
    assert texts
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)a"}, "look-around"),
        ({"$ref": "#/$defs/Gone"}, "Gone"),
        ({"type": "text"}, "type"),
        ({"type": "string", "maxLength": "long"}, "maxLength"),
    ],
)
def test_unenforceable_schema_is_rejected_only_if_strict_or_required(
    format_model, tool_format, schema, keyword
):
    unenforceable_tool = make_tool("odd", x=schema)
    assert format_model.accepts_output("Good morning", tools=(unenforceable_tool, DOCK_TOOL))
    assert format_model.accepts_output(
        write_call(tool_format, "odd", {"x": ["a"]}), tools=(unenforceable_tool, DOCK_TOOL)
    )
    assert (
        format_model.decode_output(
            write_call(tool_format, "odd", {"x": ["a"]}), tools=(unenforceable_tool,)
        ).finish_reason
        == "tool_calls"
    )
    assert not format_model.accepts_output(
        write_call(tool_format, "dock", {"berth": "x"}), tools=(unenforceable_tool, DOCK_TOOL)
    )
    strict = Tool(name="odd", parameters=unenforceable_tool.parameters, strict=True)
    for fields in ({"tools": (unenforceable_tool,), "tool_choice": "required"}, {"tools": (strict,)}):
        with pytest.raises(RequestError, match=f"'odd'.*{keyword}"):
            format_model.prepare(**fields)


@pytest.mark.parametrize(
    "output_format",
    [
        OutputFormat("json_schema", "{"),
        OutputFormat("json_schema", "[]"),
        OutputFormat("json_schema", "false"),
        OutputFormat("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}'),
        OutputFormat("json_schema", '{"items":' * 100 + "{}" + "}" * 100),
        OutputFormat("json_schema", "[" * 100_000),
        OutputFormat("regex", "(a"),
        OutputFormat("regex", "a\\"),
        OutputFormat("choice", ()),
        OutputFormat("lark", "start: missing"),
        OutputFormat("lark", "start: <|nothing|>"),
        OutputFormat("gbnf", "root ::= ("),
    ],
)
def test_invalid_response_format_is_rejected_in_the_gateway(model, output_format):
    with pytest.raises(RequestError) as error_info:
        model.prepare(output_format=output_format)
    assert (error_info.value.status, error_info.value.param) == (400, "response_format")


def test_malformed_schemas_never_crash(format_model):
    rng = random.Random(0)
    keys = [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "const",
        "anyOf",
        "allOf",
        "oneOf",
        "$ref",
        "pattern",
        "minLength",
        "format",
    ]
    keys += ["additionalProperties", "a"]

    def generate_malformed_value(depth):
        if depth and rng.random() < 0.6:
            return {rng.choice(keys): generate_malformed_value(depth - 1) for _ in range(rng.randint(0, 3))}
        if depth and rng.random() < 0.3:
            return [generate_malformed_value(depth - 1)]
        return rng.choice(["string", "object", "#", "a", 1.5, -1, None, True, False, []])

    for _ in range(60):
        parameters = rng.choice(
            [
                {"properties": {"a": generate_malformed_value(3)}},
                {rng.choice(keys): generate_malformed_value(3)},
            ]
        )
        assert format_model.create_grammar_state(tools=(Tool(name="t", parameters=parameters),)).error is None
