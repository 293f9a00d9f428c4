"""Overload, rate limits, slow clients and draining."""

import asyncio
import random
import signal
import socket
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest

from kvferry.client import CallError
from kvferry.gateway import admission, counters, limits
from kvferry.gateway.admission import AdmissionController, RateLimitError
from kvferry.gateway.auth.tenants import Tenant, TenantLimits
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.http.connection import MAX_HEADER_BYTES
from kvferry.v1.chat_pb2 import ROLE_USER, StreamChatRequest
from tests.support.gateway import run_gateway_processes, run_scripted_gateway
from tests.support.grpc_api import run_scripted_grpc_gateway
from tests.support.scripted_worker import run_scripted_cluster
from tests.support.waiting import wait_until

PROMPT = {"prompt": [5]}
LOGPROBS_REQUEST = {"messages": [{"role": "user"}], "stream": True, "logprobs": True, "top_logprobs": 20}


def make_config(**settings):
    return GatewayConfig(model_name="m", model_path="", **settings)


def get_num_running(api):
    return api.gateway.service.admission.get_tenant_status()[0]["running"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(counters, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


async def test_overload_returns_retry_after_and_probes_still_succeed():
    async with run_scripted_grpc_gateway(max_concurrent_requests=3) as api:
        api.worker.step_gate.clear()
        in_flight = asyncio.gather(api.chat(n=2), api.client.chat("Ahoy"))
        await wait_until(lambda: len(api.worker.running) == 3)
        async with api.http.post("/v1/completions", json=PROMPT) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "1")
            assert (await response.json())["error"]["code"] == "overloaded"
        with pytest.raises(CallError) as exc_info:
            await api.client.chat("Ahoy")
        assert (exc_info.value.status, exc_info.value.retry_after_s) == (
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            1,
        )
        for path in ("/ready", "/metrics", "/v1/cluster"):
            await api.get(path)
        api.worker.step_gate.set()
        await in_flight
        await api.chat(n=4, status=400)
        await api.chat(n=3)
        assert get_num_running(api) == 0


def test_default_limits_reserve_capacity_for_an_idle_tenant():
    controller = AdmissionController(make_config(tenants=(Tenant(name="busy"), Tenant(name="idle"))))

    def admit_until_rejected(tenant):
        permits = []
        with suppress(RateLimitError):
            while True:
                permits.append(controller.admit(tenant))
        return len(permits)

    assert [admit_until_rejected("busy"), admit_until_rejected("idle")] == [3072, 1024]


def test_gateways_share_one_token_bucket(tmp_path, clock):
    settings = make_config(limits=TenantLimits(requests_per_minute=60), metrics_dir=str(tmp_path))
    controllers, rng, level, num_rejected = (
        [AdmissionController(settings) for _ in range(3)],
        random.Random(0),
        60,
        0,
    )
    for _ in range(3000):
        delay_s = 100 if rng.random() < 0.003 else rng.choice([0, 0, 0.25, 1])
        clock.now_s, level = clock.now_s + delay_s, min(level + delay_s, 60)
        try:
            with rng.choice(controllers).admit(""):
                level -= 1
        except RateLimitError as error:
            assert error.retry_after_ms == (1 - level) * 1000 > 0
            num_rejected += 1
        assert level >= 0
    assert 500 < num_rejected < 2500


def test_restarted_gateway_releases_stale_permits(tmp_path):
    settings = make_config(limits=TenantLimits(max_concurrent_requests=1), metrics_dir=str(tmp_path))
    first, second = AdmissionController(settings), AdmissionController(settings)
    first.admit("")
    with pytest.raises(RateLimitError, match="may have 1 requests"):
        second.admit("")
    first.close()
    AdmissionController(settings)
    second.admit("")


async def test_token_rate_limit_excludes_cached_tokens(clock):
    async with run_scripted_gateway(limits=TenantLimits(tokens_per_minute=600)) as api:
        num_tokens = 0
        while num_tokens < 600:
            usage = (await api.chat("keel " * 200))["usage"]
            num_tokens += usage["total_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        async with api.http.post("/v1/messages", json={"messages": LOGPROBS_REQUEST["messages"]}) as response:
            assert (await response.json())["error"]["type"] == "rate_limit_error"
            assert int(response.headers["retry-after-ms"]) == pytest.approx((num_tokens - 599) * 100, abs=1)
            clock.now_s += int(response.headers["retry-after"]) + 0.001
        await api.chat()


async def test_in_flight_body_bytes_are_limited(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 10_000)
    async with run_scripted_gateway() as api:
        api.worker.step_gate.clear()
        in_flight = asyncio.create_task(api.chat(user="a" * 6000))
        await wait_until(lambda: api.worker.running)
        await api.chat(user="a" * 6000, status=429)
        api.worker.step_gate.set()
        await in_flight
        await api.chat(user="a" * 6000)


async def test_limits_hold_across_processes_and_sigterm_drains():
    async with (
        run_scripted_cluster(lambda _: [500, 501]) as (info, (worker,)),
        run_gateway_processes(2, info, max_concurrent_requests=12) as (gateways, http),
    ):
        worker.step_gate.clear()
        in_flight = []
        while len(in_flight) < 12:
            in_flight.append(asyncio.create_task(http.post("/v1/completions", json=PROMPT)))
            await wait_until(lambda: len(worker.running) == len(in_flight))
        assert {(await http.post("/v1/completions", json=PROMPT)).status for _ in range(8)} == {429}
        for gateway in gateways:
            gateway.send_signal(signal.SIGTERM)
        while (await http.get("/ready")).status == 200:
            await asyncio.sleep(0.01)
        worker.step_gate.set()
        assert {response.status for response in await asyncio.gather(*in_flight)} == {200}
        assert [await gateway.wait() for gateway in gateways] == [0, 0]


async def test_drain_rejects_new_requests_and_times_out():
    async with run_scripted_grpc_gateway(drain_timeout_s=0.05) as api:
        api.worker.step_gate.clear()
        in_flight = asyncio.create_task(api.client.chat("Ahoy"))
        await wait_until(lambda: api.worker.running)
        await api.gateway.drain()
        assert "shutting down" in (await api.chat(status=503))["error"]["message"]
        await api.get("/ready", status=503)
        assert not (await api.get("/v1/cluster"))["ready"]
        await api.get("/health")
        api.worker.step_gate.set()
        assert (await in_flight).choices[0].message.content == "Aye"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_stalled_reader_is_disconnected_without_blocking_others(monkeypatch, caplog, protocol):
    async with (
        run_scripted_grpc_gateway() as api,
        grpc.aio.insecure_channel(api.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        await asyncio.gather(channel.channel_ready(), api.get("/ready"))
        monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.5)
        api.queue_replies(*["sea " * 4000] * 2)
        api.worker.chunk, api.worker.step_s = 100, 0.001
        if protocol == "http":
            _, writer = await api.open_connection("/v1/chat/completions", LOGPROBS_REQUEST | {"n": 2})
            writer.transport.pause_reading()
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        else:
            request = StreamChatRequest(chat={"messages": [{"role": ROLE_USER}], "logprobs": 20, "n": 2})
            writer = channel.unary_stream("/kvferry.v1.ChatService/StreamChat")(request.SerializeToString())
        await wait_until(lambda: len(api.worker.requests) == 2)
        assert (await api.chat())["choices"][0]["message"]["content"] == "Aye"
        await wait_until(lambda: get_num_running(api) == 0)
        assert 'outcome="aborted"} 1' in await api.get("/metrics")
        writer.close() if protocol == "http" else writer.cancel()
    assert not caplog.records


@pytest.mark.parametrize(
    "data",
    [b"", b"GET /health HTT", b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"],
    ids=["nothing", "partial headers", "partial body"],
)
async def test_stalled_sender_is_disconnected(monkeypatch, data):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.05)
    async with run_scripted_gateway() as api:
        reader, writer = await asyncio.open_connection("127.0.0.1", api.gateway.port)
        writer.write(data)
        with suppress(ConnectionError):
            assert await reader.read() == b""
        await wait_until(lambda: get_num_running(api) == 0)
        writer.close()


async def test_slow_generation_does_not_trigger_the_client_timeout(monkeypatch):
    async with run_scripted_grpc_gateway() as api:
        await asyncio.gather(api.client.chat("Ahoy"), api.chat())  # Opens both connections.
        monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.5)
        api.worker.chunk, api.worker.step_s = 100, 1.1

        async def read_stream():
            async with api.client.stream("Ahoy") as stream:
                return "".join([delta.content async for delta in stream])

        assert (await asyncio.gather(read_stream(), api.chat(stream=True)))[0] == "Aye"


async def test_header_size_is_limited():
    async with run_scripted_gateway() as api:
        await api.get("/health", headers={"x-note": "a" * (MAX_HEADER_BYTES // 2)})
        reader, writer = await asyncio.open_connection("127.0.0.1", api.gateway.port)
        writer.write(b"GET /health HTTP/1.1\r\nx-note: ".ljust(MAX_HEADER_BYTES + 1, b"a"))
        assert b"headers are larger" in await reader.read()
        writer.close()
