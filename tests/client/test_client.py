import asyncio
import sys

import pytest
from grpc import StatusCode

from kvferry.client import CallError, ChatOptions, Client, tool, tool_result, user
from kvferry.v1.chat_pb2 import ChatRequest
from tests.support.gateway import DOCK_FUNCTION, MODEL_NAME, find_free_port, format_tool_call
from tests.support.grpc_api import run_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def run_with_blocking_client(address, function):
    with Client(address) as client:
        return await asyncio.to_thread(function, client)


async def test_tool_loop_with_the_blocking_client(api):
    def run_tool_loop(client):
        messages, tools = [user("Dock at 5")], [tool(**DOCK_FUNCTION)]
        reply = client.chat(messages, tools=tools, model=client.models()[0].id).choices[0].message
        messages += [reply, tool_result(reply.tool_calls[0], "Moored fast")]
        with client.stream(messages, tools=tools) as stream:
            text = "".join(delta.content for delta in stream)
        return text, stream.response(), client.receipt(stream.response().id)

    api.queue_replies(format_tool_call("dock", berth=5), "We are at berth 5.")
    text, response, receipt = await run_with_blocking_client(api.address, run_tool_loop)
    assert text == response.choices[0].message.content == "We are at berth 5."
    assert (response.model, receipt.response_id) == (MODEL_NAME, response.id)
    assert '{"berth": 5}' in api.last_prompt and "Moored fast" in api.last_prompt


async def test_closing_a_blocking_stream_cancels_it_and_keeps_partial_output(api):
    api.queue_replies("wave " * 4000)
    api.worker.step_s = 0.01
    with Client(api.address) as client:
        with client.stream("Ahoy") as stream:
            assert not stream.response().choices
            await asyncio.to_thread(next, iter(stream))
        await wait_until(lambda: api.worker.aborted_ids)
    partial = stream.response()
    assert partial.choices[0].message.content.startswith("wave")
    assert not partial.choices[0].HasField("finish") and not partial.HasField("usage")


@pytest.mark.parametrize("function", [lambda c: c.chat("Hi", n=0), lambda c: list(c.stream("Hi", n=0))])
async def test_rejected_request_raises_call_error(api, function):
    with pytest.raises(CallError, match="INVALID_ARGUMENT: n must be") as exc_info:
        await run_with_blocking_client(api.address, function)
    assert (exc_info.value.code, exc_info.value.param) == ("invalid_request", "n")


async def test_connection_failure_raises_call_error():
    with pytest.raises(CallError) as exc_info:
        await run_with_blocking_client(f"127.0.0.1:{find_free_port()}", Client.models)
    assert (exc_info.value.status, exc_info.value.code) == (StatusCode.UNAVAILABLE, None)


async def test_stop_must_be_a_list(api):
    with pytest.raises(TypeError, match="list"):
        await api.client.chat("Ahoy", stop="END")


async def test_chat_options_match_the_proto_fields():
    assert {"messages", *ChatOptions.__annotations__} == set(ChatRequest.DESCRIPTOR.fields_by_name)


async def test_client_imports_no_server_package():
    result = await run_program(sys.executable, "-c", "import sys, kvferry.client; print(*sys.modules)")
    packages = {name.split(".")[1] for name in result.stdout.split() if name.startswith("kvferry.")}
    assert packages == {"client", "v1"}
