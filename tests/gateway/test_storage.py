"""Storage quotas, and the behaviour while Redis is unresponsive."""

import asyncio
import signal

import redis

from kvferry.core import index_store
from kvferry.gateway.storage import quota, responses
from tests.support.gateway import run_scripted_gateway

RED, GREEN = {"x-api-key": "red"}, {"x-api-key": "green"}
PADDED_BODY = {"input": "Ahoy", "metadata": dict.fromkeys("abcdefghijklmnop", "a" * 512)}
ITEMS = {"items": [{"role": "user", "content": "a" * 5000}]}


async def test_response_quota_rejects_writes_and_evicts_nothing(redis_url):
    async with run_scripted_gateway(
        api_keys=("red", "green"), cluster={"redis_url": redis_url}, max_stored_bytes=25_000
    ) as api:

        async def post_response(headers=RED, status=200, **fields):
            return await api.post("/v1/responses", PADDED_BODY | fields, headers=headers, status=status)

        first, second, third = [await post_response() for _ in range(3)]
        assert [first["store"], second["store"], third["store"]] == [True, True, False]
        assert (await post_response(store=True, status=429))["error"]["code"] == "storage_full"
        await post_response(GREEN, store=True)
        await api.post("/v1/conversations", ITEMS, headers=RED)

        await api.request("DELETE", f"/v1/responses/{first['id']}", headers=RED)
        assert [(await post_response())["store"] for _ in range(2)] == [True, False]
        with redis.Redis.from_url(redis_url) as redis_client:
            assert all(redis_client.ttl(key) > 0 for key in redis_client.scan_iter("kvferry:[cr]*"))
            (key,) = redis_client.scan_iter(f"kvferry:resp:*{second['id']}")
            redis_client.delete(key)  # Simulates expiry, while the other record is renewed.
            due_key = key.rpartition(b":")[0] + b":due"
            redis_client.zadd(due_key, dict.fromkeys(redis_client.zrange(due_key, 0, -1), 0))
        assert [(await post_response())["store"] for _ in range(2)] == [True, False]


async def test_conversation_items_count_toward_the_quota(redis_url):
    async with run_scripted_gateway(cluster={"redis_url": redis_url}, max_stored_bytes=22_000) as api:
        path = f"/v1/conversations/{(await api.post('/v1/conversations', ITEMS))['id']}"
        added = await api.post(f"{path}/items", ITEMS)
        await api.post(f"{path}/items", ITEMS, status=429)
        await api.request("DELETE", f"{path}/items/{added['first_id']}")
        await api.post(f"{path}/items", ITEMS)
        assert len((await api.get(f"{path}/items"))["data"]) == 2
        await api.request("DELETE", path)
        await api.post("/v1/conversations", {"items": ITEMS["items"] * 2})


async def test_record_and_chain_sizes_are_limited(redis_url, monkeypatch):
    monkeypatch.setattr(quota, "MAX_RECORD_BYTES", 20_000)
    monkeypatch.setattr(responses, "MAX_CHAIN_BYTES", 25_000)
    async with run_scripted_gateway(cluster={"redis_url": redis_url}) as api:
        error = (await api.post("/v1/conversations", {"items": ITEMS["items"] * 2}, status=400))["error"]
        assert error["code"] == "too_large"
        previous_id = None
        for status in (200, 200, 200, 400):
            reply = await api.post(
                "/v1/responses", PADDED_BODY | {"previous_response_id": previous_id}, status=status
            )
            previous_id = reply.get("id")


async def test_burst_uses_a_bounded_number_of_connections(redis_url):
    async with run_scripted_gateway(cluster={"redis_url": redis_url}) as api:
        await asyncio.gather(*(api.post("/v1/responses", {"input": "a", "store": True}) for _ in range(200)))
        with redis.Redis.from_url(redis_url) as redis_client:
            assert len(redis_client.client_list()) < 50


async def test_unresponsive_redis_fails_fast_after_one_timeout(redis_server, monkeypatch):
    monkeypatch.setattr(index_store, "_TIMEOUT_S", 0.3)
    async with run_scripted_gateway(cluster={"redis_url": redis_server.url}) as api:
        redis_server.process.send_signal(signal.SIGSTOP)
        reply = await api.chat()
        await api.get(f"/v1/receipts/{reply['id']}")
        await api.get("/ready")
        assert (await api.post("/v1/responses", {"input": "Ahoy"}))["store"] is False
        error = (await api.post("/v1/conversations", {}, status=503))["error"]
        assert error["message"].endswith("which is not responding.")  # Fails fast, without a Redis call.
        redis_server.process.send_signal(signal.SIGCONT)
        while not (await api.post("/v1/responses", {"input": "Ahoy"}))["store"]:
            await asyncio.sleep(0.02)
