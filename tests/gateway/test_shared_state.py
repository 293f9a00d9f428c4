"""Deduplication of shared request data, its byte accounting, and per-tenant thread pools."""

import asyncio
import threading

import msgspec
import pytest

from kvferry.core import rpc
from kvferry.core.fair_executor import FairExecutor, current_tenant
from kvferry.core.messages import GenerateRequest
from kvferry.gateway import admission
from kvferry.gateway.auth.tenants import Tenant
from tests.support.gateway import run_scripted_gateway

FULL_BIAS = dict.fromkeys(map(str, range(49152)), 1)


async def test_choices_share_their_prompt_bias_and_grammar_on_the_wire(monkeypatch):
    sizes, send = [], rpc.RpcChannel.send

    def measure_and_send(channel, message):
        if isinstance(message, GenerateRequest):
            sizes.append(len(msgspec.msgpack.encode(message)))
        send(channel, message)

    monkeypatch.setattr(rpc.RpcChannel, "send", measure_and_send)
    async with run_scripted_gateway() as api:
        constraint = {"regex": "Aye|" + "a" * 1000}
        await api.chat("Ahoy " * 500, n=128, logit_bias=FULL_BIAS, structured_outputs=constraint)
        first, *others = api.worker.requests
        assert len(sizes) == 128 and max(sizes[1:]) < 1000
        assert len(first.params.logit_bias) == len(FULL_BIAS)
        assert len({request.params.seed for request in others}) == 127
        for request in others:
            assert request.tokens is first.tokens and request.hashes is first.hashes
            assert request.params.logit_bias is first.params.logit_bias
            assert request.params.constraint is first.params.constraint
        await api.chat("Ahoy " * 500)
        assert (api.last_request.params.logit_bias, api.last_request.params.constraint) == ({}, None)


async def test_logit_bias_counts_once_toward_in_flight_bytes(monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_BYTES", 8 << 20)
    async with run_scripted_gateway() as api:
        await api.chat(n=128, logit_bias=dict.fromkeys(map(str, range(10_000)), 1))
        assert (await api.chat(logit_bias=FULL_BIAS, status=429))["error"]["code"] == "overloaded"


async def test_scheduling_tenant_is_independent_of_cache_salt():
    async with run_scripted_gateway(api_keys=["first", "second"]) as api:
        for key, salt in ("first", "x"), ("first", "y"), ("second", "x"):
            await api.chat(headers={"x-api-key": key}, cache_salt=salt)
        first, salted, second = (request.tenant for request in api.worker.requests)
        assert first == salted != second


async def test_tenant_cannot_exhaust_the_threads_of_another():
    executor, unblocked, loop = FairExecutor(2), threading.Event(), asyncio.get_running_loop()
    try:
        current_tenant.set("flood")
        blocked = [loop.run_in_executor(executor, unblocked.wait) for _ in range(100)]
        blocked.pop(50).cancel()
        current_tenant.set("victim")
        assert await asyncio.wait_for(loop.run_in_executor(executor, sum, [1, 2]), 20) == 3
    finally:
        unblocked.set()
    assert all(await asyncio.gather(*blocked))


async def test_overload_reserves_capacity_for_an_admin():
    tenants = Tenant(name="flood"), Tenant(name="admin", admin=True)
    async with run_scripted_gateway(tenants=tenants, max_concurrent_requests=8) as api:
        controller = api.gateway.service.admission
        controller.admit("flood").reserve_sequences(6)
        with pytest.raises(admission.RateLimitError):
            controller.admit("flood")
        assert controller.admit("admin").tenant == "admin"
