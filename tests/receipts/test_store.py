from array import array

import pytest
from msgspec.structs import replace
from redis.asyncio import Redis

from kvferry.core.errors import RequestError
from kvferry.core.messages import SamplingParams
from kvferry.receipts.records import TaskOutcome, make_response_record
from kvferry.receipts.store import ReceiptStore
from kvferry.router.router import Router
from tests.support.scripted_worker import run_scripted_cluster


def store_response(store, tenant, response_id, trace):
    response = make_response_record(response_id, [trace], tenant=tenant)
    store.put_response(response)
    return response


@pytest.fixture
async def trace():
    async with run_scripted_cluster(lambda _: [1, 2, 3], prefill=1, prefill_at="remote") as (info, _):
        router = Router(info)
        await router.start()
        stream = router.submit("r", array("i", range(33)), SamplingParams(max_tokens=9), salt=b"")
        async for _ in stream:
            pass
        await router.close()
    return stream.trace


@pytest.fixture
async def stores(redis_url):
    pair = [ReceiptStore("run", redis_url, max_receipts=3) for _ in range(2)]
    yield pair
    for store in pair:
        await store.close()


async def test_response_record_has_spans_for_each_worker(trace):
    receipt = make_response_record("id", [trace])
    assert [(span.name, span.worker, span.tokens) for span in receipt.spans] == [
        ("queue", "decode-0", 0),
        ("prefill", "prefill-0", 33),
        ("decode", "decode-0", 3),
    ]
    times = [time for span in receipt.spans for time in (span.start_us, span.end_us)]
    assert times == sorted(times)
    assert [transfer.blocks for transfer in receipt.transfers] == [2]


async def test_cached_tokens_are_reported_by_tier(trace):
    report, restore = trace.prefill, replace(trace.prefill.transfers[0], direction="restore")
    report.cached_tokens, report.restored_tokens, report.borrowed_tokens = 100, 64, 16
    report.transfers += [replace(restore, source_tier="disk", bytes=1), replace(restore, bytes=4)]
    assert make_response_record("id", [trace]).cached_by_tier == {
        "gpu": 20,
        "peer": 16,
        "host": 48,
        "disk": 16,
    }


async def test_response_is_visible_to_other_gateways_but_not_to_other_tenants(stores, trace):
    receipt = store_response(stores[0], "a", "b:c", trace)
    for store in reversed(stores):
        assert await store.get_response("a", "b:c") == receipt
        assert await store.get_response("a:b", "c") is None
        assert (await store.get_summary("other"))["recent_receipts"] == []


async def test_totals_cover_all_gateways_and_oldest_receipts_are_evicted(stores, redis_url, trace):
    for number in range(5):
        store_response(stores[number % 2], "a", str(number), trace)
        assert await stores[1 - number % 2].get_response("a", str(number))
    summary = await stores[0].get_summary("a")
    assert (summary["totals"]["transfer_blocks"], summary["totals"]["remote_tokens"]) == (10, 160)
    assert summary["recent_receipts"][0]["response_id"] == "4"
    assert await stores[0].get_response("a", "1") is None
    async with Redis.from_url(redis_url) as redis:
        assert {await redis.ttl(key) > 0 for key in await redis.keys()} == {True}


async def test_oldest_receipts_are_evicted_without_redis(trace):
    store = ReceiptStore("run", None, max_receipts=2)
    for number in range(3):
        store_response(store, "a", str(number), trace)
    assert [bool(await store.get_response("a", str(number))) for number in range(3)] == [False, True, True]
    assert (await store.get_summary("a"))["totals"]["responses"] == 3


async def test_receipts_survive_a_redis_outage(stores, redis_server, trace):
    redis_server.stop()
    receipt = store_response(stores[0], "a", "id", trace)
    assert await stores[0].get_response("a", "id") == receipt
    with pytest.raises(RequestError) as error_info:
        await stores[1].get_response("a", "id")
    assert error_info.value.status == 503
    redis_server.start()
    for _ in range(60):
        if stored := await stores[1].get_response("a", "id"):
            break
    assert stored == receipt


async def test_every_gateway_returns_the_latest_outcome(stores):
    for number, store in enumerate(stores):
        store.put_outcome(
            TaskOutcome(tenant="a", task_id="t", accepted=bool(number), verifier="v", reported_us=number)
        )
        await store._writer
    for store in stores:
        assert (await store.get_outcome("a", "t")).accepted
        assert await store.get_outcome("b", "t") is None


async def test_large_receipts_are_bounded_by_their_bytes(redis_url, trace, monkeypatch):
    monkeypatch.setattr("kvferry.receipts.store.MAX_RECEIPT_BYTES", 150_000)
    writer, reader = (ReceiptStore("run", redis_url) for _ in range(2))
    for number in range(4):
        writer.put_response(make_response_record(str(number), [trace] * 100, tenant="a"))  # About 60 kB.
    await writer._writer
    assert len(writer._local_responses) == 2
    assert [bool(await reader.get_response("a", name)) for name in "123"] == [False, True, True]
    recent = (await reader.get_summary("a"))["recent_receipts"]
    assert [(receipt["output_tokens"], receipt["spans"]) for receipt in recent] == [(300, [])] * 4
    await writer.close()
    await reader.close()
