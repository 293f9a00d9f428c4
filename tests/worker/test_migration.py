"""Tests a worker's part in migration: resuming another worker's output, and crash isolation."""

import asyncio
import random
from array import array

import pytest
from msgspec.structs import replace

from kvferry.core.config import ClusterInfo
from kvferry.core.constraint import OutputConstraint
from kvferry.core.messages import QUARANTINE_TOKENS, SamplingParams
from kvferry.router.request_state import RequestState
from tests.chaos.model import save_plain_model
from tests.router.test_router import run_router
from tests.support.engines import make_random_prompt
from tests.support.workers import SECRET, run_node


@pytest.fixture
async def decoders(tmp_path):
    async with run_node(save_plain_model(tmp_path), ("decode", "decode"), kv_cache_gb=0.004) as node:
        infos = tuple(worker.info for worker in node.workers)
        async with run_router(ClusterInfo(run_id="run", secret=SECRET, workers=infos)) as router:
            yield router, infos


async def test_migration_at_any_token_preserves_the_output(decoders, monkeypatch):
    monkeypatch.setattr(RequestState, "is_quarantined", False)
    router, infos = decoders
    rng, greedy = random.Random(0), SamplingParams(max_tokens=40, temperature=0)
    grammar = OutputConstraint(grammar='start: /[a-z]{6}/ " a forced phrase " /[0-9]{30}/')
    for index, params in enumerate(
        [
            replace(greedy, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.1),
            replace(greedy, temperature=1, seed=5, top_p=0.9),
            replace(greedy, constraint=grammar, stop_token_ids=(2,)),
        ]
    ):
        prompt = array("i", make_random_prompt(rng, 150))
        expected = [
            t async for o in router.submit(f"calm{index}", prompt, params, salt=b"a") for t in o.token_ids
        ]
        stream, migrated = router.submit(f"moved{index}", prompt, params, salt=b"b"), []
        async for output in stream:
            migrated += output.token_ids
            migrations = stream.trace.migrations
            if len(migrations) < 12:
                current = migrations[-1].destination_worker if migrations else stream.trace.decode_worker
                router.update_members([info for info in infos if info.id != current])
                router.update_members(infos)
        assert migrated == expected and len(stream.trace.migrations) > 2
        assert stream.trace.prefill.cached_tokens == 0
        while not all(worker["alive"] for worker in router.get_cluster_status()["workers"]):
            await asyncio.sleep(0.01)


async def test_no_request_starts_while_one_is_isolated(decoders, monkeypatch):
    router, infos = decoders
    router.update_members(infos[:1])
    monkeypatch.setattr(RequestState, "is_quarantined", property(lambda request: request.priority == 1))
    params, streams, head_starts = SamplingParams(max_tokens=200, temperature=0), [], []
    for index, priority in enumerate([1, 1, 1, 0]):
        streams.append(
            router.submit(str(index), array("i", [index + 5]), params, salt=b"", priority=priority)
        )
    streams.pop(1).close()  # Aborting a queued request must not block the others.
    for earlier, later in zip(streams, streams[1:], strict=False):
        await anext(later)
        head_starts.append(earlier.trace.output_tokens)
    assert min(head_starts) >= QUARANTINE_TOKENS
