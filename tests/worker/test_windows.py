"""Tests workers with sliding-window or recurrent models and few blocks."""

import random

from kvferry.kv_cache.manager import KVCacheManager
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.hybrid_models import save_hybrid_model
from tests.support.tiny_models import load_reference_model
from tests.support.workers import run_node


async def test_workers_start_with_few_blocks_and_report_failed_window_allocation(tmp_path, monkeypatch):
    directory, prompt = save_hybrid_model(tmp_path, "gemma3_text"), make_random_prompt(random.Random(0), 100)
    expected = generate_reference_tokens(load_reference_model(directory), prompt)
    async with run_node(directory, ("decode", "prefill"), kv_cache_gb=0.001, block_size=16) as node:
        assert node.num_blocks < 128  # The quota therefore changes by single blocks.
        node.prefill = node.workers[1].info
        tokens, report = await node.generate(prompt[:50], worker=0)
        assert report.remote_tokens == 49

        monkeypatch.setattr(KVCacheManager, "allocate_receive_blocks", lambda *_: False)
        tokens, report = await node.generate(prompt, worker=0)
        assert tokens == expected
        assert not report.transfers and "no blocks were free" in report.fallback
