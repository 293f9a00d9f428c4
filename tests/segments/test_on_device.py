"""Tests segment reuse in one engine with asynchronous scheduling, on a GPU if there is one."""

import asyncio
from array import array
from random import Random

import pytest

from kvferry.core.messages import MAX_TOP_LOGPROBS, SamplingParams
from kvferry.core.segments import Reuse, SegmentPlan, SegmentSpan
from kvferry.scheduler.sequence import SequenceStatus
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import load_prompt_kv
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.prefill_runner import PrefillRunner
from kvferry.worker.segments.compatibility import get_unsupported_reason
from kvferry.worker.segments.manager import SegmentReuseManager
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry.worker.segments.run_loader import SegmentRunLoader
from tests.support.engines import ROOT_HASH, EngineHarness, make_random_prompt
from tests.support.tiny_models import save_tiny_model

PLAN = SegmentPlan(
    reuse=Reuse(),
    spans=[SegmentSpan("q", 37, 90), SegmentSpan("a", 95, 130)],
    lead=array("i", [1, 5]).tobytes(),
)


class SegmentHarness:
    def __init__(self, directory, **settings):
        self.engine = engine = EngineHarness(directory, overlap=True, **settings).engine
        self.client = client = EngineClient(engine)
        runs = SegmentRunCache(engine)
        loader = SegmentRunLoader(runs, PrefillRunner(client, []), KVPuller(client, None), None, None, 1024)
        self.manager = SegmentReuseManager(client, runs, loader, engine.model_runner.layout.block_bytes)

    async def generate(self, request_id, prompt):
        """Return the segments' outcomes, and the first token's top logprobs by token id, highest first."""
        scheduler, outputs = self.engine.scheduler, []
        params = SamplingParams(max_tokens=2, temperature=0, logprobs=MAX_TOP_LOGPROBS)
        sequence = scheduler.create_sequence(request_id, array("i", prompt), ROOT_HASH, params)
        start_task = asyncio.create_task(self._start(sequence))
        while sequence.status is not SequenceStatus.FINISHED:
            async for result in self.engine.step():
                self.client.notify_waiters(result.updated_ids)
                outputs += result.outputs
            await asyncio.sleep(0)
            if start_task.done():
                start_task.result()
        start_task.result().cache_results()
        scheduler.free_blocks(sequence)
        await self.engine.run_until_idle()
        assert scheduler.block_pool.num_used_blocks == 0
        return [segment.outcome for segment in outputs[0].prefill.segments], dict(outputs[0].logprobs[0].top)

    async def _start(self, sequence):
        loader = await self.manager.create_loader(sequence, PLAN)
        sequence.keep_blocks_on_finish = True
        await self.client.wait_for_allocation(sequence, needs_remote_kv=True)
        sequence.max_cacheable_blocks = 0  # Otherwise a repeated prompt would hit the prefix cache.
        await load_prompt_kv(sequence, [loader])
        self.client.resume_request(sequence)
        return loader


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.15)])
async def test_prompt_that_is_its_own_anchor_gets_the_dense_logprobs(directory, dtype, tolerance):
    harness, prompt = SegmentHarness(directory, dtype=dtype), make_random_prompt(Random(0), 140)
    (first, dense), _, (third, reused) = [await harness.generate(str(index), prompt) for index in range(3)]
    assert (first, third) == (["dense"] * 2, ["reused"] * 2)
    for token_id in {*list(dense)[:5], *list(reused)[:5]}:
        assert reused[token_id] == pytest.approx(dense[token_id], abs=tolerance)


async def test_prompts_that_wait_for_a_prefill_worker_do_not_block_base_prefills(directory):
    harness = EngineHarness(directory, overlap=True)
    waiting = harness.add_request(make_random_prompt(Random(1), 300))
    waiting.needs_remote_kv = True
    await harness.step()
    base = harness.engine.scheduler.create_sequence("base", array("i", [7] * 20), ROOT_HASH, None)
    base.needs_remote_kv = True
    harness.engine.add_request(base)
    await harness.step()
    assert waiting.status is base.status is SequenceStatus.WAITING_FOR_REMOTE_KV


def test_sliding_window_is_unsupported(directory, tmp_path):
    layer_types = ["sliding_attention", "full_attention"]
    sliding = save_tiny_model(tmp_path, "gemma2", head_dim=32, sliding_window=32, layer_types=layer_types)
    assert "state other than" in get_unsupported_reason(EngineHarness(sliding).engine.model_runner)
    assert get_unsupported_reason(EngineHarness(directory).engine.model_runner) is None
