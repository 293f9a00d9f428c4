"""Compares a model's logprobs on every worker code path with those of transformers."""

import random

import pytest
import torch

from kvferry.core.config import OffloadConfig
from tests.support.engines import make_random_prompt
from tests.support.tiny_models import load_reference_model
from tests.support.workers import run_node


async def check_all_worker_paths(directory, length=150, tolerance=2e-3, reference=None, **parallel):
    """Check a remote prefill, a second turn, a shared prefix, draft tokens and a load from the host tier."""
    rng, reference = random.Random(0), reference or load_reference_model(directory)
    prefix = make_random_prompt(rng, length)

    async def check(prompt, **options):
        outputs = await node.collect_outputs(node.send_request(prompt, max_tokens=20, logprobs=5, **options))
        assert outputs[-1].error is None
        tokens = [token for output in outputs for token in output.token_ids]
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        rows = [row for output in outputs for row in output.logprobs]
        for row, expected in zip(rows, logits.float().log_softmax(1), strict=True):
            ids, values = zip(*row.top, strict=True)
            assert values == pytest.approx(expected[list(ids)].tolist(), abs=tolerance)
        assert outputs[0].prefill.fallback is None
        return tokens, outputs[0].prefill

    cache = {"block_size": 16, "kv_cache_gb": 0.03, "max_model_len": 4 * length}
    async with run_node(directory, tiers=OffloadConfig(host_cache_gb=0.03), **cache, **parallel) as node:
        decoder = node.workers[-1]
        reply, report = await check(prefix)
        assert report.remote_tokens == length - 1
        turn = prefix + reply + make_random_prompt(rng, 25)
        _, report = await check(turn)
        assert report.cached_tokens == (length + 19) // 16 * 16
        for _ in range(2):
            _, report = await check(prefix[:70] + make_random_prompt(rng, 30), remote=False)
        assert report.cached_tokens == 64

        # The bias repeats the prompt's last token for a while, so drafts are accepted and then rejected.
        bias = {"logit_bias": {7: 60.0}, "frequency_penalty": 6.0}
        await check(prefix + [7] * 30, remote=False, **bias)
        assert 0 < decoder.engine.stats.accepted_tokens < decoder.engine.stats.drafted_tokens

        pool = node.pools[-1]
        await decoder.offload_manager.flush_to_host()
        for key in pool.get_cached_hashes():
            pool.evict(key)
        _, report = await check(turn, remote=False)
        assert report.cached_tokens == (len(turn) - 1) // 16 * 16
        assert {transfer.direction for transfer in report.transfers} == {"restore"}
