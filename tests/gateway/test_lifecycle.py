"""Client disconnects, failures and shutdown, over real sockets."""

import asyncio

import pytest

from kvferry.gateway.http import responder
from kvferry.router.stream import TokenStream
from tests.support.gateway import DOCK_FUNCTION, format_tool_call, make_chat_tools, run_scripted_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")
MESSAGES = [{"role": "user", "content": "Ahoy"}]
REQUESTS = [
    ("/v1/chat/completions", {"messages": MESSAGES}),
    ("/v1/chat/completions", {"messages": MESSAGES, "n": 3}),
    ("/v1/completions", {"prompt": "Ahoy", "max_tokens": 3000}),
    ("/v1/responses", {"input": MESSAGES}),
    ("/v1/messages", {"messages": MESSAGES}),
]
LONG_REPLY = "sea " * 3000


@pytest.mark.parametrize("phase", ["queued", "decoding"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), REQUESTS)
async def test_disconnect_aborts_every_choice(api, caplog, path, body, stream, phase):
    num_choices = body.get("n", 1)
    api.queue_replies(*[LONG_REPLY] * num_choices)
    api.worker.step_s = 0.005
    if phase == "queued":
        api.worker.step_gate.clear()
    _, writer = await api.open_connection(path, body | {"stream": stream})
    await wait_until(lambda: len(api.worker.running) == num_choices)
    await wait_until(
        lambda: phase == "queued" or all(sequence.num_sent > 2 for sequence in api.worker.running.values())
    )
    writer.close()
    await wait_until(lambda: not api.worker.running)
    assert sorted(api.worker.aborted_ids) == sorted(request.request_id for request in api.worker.requests)
    await api.get(f"/v1/receipts/{api.last_request.request_id.rpartition('-')[0]}")
    assert not caplog.records


async def test_kv_retention_is_requested_only_after_tool_calls(api, monkeypatch):
    retained_ids = []
    monkeypatch.setattr(
        TokenStream, "request_kv_retention", lambda stream: retained_ids.append(stream.trace.request_id)
    )
    api.queue_replies(format_tool_call("dock", berth=1), "Moored")
    for _ in range(2):
        await api.chat(tools=make_chat_tools(DOCK_FUNCTION))
    assert retained_ids == [api.worker.requests[0].request_id]


async def test_stop_string_aborts_the_sequence(api):
    api.queue_replies("port bow " + LONG_REPLY)
    api.worker.step_s = 0.005
    await api.chat(stop="bow")
    await wait_until(lambda: api.worker.aborted_ids == [api.last_request.request_id])


@pytest.mark.parametrize(("path", "body"), REQUESTS)
async def test_failure_before_the_first_token_returns_an_error_status(api, path, body):
    api.queue_replies(RuntimeError("no room for the prompt"), LONG_REPLY, LONG_REPLY)
    api.worker.step_s, api.worker.chunk = 0.005, 0
    reply = await api.post(path, body | {"stream": True}, status=500)
    assert reply["error"]["message"] == "no room for the prompt"
    await wait_until(lambda: not api.worker.running)


async def test_worker_restart_timeout_ends_each_stream_with_one_error(monkeypatch):
    monkeypatch.setattr("kvferry.router.router._WORKER_RESTART_TIMEOUT_S", 0.01)
    async with run_scripted_gateway() as api:
        api.queue_replies(*[LONG_REPLY] * 7)
        api.worker.step_s = 0.005
        streams = asyncio.gather(*(api.post(path, body | {"stream": True}) for path, body in REQUESTS))
        await wait_until(lambda: sum(sequence.num_sent > 5 for sequence in api.worker.running.values()) == 7)
        await api.worker.stop()
        *choices, responses, messages = await streams
        for events in choices:
            assert ["error" in event for event in events[:-1]].index(True) == len(events) - 2
            assert "worker stopped" in events[-2]["error"]["message"]
        assert responses[-1]["type"] == "response.failed"
        assert "worker stopped" in responses[-1]["response"]["error"]["message"]
        assert (messages[-1]["type"], messages[-1]["error"]["type"]) == ("error", "api_error")
        await api.get("/health")
        await api.get("/ready", status=503)
        await api.chat(status=503)


async def test_shutdown_sends_an_error_to_running_streams():
    async with run_scripted_gateway() as api:
        api.queue_replies(LONG_REPLY)
        api.worker.step_s = 0.005
        reader, writer = await api.open_connection(
            "/v1/chat/completions", {"messages": MESSAGES, "stream": True}
        )
        await reader.readuntil(b"data:")
    assert b"shutting down" in await reader.read()
    writer.close()


async def test_queued_stream_receives_heartbeats(api, monkeypatch):
    monkeypatch.setattr(responder, "HEARTBEAT_INTERVAL_S", 0.01)
    api.worker.step_gate.clear()
    async with api.http.post("/v1/chat/completions", json={"messages": MESSAGES, "stream": True}) as response:
        assert await response.content.readexactly(6) == b":\n\n:\n\n"
        api.worker.step_gate.set()
        assert b"data: [DONE]" in await response.read()


async def test_unexpected_exception_returns_500_without_logging_the_prompt(api, monkeypatch, caplog):
    async def raise_error(request, *_):
        raise ValueError(request.messages[0].content)

    monkeypatch.setattr(api.gateway.service.codec, "prepare", raise_error)
    prompt = "The cargo is saffron"
    assert "saffron" not in str(await api.chat(prompt, status=500))
    assert "ValueError" in caplog.text and "saffron" not in caplog.text


async def test_embedding_input_beyond_the_resident_length_is_rejected():
    async with run_scripted_gateway(cluster={"resident_len": 64}) as api:
        reply = await api.post("/v1/embeddings", {"input": [5] * 64}, status=400)
    assert reply["error"]["code"] == "context_length_exceeded" and "64 tokens" in reply["error"]["message"]
