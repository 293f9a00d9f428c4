import asyncio
import itertools
from array import array
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace
from redis.asyncio import Redis

from kvferry.core import index_store
from kvferry.core.errors import RequestError
from kvferry.core.messages import SamplingParams
from kvferry.router.router import Router, RouterListener
from tests.support.scripted_worker import run_scripted_cluster
from tests.support.telemetry import make_engine_record, send_telemetry
from tests.support.waiting import wait_until

_ids = itertools.count()


def generate_consecutive_tokens(request):
    return range(request.params.max_tokens)


def make_prompt(seed, length=1024, tail=()):
    return array("i", [*range(seed * 10_000, seed * 10_000 + length), *tail])


def submit_request(router, tokens, salt=b"", **params):
    params = SamplingParams(**{"max_tokens": 4} | params)
    return router.submit(f"r{next(_ids)}", tokens, params, salt=salt, priority=0)


async def drain_stream(stream):
    assert [output async for output in stream][-1].finish == "length"
    return stream.trace


def count_indexed_blocks(router):
    return [worker["blocks_indexed"] for worker in router.get_cluster_status()["workers"]]


@asynccontextmanager
async def run_router(info):
    router = Router(info)
    await router.start()
    try:
        yield router
    finally:
        await router.close()


@pytest.fixture(params=["redis", "channels"])
def index_url(request):
    return request.getfixturevalue("redis_url") if request.param == "redis" else None


async def test_unread_outputs_are_merged():
    async with run_scripted_cluster(generate_consecutive_tokens) as (info, _), run_router(info) as router:
        stream = submit_request(router, make_prompt(1), max_tokens=50, logprobs=1)
        await wait_until(lambda: stream.trace.end_us)
        [output] = [output async for output in stream]
        assert output.token_ids == [entry.top[0][0] for entry in output.logprobs] == list(range(50))
        assert (output.finish, output.prefill.local_tokens) == ("length", 1024)


async def test_each_listener_receives_each_event_once():
    class RecordingListener(RouterListener):
        def __init__(self):
            self.events = []

        def on_report(self, message):
            self.events.append(message.engine)

        def on_end(self, trace):
            self.events.append(trace)

    async with (
        run_scripted_cluster(generate_consecutive_tokens) as (info, [worker]),
        run_router(info) as router,
    ):
        first, second, engine = RecordingListener(), RecordingListener(), make_engine_record("decode-0")
        for listener in (first, RouterListener(), second, first):
            router.add_listener(listener)
        trace = await drain_stream(submit_request(router, make_prompt(1)))
        send_telemetry(worker, engine)
        await wait_until(lambda: len(second.events) == 2)
        assert first.events == second.events == [trace, engine]


async def test_closing_a_stream_aborts_it_once():
    async with (
        run_scripted_cluster(generate_consecutive_tokens, step_s=0.001) as (info, [worker]),
        run_router(info) as router,
    ):
        stream = submit_request(router, make_prompt(1), max_tokens=30_000)
        await anext(stream)
        stream.close()
        stream.close()
        await drain_stream(submit_request(router, make_prompt(2)))
        assert worker.aborted_ids == [stream.trace.request_id]
        assert [output async for output in stream] == []


@pytest.mark.parametrize(("length", "message"), [(0, "empty"), (64, "maximum context length of 64")])
async def test_empty_or_oversized_prompt_is_rejected(length, message):
    async with (
        run_scripted_cluster(generate_consecutive_tokens, max_model_len=64) as (info, _),
        run_router(info) as router,
    ):
        with pytest.raises(RequestError, match=message):
            submit_request(router, make_prompt(1, length))


async def test_concurrent_requests_with_a_new_shared_prefix_use_one_worker():
    async with (
        run_scripted_cluster(generate_consecutive_tokens, decode=4) as (info, _),
        run_router(info) as router,
    ):
        streams = [submit_request(router, make_prompt(i % 4, tail=[i] * 20)) for i in range(32)]
        worker_ids = [{stream.trace.decode_worker for stream in streams[group::4]} for group in range(4)]
        assert [len(group_workers) for group_workers in worker_ids] == [1] * 4
        assert len(set.union(*worker_ids)) == 4


async def test_two_routers_select_the_same_worker_for_a_new_prefix():
    async with (
        run_scripted_cluster(generate_consecutive_tokens, decode=4) as (info, _),
        run_router(info) as first,
        run_router(info) as second,
    ):
        submit_request(first, make_prompt(9, 16))
        worker_ids = {
            submit_request(router, make_prompt(1, 4096, [i])).trace.decode_worker
            for i, router in enumerate([first, second])
        }
        assert len(worker_ids) == 1


async def test_new_router_loads_existing_prefixes(index_url):
    async with run_scripted_cluster(generate_consecutive_tokens, decode=4, redis_url=index_url) as (info, _):
        async with run_router(info) as first:
            worker_ids = [
                (await drain_stream(submit_request(first, make_prompt(seed)))).decode_worker
                for seed in range(8)
            ]
            await wait_until(lambda: sum(count_indexed_blocks(first)) == 8 * 64)
        async with run_router(info) as new_router:
            if not index_url:
                await wait_until(lambda: sum(count_indexed_blocks(new_router)) == 8 * 64)
            traces = [
                await drain_stream(submit_request(new_router, make_prompt(seed, tail=[1] * 40)))
                for seed in range(8)
            ]
            assert [trace.decode_worker for trace in traces] == worker_ids
            assert {trace.prefill.cached_tokens for trace in traces} == {1024}
            assert (
                await drain_stream(submit_request(new_router, make_prompt(0), salt=b"other"))
            ).prefill.cached_tokens == 0


async def test_evictions_and_worker_failures_remove_blocks_from_the_index(index_url):
    async with (
        run_scripted_cluster(generate_consecutive_tokens, redis_url=index_url) as (info, [worker]),
        run_router(info) as router,
    ):
        await drain_stream(submit_request(router, make_prompt(1)))
        await wait_until(lambda: count_indexed_blocks(router) == [64])
        worker.update_cache(removed=list(worker.blocks)[40:])
        await wait_until(lambda: count_indexed_blocks(router) == [40])
        await worker.stop()
        await wait_until(lambda: router.get_cluster_status()["index"]["blocks"] == 0)


async def test_blocks_of_another_epoch_are_ignored(index_url):
    async with run_scripted_cluster(generate_consecutive_tokens, decode=2, redis_url=index_url) as (
        info,
        workers,
    ):
        restarted = replace(info, workers=(replace(info.workers[0], epoch=2), info.workers[1]))
        async with run_router(restarted) as router:
            for worker in workers:
                worker.update_cache([b"h" * 16])
            await wait_until(lambda: count_indexed_blocks(router)[1] == 1)
            assert count_indexed_blocks(router) == [0, 1]


async def test_requests_succeed_during_redis_outage_and_index_recovers(redis_server):
    async with run_scripted_cluster(generate_consecutive_tokens, redis_url=redis_server.url) as (
        info,
        [worker],
    ):
        async with run_router(info) as router:
            await drain_stream(submit_request(router, make_prompt(1)))
            await wait_until(lambda: count_indexed_blocks(router) == [64])
            redis_server.stop()
            await wait_until(lambda: router.get_cluster_status()["index"]["source"] == "stale")
            await drain_stream(submit_request(router, make_prompt(2)))
            worker.update_cache(removed=list(worker.blocks)[:10])
            redis_server.start()
            await wait_until(lambda: count_indexed_blocks(router) == [118])

        async with Redis.from_url(redis_server.url) as redis:
            await redis.flushall()
        async with run_router(info) as router:
            await wait_until(lambda: count_indexed_blocks(router) == [118])


async def test_remote_prefill_falls_back_to_local_without_a_prefill_worker():
    cluster = run_scripted_cluster(generate_consecutive_tokens, prefill=1, prefill_at="remote", device="one")
    async with cluster as (info, [_, prefiller]), run_router(info) as router:
        assert (await drain_stream(submit_request(router, make_prompt(1, 3)))).prefill.remote_tokens == 2
        await prefiller.stop()
        await wait_until(lambda: not router.get_cluster_status()["workers"][1]["alive"])
        report = (await drain_stream(submit_request(router, make_prompt(2)))).prefill
        assert (report.local_tokens, report.fallback) == (1024, "no prefill worker is running")


async def test_close_cancels_the_index_subscriber_at_any_point(redis_url, monkeypatch):
    monkeypatch.setattr(index_store, "HEARTBEAT_INTERVAL_S", 0.01)
    async with run_scripted_cluster(generate_consecutive_tokens, redis_url=redis_url) as (info, _):
        for num_iterations in range(20):
            async with asyncio.timeout(20), run_router(info):
                for _ in range(num_iterations):
                    await asyncio.sleep(0)
