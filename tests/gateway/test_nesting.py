"""Deeply nested JSON. From Python 3.14, C parsers recurse until the stack is nearly full."""

import pytest

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.parametrize("depth", [150, 5000, 20_000, 60_000]),
]


def make_nested_json(depth):
    return '{"items":' * depth + "{}" + "}" * depth


async def test_nested_body_is_rejected(api, depth):
    data = f'{{"chat_template_kwargs": {make_nested_json(depth)}}}'
    reply = await api.request("POST", "/v1/chat/completions", data=data, status=400)
    assert reply["error"]["code"] == "too_deep"


async def test_nested_schema_in_a_string_is_rejected(api, depth):
    reply = await api.chat(structured_outputs={"json": make_nested_json(depth)}, status=400)
    assert (reply["error"]["code"], reply["error"]["param"]) == ("too_deep", "structured_outputs")


async def test_nested_arguments_in_history_do_not_fail_the_request(api, depth):
    tool_call = {"id": "a", "function": {"name": "dock", "arguments": make_nested_json(depth)}}
    messages = [{"role": "user", "content": "Dock"}, {"role": "assistant", "tool_calls": [tool_call]}]
    assert (await api.post("/tokenize", {"messages": messages}))["count"] > depth
