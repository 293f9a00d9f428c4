import asyncio
from array import array

import pytest
from msgspec.structs import replace

from kvferry.core.errors import RequestError
from kvferry.core.messages import IsolationStarted
from kvferry.receipts.records import make_response_record
from kvferry.router import router as router_module
from tests.router.test_router import count_indexed_blocks, make_prompt, run_router, submit_request
from tests.support.scripted_worker import ScriptedWorker, run_scripted_cluster
from tests.support.waiting import wait_until


def generate_position_tokens(request):
    """Generate each token's position as its id, so that a gap or a duplicate is detected."""
    start = len(array("i", request.tokens))
    return range(start, start + request.params.max_tokens)


async def collect_tokens(stream):
    outputs = [output async for output in stream]
    assert sum(output.prefill is not None for output in outputs) <= 1
    return [token for output in outputs for token in output.token_ids], outputs[-1].error


async def restart_worker(info, router, worker, is_paused=False):
    """Stop a cluster's only worker, and return its replacement."""
    await worker.stop()
    await wait_until(lambda: not router.is_ready)
    replacement = ScriptedWorker(generate_position_tokens)
    if is_paused:
        replacement.step_gate.clear()
    settings = {"run_id": info.run_id, "secret": info.secret, "redis_url": info.redis_url}
    await replacement.start("decode-0", "decode", **settings, epoch=worker.info.epoch + 1)
    router.update_members([replacement.info])
    await wait_until(lambda: router.is_ready)
    return replacement


async def test_stream_migrates_to_another_worker_and_receipt_records_it():
    async with (
        run_scripted_cluster(generate_position_tokens, decode=2, step_s=0.001) as (info, workers),
        run_router(info) as router,
    ):
        stream = submit_request(router, make_prompt(1), max_tokens=300)
        await wait_until(lambda: stream.trace.output_tokens > 20)
        first, second = sorted(workers, key=lambda worker: not worker.requests)
        await first.stop()
        assert await collect_tokens(stream) == (list(range(1024, 1324)), None)

        receipt = make_response_record("response", [stream.trace])
        [migration], [request] = receipt.migrations, second.requests
        assert (migration.source_worker, migration.destination_worker) == (first.info.id, second.info.id)
        assert migration.output_tokens == request.num_output_tokens == 300 - request.params.max_tokens
        assert (
            migration.computed_tokens == 1024 + migration.output_tokens
            and migration.lost_us <= migration.resumed_us
        )
        assert (receipt.cached_tokens, receipt.local_tokens, receipt.output_tokens) == (0, 1024, 300)
        assert [(span.worker, span.tokens) for span in receipt.spans if span.name == "decode"] == [
            (first.info.id, migration.output_tokens),
            (second.info.id, 300 - migration.output_tokens),
        ]


async def test_streams_wait_for_a_restart_while_new_requests_are_rejected(redis_url):
    cluster = run_scripted_cluster(generate_position_tokens, step_s=0.001, redis_url=redis_url)
    async with cluster as (info, [worker]), run_router(info) as router:
        open_stream, closed_stream = (
            submit_request(router, make_prompt(seed), max_tokens=1000) for seed in (1, 2)
        )
        await wait_until(lambda: count_indexed_blocks(router) == [128])
        router.update_members([])  # Simulates a hung worker, whose connection stays open.
        assert count_indexed_blocks(router) == [0]
        with pytest.raises(RequestError, match="No decode worker") as error_info:
            submit_request(router, make_prompt(3))
        assert error_info.value.status == 503
        closed_stream.close()

        replacement = await restart_worker(info, router, worker)
        assert await collect_tokens(open_stream) == (list(range(1024, 2024)), None)
        assert len(replacement.requests) == 1
        await wait_until(lambda: count_indexed_blocks(router) == [len(replacement.blocks)])
        await replacement.stop()


async def test_stream_fails_after_worker_restart_timeout(monkeypatch):
    monkeypatch.setattr(router_module, "_WORKER_RESTART_TIMEOUT_S", 0.05)
    async with run_scripted_cluster(generate_position_tokens) as (info, [worker]), run_router(info) as router:
        worker.step_gate.clear()
        stream = submit_request(router, make_prompt(1))
        await wait_until(lambda: worker.running)
        await worker.stop()
        assert "no other was running" in (await collect_tokens(stream))[1]


async def test_router_reconnects_after_connection_loss():
    async with (
        run_scripted_cluster(generate_position_tokens, step_s=0.001) as (info, [worker]),
        run_router(info) as router,
    ):
        stream = submit_request(router, make_prompt(1), max_tokens=200)
        await wait_until(lambda: stream.trace.output_tokens)
        next(iter(worker.running.values())).channel.close()
        assert await collect_tokens(stream) == (list(range(1024, 1224)), None)
        assert len({request.request_id for request in worker.requests}) == 2


async def test_a_worker_with_other_weights_does_not_join():
    async with run_scripted_cluster(generate_position_tokens) as (info, [worker]), run_router(info) as router:
        router.update_members([replace(worker.info, epoch=2, identity=b"other")])
        await asyncio.sleep(0.05)
        assert not router.is_ready


async def test_only_the_request_isolated_during_two_crashes_fails():
    async with run_scripted_cluster(generate_position_tokens) as (info, [worker]), run_router(info) as router:
        worker.step_gate.clear()
        crashing_stream, other_stream = (
            submit_request(router, make_prompt(1)),
            submit_request(router, make_prompt(2)),
        )
        for num_crashes in range(4):
            await wait_until(lambda: len(worker.running) == 2)  # noqa: B023
            assert [request.suspect for request in worker.requests] == [num_crashes >= 2] * 2
            first = next(iter(worker.running.values()))
            if first.request.suspect:
                first.channel.send(IsolationStarted(first.request.request_id))
            worker = await restart_worker(info, router, worker, is_paused=True)
        worker.step_gate.set()
        assert await collect_tokens(crashing_stream) == (
            [],
            "This request was given up: 4 workers stopped while running it.",
        )
        assert await collect_tokens(other_stream) == ([1024, 1025, 1026, 1027], None)
        await worker.stop()
