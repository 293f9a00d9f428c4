import asyncio

import pytest
from grpc import StatusCode

from kvferry.client import AsyncClient, CallError, Message, OutputFormat, Sampling, Tool, ToolCall, tool, user
from kvferry.gateway.grpc.requests import MAX_TOOL_CALLS
from tests.support.gateway import DOCK_FUNCTION
from tests.support.grpc_api import MAX_MODEL_LEN, run_scripted_grpc_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def expect_call_error(awaitable):
    with pytest.raises(CallError) as exc_info:
        await awaitable
    return exc_info.value


async def read_stream(stream, deltas=None):
    async with stream:
        async for delta in stream:
            if deltas is not None:
                deltas.append(delta)


@pytest.mark.parametrize(
    ("request_fields", "param", "expected_text"),
    [
        ({"messages": []}, "messages", "empty"),
        ({"messages": [Message(content="Hi")]}, "messages[0].role", "ROLE_USER"),
        ({"messages": [user("Hi"), Message(role=99)]}, "messages[1].role", "ROLE_USER"),
        ({"messages": [user("")] * 20_001}, "messages", "limit is 20000"),
        ({"messages": [Message(tool_calls=[ToolCall()] * (MAX_TOOL_CALLS + 1))]}, "tool_calls", "limit"),
        (
            {"tools": [Tool(name="a", parameters_json='{"type": ')]},
            "tools[0].parameters_json",
            "Invalid JSON",
        ),
        ({"tools": [Tool(name="a", parameters_json="[]")]}, "tools[0].parameters_json", "object"),
        ({"tools": [Tool(name="a", parameters_json="[" * 100_000)]}, "tools[0].parameters_json", "nested"),
        ({"tool_choice": "TOOL_CHOICE_REQUIRED"}, "tool_choice", "no tools"),
        ({"tool_choice": 99}, "tool_choice", "99"),
        ({"tools": [tool(**DOCK_FUNCTION)], "tool_name": "sail"}, "tool_choice", "sail"),
        ({"tools": [tool(**DOCK_FUNCTION)], "tool_name": "港" * 100_000}, "tool_choice", "港"),
        ({"tool_name": "dock", "tool_choice": "TOOL_CHOICE_NONE"}, "tool_choice", "tool_name"),
        ({"output_format": OutputFormat(regex="(")}, "output_format", ""),
        ({"output_format": OutputFormat(json_schema="{")}, "output_format", ""),
        ({"output_format": OutputFormat(choice={})}, "output_format", ""),
        ({"sampling": Sampling(temperature=float("nan"))}, "sampling.temperature", "nan"),
        ({"sampling": Sampling(logit_bias={2**31: 1})}, "sampling.logit_bias", "token id"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"n": 0}, "n", "between"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"chat_template_kwargs_json": "7"}, "chat_template_kwargs_json", "object"),
    ],
)
async def test_invalid_field_is_reported_before_any_delta(api, request_fields, param, expected_text):
    fields, deltas = {"messages": "Ahoy"} | request_fields, []
    for attempt in (api.client.chat(**fields), read_stream(api.client.stream(**fields), deltas)):
        error = await expect_call_error(attempt)
        assert (error.status, error.param) == (StatusCode.INVALID_ARGUMENT, param)
        assert expected_text in error.message
    assert not deltas and not api.worker.requests


async def test_prompt_beyond_max_model_len_is_rejected(api):
    error = await expect_call_error(read_stream(api.client.stream(" tide" * MAX_MODEL_LEN)))
    assert (error.status, error.code) == (StatusCode.INVALID_ARGUMENT, "context_length_exceeded")
    assert str(MAX_MODEL_LEN) in error.message


async def test_unknown_names_are_not_found(api):
    error = await expect_call_error(api.client.chat("Ahoy", model="barge"))
    assert (error.status, error.code) == (StatusCode.NOT_FOUND, "model_not_found")
    assert (await expect_call_error(api.client.receipt("chat-0"))).status == StatusCode.NOT_FOUND


async def test_oversized_request_is_rejected(api):
    error = await expect_call_error(api.client.chat("a" * (api.gateway.config.max_body_bytes + 1)))
    assert error.status == StatusCode.RESOURCE_EXHAUSTED


async def test_worker_error_message_reaches_the_client(api):
    api.queue_replies(RuntimeError("the engine room is flooded"))
    error = await expect_call_error(read_stream(api.client.stream("Ahoy")))
    assert error.status == StatusCode.INTERNAL and "flooded" in error.message


async def test_unexpected_exception_is_logged_without_request_text(api, monkeypatch, caplog):
    monkeypatch.setattr(api.gateway.service, "resolve_model", lambda name: {}[name])
    error = await expect_call_error(api.client.chat("Ahoy", model="private"))
    assert error.status == StatusCode.INTERNAL
    assert "private" not in error.message + caplog.text and "KeyError" in caplog.text


@pytest.mark.parametrize("is_streaming", [False, True])
async def test_cancelling_a_waiting_call_aborts_every_choice(api, is_streaming):
    api.worker.step_gate.clear()
    task = asyncio.create_task(
        read_stream(api.client.stream("Hi", n=2)) if is_streaming else api.client.chat("Hi", n=2)
    )
    await wait_until(lambda: len(api.worker.running) == 2)
    task.cancel()
    await wait_until(lambda: len(api.worker.aborted_ids) == 2)
    assert not api.worker.running


async def test_closing_a_stream_aborts_it_without_logging(api, caplog):
    api.worker.step_s = 0.002
    for count in range(1, 21):
        api.queue_replies("wave " * 4000)
        async with api.client.stream("Ahoy") as stream:
            await anext(aiter(stream))
        await wait_until(lambda count=count: len(api.worker.aborted_ids) == count)
    assert not api.worker.running and not caplog.records


async def test_expired_deadline_aborts_the_request(api):
    api.worker.step_gate.clear()
    await api.client.models()
    error = await expect_call_error(api.client.chat("Ahoy", timeout=0.5))
    assert error.status == StatusCode.DEADLINE_EXCEEDED
    await wait_until(lambda: len(api.worker.aborted_ids) == len(api.worker.requests))
    assert not api.worker.running


async def test_every_call_is_authenticated_and_tenants_are_isolated():
    async with (
        run_scripted_grpc_gateway(api_keys=("red", "green")) as api,
        AsyncClient(api.address, api_key="red") as red,
        AsyncClient(api.address, api_key="green") as green,
        AsyncClient(api.address, api_key="blue") as blue,
    ):
        prompt = " tide" * 100
        response = await red.chat(prompt)
        for client in (api.client, blue):
            calls = (
                client.chat("Hi"),
                read_stream(client.stream("Hi")),
                client.models(),
                client.receipt(response.id),
            )
            assert {(await expect_call_error(call)).status for call in calls} == {StatusCode.UNAUTHENTICATED}
        assert (await red.receipt(response.id)).response_id == response.id
        assert (await expect_call_error(green.receipt(response.id))).status == StatusCode.NOT_FOUND
        assert (
            (await green.chat(prompt)).usage.cached_tokens == 0 < (await red.chat(prompt)).usage.cached_tokens
        )
