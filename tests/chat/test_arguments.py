"""The order and the types of a call's arguments, and the end of the turn after it."""

import itertools
import json
import random

import pytest
from jsonschema import Draft202012Validator

from kvferry.chat.request import Tool
from kvferry.core.errors import RequestError
from tests.support.chat_models import FORMATS, INTEGER, STRING, TOOLS, make_tool, write_call

TAGGED_FORMATS = ["qwen3_coder", "glm", "glm_lines"]
PARALLEL_FORMATS = [tool_format for tool_format in FORMATS if tool_format != "llama3"]
BOOLEAN = {"type": "boolean"}


def is_accepted(model, text, parameters):
    return model.accepts_output(text, tools=(Tool(name="t", parameters=parameters),), tool_choice="required")


def parse_arguments(model, text, parameters):
    """Return the arguments as JSON text, which distinguishes `true` from `1`. `text` must be accepted."""
    assert is_accepted(model, text, parameters)
    tools = (Tool(name="t", parameters=parameters),)
    reply = model.decode_output(text, tools=tools)
    assert model.decode_output(text, chunks=itertools.repeat(1), tools=tools).to_tuple() == reply.to_tuple()
    ((_, arguments),) = reply.raw_calls
    return arguments


def write_keys(tool_format, names, is_nested=False):
    """Return a call that sets each of `names`, which may repeat, to 1."""
    arguments = {f"#{index}#": 1 for index in range(len(names))}
    text = write_call(tool_format, "t", {"inner": arguments} if is_nested else arguments)
    for placeholder, name in zip(arguments, names, strict=True):
        text = text.replace(placeholder, name)
    return text


@pytest.mark.parametrize("tool_format", PARALLEL_FORMATS)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_whitespace_or_text_after_a_call_ends_the_turn(format_model, tool_format, tool_choice):
    call, fields = write_call(tool_format, "dock", {"berth": 2}), {"tools": TOOLS, "tool_choice": tool_choice}
    for suffix in ["", "\n", " \n\n", "\nThe ship", "Done", "\n<b>", "\n<tool"]:
        assert format_model.accepts_output(call + suffix, **fields)
        reply = format_model.decode_output(call + suffix, **fields)
        assert (reply.text, reply.calls, reply.finish_reason) == ("", [("dock", {"berth": 2})], "tool_calls")
    assert format_model.accepts_output(f"{call}{call}\n\n{call}\n", **fields)
    for num_newlines in (0, 1, 30, 48):
        assert not format_model.accepts_output(call + "\n" * num_newlines + "<tool_call>?", **fields)
    # The worker stops too, and a call that starts within the text is not returned.
    assert not format_model.accepts_output(call + "\n" * 49, **fields)
    assert not format_model.accepts_output(call + " word" * 10, **fields)
    reply = format_model.decode_output(f"{call}\nSo {call}", finish="length", **fields)
    assert (len(reply.calls), reply.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize("is_nested", [False, True])
def test_properties_are_accepted_in_any_order_and_at_most_once(format_model, tool_format, is_nested):
    schema = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "required": ["b"]}
    parameters = {"properties": {"inner": schema}} if is_nested else schema
    for names in (combination for size in range(4) for combination in itertools.product("abc", repeat=size)):
        is_valid = "b" in names and len(set(names)) == len(names)
        assert is_accepted(format_model, write_keys(tool_format, names, is_nested), parameters) == is_valid, (
            names
        )


def test_union_rejects_repeated_property(format_model, tool_format):
    parameters = {"anyOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}]}
    assert is_accepted(format_model, write_keys(tool_format, ["b", "x", "a"]), parameters)
    assert not is_accepted(format_model, write_keys(tool_format, ["a", "a"]), parameters)


@pytest.mark.parametrize("additional", [True, False])
def test_property_counts_are_enforced(make_model, tool_format, additional):
    parameters = {"properties": dict.fromkeys("abcd", INTEGER), "required": ["b"], "minProperties": 2}
    for bounds in ({}, {"maxProperties": 3}):
        schema = parameters | bounds | {"additionalProperties": additional}
        for names in ["b", "ab", "ac", "xb", "cab", "bxy", "acdb", "abxy"]:
            is_valid = Draft202012Validator(schema).is_valid(dict.fromkeys(names, 1))
            assert is_accepted(make_model(tool_format), write_keys(tool_format, names), schema) == is_valid, (
                names
            )


@pytest.mark.parametrize(("num_properties", "num_required"), [(64, 0), (64, 64), (200, 10), (2500, 0)])
def test_a_wide_object_is_accepted_in_any_order(make_model, tool_format, num_properties, num_required):
    names = [f"p{index}" for index in range(num_properties)]
    required = names[num_properties - num_required :]
    parameters = {"properties": dict.fromkeys(names, INTEGER), "required": required}
    written = random.Random(0).sample(names[-200:], min(num_properties, 200))
    assert is_accepted(make_model(tool_format), write_keys(tool_format, written), parameters)
    assert not is_accepted(
        make_model(tool_format), write_keys(tool_format, [names[0], *written, names[0]]), parameters
    )
    if required:
        written.remove(required[0])
        assert not is_accepted(make_model(tool_format), write_keys(tool_format, written), parameters)


def test_required_properties_beyond_64_are_ordered_and_required(make_model, tool_format):
    names = [f"p{index}" for index in range(70)]
    parameters = {"properties": dict.fromkeys([*names, "x", "y"], INTEGER), "required": names}
    assert is_accepted(
        make_model(tool_format), write_keys(tool_format, ["y", *names[63::-1], *names[64:], "x"]), parameters
    )
    assert not is_accepted(make_model(tool_format), write_keys(tool_format, names[:-1]), parameters)
    assert not is_accepted(make_model(tool_format), write_keys(tool_format, names[1:]), parameters)


def test_a_map_may_have_thousands_of_entries(model):
    parameters = {"properties": {"a": INTEGER}, "additionalProperties": INTEGER, "minProperties": 1}
    assert is_accepted(
        model, write_call("hermes", "t", {f"k{index}": 1 for index in range(2500)}), parameters
    )


def test_a_union_of_many_wide_objects_is_accepted(make_model, tool_format):
    options = [
        make_tool("", kind={"const": kind}, **{f"p{kind}_{index}": INTEGER for index in range(30)}).parameters
        | {"required": ["kind"]}
        for kind in range(80)
    ]
    text = write_call(tool_format, "t", {"p79_29": 1, "p79_0": 2, "kind": 79})
    assert is_accepted(make_model(tool_format), text, {"oneOf": options})


def test_grammar_size_is_linear_in_the_number_of_properties(make_model, tool_format):
    def get_grammar_size(num_properties):
        tools = (make_tool("t", False, **{f"p{index:03}": INTEGER for index in range(num_properties)}),)
        return len(make_model(tool_format).prepare(tools=tools).choices[0].params.constraint.grammar)

    assert get_grammar_size(60) < 10 * get_grammar_size(6)
    assert get_grammar_size(600) < 10 * get_grammar_size(60)


@pytest.mark.parametrize("tool_format", TAGGED_FORMATS)
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "True", "True"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        (STRING, "None", "None"),
        (BOOLEAN, "True", True),
        (BOOLEAN, "false", False),
        ({}, "False", False),
        ({}, " 12", " 12"),
        ({"minLength": 2}, "ab", "ab"),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, "7", 7),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, "4", "4"),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, "[1]", [1]),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, '["a"]', '["a"]'),
        ({"type": ["string", "array"], "maxLength": 20, "items": STRING}, "[WIP] fix", "[WIP] fix"),
        ({"allOf": [{"type": ["string", "object"]}, {"type": ["string", "null"]}]}, "{}", "{}"),
    ],
)
def test_a_raw_value_has_a_type_that_its_schema_allows(format_model, tool_format, schema, text, expected):
    arguments = parse_arguments(
        format_model, write_call(tool_format, "t", {"v": text}), {"properties": {"v": schema}}
    )
    assert arguments == json.dumps({"v": expected})


@pytest.mark.parametrize("tool_format", TAGGED_FORMATS)
def test_a_declared_string_stays_a_string_in_any_composition(make_model, tool_format):
    base = {"properties": {"path": STRING, "content": STRING, "url": STRING}, "required": ["path"]}
    one_source = [{"required": ["content"]}, {"required": ["url"]}]
    arguments = {"content": '{"a": 1}', "path": "7"}
    for parameters in [
        base | {"anyOf": one_source},
        {"allOf": [base, {"anyOf": one_source}]},
        {"$ref": "#/$defs/base", "required": ["content"], "$defs": {"base": base}},
        {"anyOf": [{"required": ["path"]}, base]},
        {"patternProperties": {"^(pa|co)": STRING}},
    ]:
        assert parse_arguments(
            make_model(tool_format), write_call(tool_format, "t", arguments), parameters
        ) == json.dumps(arguments)
    for unenforceable in ({"oneOf": one_source}, {"not": {"required": ["url"]}}):
        tools = (Tool(name="t", parameters=base | unenforceable),)
        assert make_model(tool_format).decode_output(
            write_call(tool_format, "t", arguments), tools=tools
        ).calls == [("t", arguments)]


@pytest.mark.parametrize("tool_format", TAGGED_FORMATS)
def test_a_malformed_keyword_does_not_change_a_declared_type(make_model, tool_format):
    tools = (make_tool("t", a=STRING | {"required": True}, b={"$ref": "#/$defs/Gone"}, c=STRING, d="int"),)
    arguments = {"a": "1", "b": 2, "c": "3", "d": 4}
    assert make_model(tool_format).accepts_output(write_call(tool_format, "t", arguments), tools=tools)
    assert make_model(tool_format).decode_output(
        write_call(tool_format, "t", arguments), tools=tools
    ).calls == [("t", arguments)]


def test_later_discriminator_determines_earlier_argument_type(format_model, tool_format):
    options = {"text": STRING, "count": INTEGER, "list": {"type": "array"}}
    definitions = {
        kind: make_tool("", kind={"const": kind}, v=schema).parameters for kind, schema in options.items()
    }
    parameters = {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in options], "$defs": definitions}
    for kind, value in [("text", "12"), ("count", 12), ("text", "[12]"), ("list", [12])]:
        for arguments in ({"v": value, "kind": kind}, {"kind": kind, "v": value}):
            assert (
                json.loads(parse_arguments(format_model, write_call(tool_format, "t", arguments), parameters))
                == arguments
            )


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"minimum": 2.5e-5, "maximum": 300},
        {"exclusiveMinimum": -300, "exclusiveMaximum": -2.5e-5},
        {"minimum": 2, "maximum": 3},
    ],
)
def test_a_bounded_number_may_have_an_exponent(make_model, tool_format, bounds):
    schema = {"type": "number"} | bounds
    for sign, magnitude in itertools.product(
        ["", "-"], ["1e-07", "2.4e-05", "2.5e-05", "9.9E-1", "1e0", "2.5e0", "3e+2", "3.1e2", "1e+22"]
    ):
        text = write_call(tool_format, "t", {"v": 12345}).replace("12345", sign + magnitude)
        is_valid = Draft202012Validator(schema).is_valid(float(sign + magnitude))
        assert is_accepted(make_model(tool_format), text, {"properties": {"v": schema}}) == is_valid, (
            sign + magnitude
        )


def test_json_may_escape_characters_outside_ascii(model):
    arguments = {"größe": "é🦭", "side": "港"}
    text = write_call("hermes", "t", {}).replace("{}", json.dumps(arguments))
    parameters = {"properties": {"größe": STRING, "side": {"enum": ["港", "port"]}}}
    assert json.loads(parse_arguments(model, text, parameters)) == arguments


def test_glm_needs_no_newline_between_arguments(make_model):
    text = write_keys("glm_lines", ["a", "b"]).replace("\n<arg_key>b", "<arg_key>b")
    parameters = {"properties": {"a": INTEGER, "b": INTEGER}}
    assert parse_arguments(make_model("glm_lines"), text, parameters) == '{"a": 1, "b": 1}'


def test_references_resolve_by_anchor_and_by_id(make_model, tool_format):
    inner = {"$id": "inner.json", "$ref": "#/$defs/value", "$defs": {"value": BOOLEAN}}
    parameters = {
        "$id": "urn:example:tool",
        "properties": {"a": {"$ref": "#count"}, "b": {"$ref": "inner.json"}},
        "$defs": {"value": INTEGER | {"$anchor": "count"}, "inner": inner},
    }
    assert is_accepted(make_model(tool_format), write_call(tool_format, "t", {"a": 1, "b": True}), parameters)
    assert not is_accepted(make_model(tool_format), write_call(tool_format, "t", {"b": 1}), parameters)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf"),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]},
            "anyOf",
        ),
        ({"properties": {"a": False}, "required": ["a"]}, "no value satisfies"),
    ],
)
def test_unenforceable_composition_is_rejected_only_if_call_is_required(
    make_model, tool_format, parameters, message
):
    tools = (Tool(name="t", parameters=parameters),)
    with pytest.raises(RequestError, match=f"'t'.*{message}"):
        make_model(tool_format).prepare(tools=tools, tool_choice="required")
    assert make_model(tool_format).accepts_output(write_call(tool_format, "t", {"a": 1}), tools=tools)
    assert make_model(tool_format).decode_output(
        write_call(tool_format, "t", {"a": 1}), tools=tools
    ).calls == [("t", {"a": 1})]
