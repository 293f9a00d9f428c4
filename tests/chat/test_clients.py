"""Inputs that agent frameworks send, in every tool format, decoded both in one chunk and token by token."""

import json
from itertools import repeat

import pytest

from kvferry.chat.request import Message, OutputFormat, Tool, ToolCall
from tests.support.chat_models import INTEGER, STRING, TOOLS, make_tool, make_user_message, write_call

MAX_SAFE_INTEGER = 2**53 - 1
NULL = {"type": "null"}
OPEN_THINKING = {"chat_template_kwargs": {"open_thinking": True}}


def make_variant_schema(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


# Each entry has an argument's schema, values that must round-trip, and values that must be rejected.
ARGUMENTS = {
    "text that looks like JSON": (STRING, ["null", "17", "true", '"q"', '{"a": 1}', "[1", "007"], []),
    "blank text": (STRING, ["", " ", "\n", "\n\n", "a\r\nb\r\n"], []),
    "escapes": (STRING, ["C:\\new\\", "\\u00e9", "\x1b[0m", "a\u2028b", "&lt;&amp;", "\x00"], []),
    "optional text": ({"anyOf": [STRING, NULL], "default": None}, [None, "", "nullable", "none"], []),
    "OpenAPI nullable": ({"type": "integer", "nullable": True}, [1], ["a"]),
    "nullable enum": ({"type": ["string", "null"], "enum": ["a", "1", None]}, ["a", "1", None], ["b"]),
    "enum narrowed by type": ({"type": "string", "enum": ["a", None]}, ["a"], [None]),
    "zod integer": (
        {"type": "integer", "minimum": -MAX_SAFE_INTEGER, "maximum": MAX_SAFE_INTEGER},
        [0, -MAX_SAFE_INTEGER],
        [1.5],
    ),
    "int64": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(9 * 10**18), 7], [2**63]),
    "double": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.5, 10**18], [-1]),
    "large and small numbers": ({"type": "number"}, [2**64 + 1, 1e-07, -0.5, 1e22], []),
    "draft 4 bound": ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "money": ({"type": "number", "multipleOf": 0.01}, [1.25, 3], [1.255]),
    "zod record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{}, {"a b": 1}],
        [{"a": "b"}],
    ),
    "zod optional": ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["a"]),
    "keywords switched off": ({"type": "array", "items": INTEGER, "uniqueItems": False}, [[1, 1]], []),
    "draft 7 tuple": ({"type": "array", "items": [STRING, INTEGER]}, [["a", 1]], [[1, "a"]]),
    "discriminated union": (
        {
            "oneOf": [make_variant_schema("a"), make_variant_schema("b")],
            "discriminator": {"propertyName": "kind"},
        },
        [{"kind": "b"}],
        [{"kind": "c"}],
    ),
    "null keywords": ({"type": "string", "enum": None, "maxLength": None, "format": None}, ["a"], []),
    "binary": ({"type": "string", "contentEncoding": "base64", "x-order": {"$ref": 1}}, ["aGk="], []),
    "anchored alternatives": ({"type": "string", "pattern": "^a$|^bc$"}, ["a", "bc"], ["abc"]),
    "escaped slashes": ({"type": "string", "pattern": r"^\/[a-z\-\_]+/$"}, ["/a-_/"], ["a"]),
    "list or text": ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["a", ["a"], []], []),
    "text, number or flag": ({"type": ["string", "number", "boolean"]}, ["a", 1.5, False, 1e-07], []),
    "length in characters": ({"type": "string", "maxLength": 2}, ["港🦭"], ["abc"]),
    "enum with a wrapper": ({"allOf": [{"enum": ["a", "b"]}], "type": "string"}, ["b"], ["c"]),
}


def decode_accepted_output(model, output, **fields):
    assert model.accepts_output(output, **fields), output
    unchunked = model.decode_output(output, **fields)
    assert model.decode_output(output, chunks=repeat(1), **fields).to_tuple() == unchunked.to_tuple()
    return unchunked


@pytest.mark.parametrize(("schema", "valid_values", "invalid_values"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_argument_values_round_trip_or_are_rejected(
    make_model, tool_format, schema, valid_values, invalid_values
):
    model, fields = make_model(tool_format), {"tools": (make_tool("f", x=schema),), "tool_choice": "required"}

    def write_output(value):
        return write_call(tool_format, "f", {"x": value})

    for value in valid_values:
        assert decode_accepted_output(model, write_output(value), **fields).calls == [("f", {"x": value})]
    for value in invalid_values:
        assert not model.accepts_output(write_output(value), **fields)


@pytest.mark.parametrize(
    "names", [("type", "properties", "description", "$ref", "nullable"), ("-A", "a b", "größe", 'a"b', "a>b")]
)
def test_unusual_argument_names_round_trip(format_model, tool_format, names):
    arguments, tools = dict.fromkeys(names, 1), (make_tool("f", **dict.fromkeys(names, INTEGER)),)
    assert decode_accepted_output(
        format_model, write_call(tool_format, "f", arguments), tools=tools
    ).calls == [("f", arguments)]


def test_tool_names_with_a_common_prefix_are_distinguished(format_model, tool_format):
    names = ["get", "get_all", "get.all", "mcp__a-b/get", "查询"]
    tools = tuple(make_tool(name, a=INTEGER) for name in names)
    for name in names:
        assert decode_accepted_output(
            format_model, write_call(tool_format, name, {"a": 1}), tools=tools
        ).calls == [(name, {"a": 1})]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"type": "object", "properties": None, "required": None}, {"properties": {}, "required": []}],
)
def test_empty_parameter_schemas_accept_empty_arguments(format_model, tool_format, parameters):
    fields = {"tools": (Tool(name="f", parameters=parameters),), "tool_choice": "required"}
    assert decode_accepted_output(format_model, write_call(tool_format, "f", {}), **fields).raw_calls == [
        ("f", "{}")
    ]


def test_a_schema_with_python_type_names_still_works_under_auto(format_model, tool_format):
    tools = (
        Tool(name="f", parameters={"type": "dict", "properties": {"a": {"type": "float"}, "b": STRING}}),
    )
    arguments = {"a": 1.5, "b": "2"}
    assert decode_accepted_output(
        format_model, write_call(tool_format, "f", arguments), tools=tools
    ).calls == [("f", arguments)]


def test_empty_reasoning_and_blank_lines_before_a_call_give_no_text(format_model, tool_format):
    reply = decode_accepted_output(
        format_model, "<think>\n\n</think>\n\n" + write_call(tool_format, "tide", {}), tools=TOOLS
    )
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("", "", "tool_calls")


def test_the_same_call_twice_is_two_calls(format_model, tool_format):
    if tool_format != "llama3":
        reply = decode_accepted_output(
            format_model, "\n".join([write_call(tool_format, "tide", {})] * 2), tools=TOOLS
        )
        assert len({start.id for start in reply.call_starts}) == 2


def test_call_inside_reasoning_is_not_emitted(make_model, tool_format):
    draft = write_call(tool_format, "dock", {"berth": 1})
    reply = decode_accepted_output(
        make_model(tool_format, tags=False), f"{draft}</think>No.", tools=TOOLS, **OPEN_THINKING
    )
    assert (reply.reasoning, reply.text, reply.calls) == (draft, "No.", [])


@pytest.mark.parametrize("text", ["a <", "<tool", "<thin", "{", '{"name', "    code\n", "<b>x</b>"])
def test_text_ending_with_a_tag_prefix_is_preserved(format_model, text):
    reply = decode_accepted_output(format_model, text, tools=TOOLS)
    assert (reply.text, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize("fields", [{}, OPEN_THINKING], ids=["no reasoning", "reasoning"])
@pytest.mark.parametrize(
    ("output_format", "answer"),
    [
        (OutputFormat("regex", r"^\d+$"), "12"),
        (OutputFormat("regex", r"(\n- \w+)+"), "\n- a\n- b"),
        (OutputFormat("choice", ("yes", "yes, but", " no")), " no"),
        (OutputFormat("choice", ("yes", "yes, but")), "yes"),
        (OutputFormat("choice", ("", "a")), ""),
        (OutputFormat("gbnf", '# start: here\nroot ::= word "s" | "-"\nword ::= [a-z]+'), "boats"),
        (OutputFormat("gbnf", 'root ::= "(" root ")" | "x"'), "((x))"),
        (OutputFormat("json_schema", '{"type": "integer"}'), "12"),
        (OutputFormat("json_schema", '{"enum": ["é"]}'), '"é"'),
    ],
)
def test_formatted_answer_is_returned_verbatim(model, output_format, answer, fields):
    reasoning_prefix = "Hm.\n</think>\n\n" if fields else ""
    assert (
        decode_accepted_output(model, reasoning_prefix + answer, output_format=output_format, **fields).text
        == answer
    )


def test_tool_results_are_rendered_in_call_order(make_model, tool_format):
    calls = tuple(ToolCall(f"c{i}", "dock", json.dumps({"berth": i})) for i in range(3))
    head = [make_user_message("Go"), Message(role="assistant", tool_calls=calls)]
    results = [Message(role="tool", content=f"result {i}", tool_call_id=f"c{i}") for i in range(3)]
    for model in make_model(tool_format), make_model("plain"):
        assert model.render_prompt(head + results[::-1], tools=TOOLS) == model.render_prompt(
            head + results, tools=TOOLS
        )


@pytest.mark.parametrize("replayed_arguments", ["null", '"{}"', " "])
def test_empty_replayed_arguments_render_as_empty_object(make_model, tool_format, replayed_arguments):
    def render_history(arguments):
        return make_model(tool_format).render_prompt(
            [
                make_user_message("Go"),
                Message(role="assistant", tool_calls=(ToolCall("c", "tide", arguments),)),
            ]
        )

    assert render_history(replayed_arguments) == render_history("{}")


def test_replayed_call_renders_as_generated(make_model, tool_format):
    model, arguments = make_model(tool_format), {"z": "é\n", "a": 2**70, "m": 1.0}
    output, tools = (
        write_call(tool_format, "f", arguments),
        (make_tool("f", z=STRING, a=INTEGER, m={"type": "number"}),),
    )
    ((name, text),) = decode_accepted_output(model, output, tools=tools).raw_calls
    assert output in model.render_prompt(
        [make_user_message("Go"), Message(role="assistant", tool_calls=(ToolCall("c", name, text),))]
    )
