"""For random schemas, the grammar allows exactly the valid calls, and the parser restores their values."""

import itertools
import json

import pytest
from jsonschema import Draft202012Validator
from transformers.utils.chat_template_utils import render_jinja_template

from kvferry.chat.request import Tool
from tests.support.chat_models import make_cached_model_factory
from tests.support.random_schemas import SCALARS, SchemaGenerator

_FOR_EACH = "{% for key, value in arguments.items() %}"
_AS_JSON = "{{ value if value is string else value | tojson }}"
_AS_PYTHON = (
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
)


def write_xml_template(value):
    parameter = "<parameter={{ key }}>\n" + value + "\n</parameter>\n"
    return "<tool_call>\n<function=t>\n" + _FOR_EACH + parameter + "{% endfor %}</function>\n</tool_call>"


def write_glm_template(value, gap):
    argument = "<arg_key>{{ key }}</arg_key>" + gap + "<arg_value>" + value + "</arg_value>" + gap
    return "<tool_call>t" + gap + _FOR_EACH + argument + "{% endfor %}</tool_call>"


CALL_TEMPLATES = {
    "hermes": ['<tool_call>\n{"name": "t", "arguments": {{ arguments | tojson }}}\n</tool_call>'],
    "llama3": ['{"name": "t", "parameters": {{ arguments | tojson }}}'],
    "qwen3_coder": [write_xml_template(_AS_JSON), write_xml_template(_AS_PYTHON)],
    "glm": [write_glm_template(_AS_JSON, ""), write_glm_template(_AS_PYTHON, "")],
    "glm_lines": [write_glm_template(_AS_JSON, "\n")],
}


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    return make_cached_model_factory(tmp_path_factory)


def render_call(template, arguments):
    (text,), _ = render_jinja_template([[]], chat_template=template, arguments=arguments)
    return text


def encode_canonically(value):
    """Encode `value` for comparison. Unlike `==`, this distinguishes `True` from `1`."""
    return json.dumps(value, sort_keys=True)


def list_spellings(value):
    """Return the texts that denote `value` between tags."""
    return {value} if isinstance(value, str) else {json.dumps(value, ensure_ascii=False), str(value)}


def check_round_trip(model, tools, text, arguments, is_tagged):
    """Return whether the call round-trips unchanged. If not, `text` must be ambiguous under the schema."""
    assert model.accepts_output(text, tools=tools, tool_choice="required")
    reply = model.decode_output(text, tools=tools)
    assert model.decode_output(text, chunks=itertools.repeat(1), tools=tools).to_tuple() == reply.to_tuple()
    ((name, parsed),) = reply.calls
    assert (name, reply.finish_reason, reply.text) == ("t", "tool_calls", "")
    if encode_canonically(parsed) == encode_canonically(arguments):
        return True
    assert is_tagged
    assert Draft202012Validator(tools[0].parameters).is_valid(parsed)
    assert parsed.keys() == arguments.keys()
    assert all(list_spellings(parsed[key]) & list_spellings(value) for key, value in arguments.items())
    return False


def mutate_value(rng, value):
    """Return a copy of `value` with one property or item removed or replaced."""
    if not value or not isinstance(value, list | dict):
        return rng.choice(rng.choice(SCALARS)[1])
    copy = value.copy()
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.3:
        del copy[key]
    else:
        copy[key] = mutate_value(rng, value[key])
    return copy


@pytest.mark.parametrize("tool_format", CALL_TEMPLATES)
def test_valid_arguments_round_trip_in_any_order(make_model, generate_rngs, tool_format):
    results = []
    for rng in generate_rngs(40):
        model = make_model(tool_format, tags=rng.random() < 0.5)
        schema, values = SchemaGenerator(rng).generate_tool(num_values=4)
        tools = (Tool(name="t", parameters=schema),)
        for arguments in values:
            text = render_call(rng.choice(CALL_TEMPLATES[tool_format]), arguments)
            results.append(
                check_round_trip(model, tools, text, arguments, tool_format not in ("hermes", "llama3"))
            )
    assert len(results) >= 120
    assert sum(results) >= 0.95 * len(results)


@pytest.mark.parametrize("tool_format", CALL_TEMPLATES)
def test_a_call_that_the_grammar_allows_is_valid(make_model, generate_rngs, tool_format):
    num_rejected = 0
    for rng in generate_rngs(40):
        model = make_model(tool_format, tags=rng.random() < 0.5)
        schema, values = SchemaGenerator(rng).generate_tool(num_values=6)
        tools = (Tool(name="t", parameters=schema),)
        for arguments in filter(None, values):
            text = render_call(rng.choice(CALL_TEMPLATES[tool_format]), mutate_value(rng, arguments))
            if model.accepts_output(text, tools=tools, tool_choice="required"):
                ((_, parsed),) = model.decode_output(text, tools=tools).calls
                Draft202012Validator(schema).validate(parsed)
            else:
                num_rejected += 1
    assert num_rejected >= 40
