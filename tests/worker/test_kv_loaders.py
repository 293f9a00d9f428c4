"""Tests the loader loop and the offload policy, which the worker and the simulator share."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kvferry.core.messages import PrefillReport
from kvferry.worker.kv_loaders.base import KVSource, LoadResult, load_prompt_kv
from kvferry.worker.kv_loaders.offload_policy import OffloadPolicy


@dataclass
class FakeLoader:
    source: KVSource
    end: int
    num_cached_tokens: int | None = None
    error: str | None = None
    is_final: bool = False

    def can_load(self, sequence):
        return sequence.num_computed_tokens < self.end

    async def load(self, sequence):
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, self.end
        return LoadResult(
            self.source, self.end - start, self.num_cached_tokens, error=self.error, is_final=self.is_final
        )


async def run_loaders(*loaders):
    report = PrefillReport(cached_tokens=16, remote_tokens=0, local_tokens=0)
    return await load_prompt_kv(SimpleNamespace(num_computed_tokens=16, prefill_report=report), loaders)


async def test_report_attributes_tokens_to_each_source():
    report = await run_loaders(
        FakeLoader(KVSource.OFFLOAD, 48),
        FakeLoader(KVSource.PEER, 64),
        FakeLoader(KVSource.REMOTE_PREFILL, 199, num_cached_tokens=96),
    )
    assert (report.restored_tokens, report.borrowed_tokens) == (32, 16)
    assert (report.cached_tokens, report.remote_tokens, report.fallback) == (96, 103, None)


async def test_failed_remote_prefill_keeps_its_verified_chunks():
    report = await run_loaders(FakeLoader(KVSource.REMOTE_PREFILL, 80, error="timeout"))
    assert (report.cached_tokens, report.remote_tokens, report.fallback) == (16, 64, "timeout")


async def test_final_result_skips_later_loaders():
    report = await run_loaders(
        FakeLoader(KVSource.SEGMENTS, 90, num_cached_tokens=70, is_final=True),
        FakeLoader(KVSource.REMOTE_PREFILL, 199),
    )
    assert (report.cached_tokens, report.remote_tokens) == (70, 0)


@pytest.mark.parametrize(("load_tokens_per_s", "expected"), [(0, True), (249, False), (250, True)])
def test_policy_loads_unless_it_is_measured_to_be_too_slow(load_tokens_per_s, expected):
    assert OffloadPolicy(max_load_time_ratio=4).should_load(load_tokens_per_s, 1000) is expected
