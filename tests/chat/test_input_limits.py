"""Input that would exhaust the tokenizer or the grammar compiler is rejected."""

import json

import pytest

from kvferry.chat.request import Message, OutputFormat, ToolCall
from kvferry.chat.sampling import MAX_ARGUMENT_MARKS
from kvferry.chat.tokenizer import MAX_UNBROKEN_CHARS
from kvferry.core.errors import RequestError


def make_chained_schema(count):
    parts = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}]} for i in range(count)}
    schema = {"$ref": "#/$defs/d0", "$defs": parts | {f"d{count}": {"type": "integer"}}}
    return OutputFormat("json_schema", json.dumps(schema)), "7"


def make_chained_rules(count):
    rules = "".join(f"r{i}: r{i + 1}\n" for i in range(count))
    return OutputFormat("lark", f'start: r0\n{rules}r{count}: "7"'), "7"


@pytest.mark.parametrize("make_chain", [make_chained_schema, make_chained_rules])
def test_long_reference_chain_is_rejected_without_stack_overflow(model, make_chain):
    with pytest.raises(RequestError, match="chain too deeply"):
        model.prepare(output_format=make_chain(20_000)[0])
    output_format, answer = make_chain(100)
    assert model.accepts_output(answer, output_format=output_format)


def test_oversized_arguments_in_history_are_rejected(model):
    call = ToolCall("c", "dock", "[]," * (MAX_ARGUMENT_MARKS // 3))
    with pytest.raises(RequestError, match="brackets and commas"):
        model.prepare([Message(role="assistant", tool_calls=(call, call))])


def test_oversized_unsplittable_text_is_rejected(model):
    with pytest.raises(RequestError, match="cannot be split"):
        model.prepare(prompt="1" * (MAX_UNBROKEN_CHARS + 1), max_model_len=1 << 30)
