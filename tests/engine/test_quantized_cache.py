"""TurboQuant KV caches in an engine and between workers."""

import random

import pytest

from kvferry.core.errors import StartupError
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import run_node


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.mark.parametrize("kv_cache_dtype", ["turboquant_k8v4", "turboquant_k8v3"])
async def test_prefix_cache_hits_give_the_same_tokens_as_recomputation(directory, kv_cache_dtype):
    rng = random.Random(0)
    prefix = make_random_prompt(rng, 300)
    prompts = [prefix + make_random_prompt(rng, length) for length in (3, 20, 41)]
    harness = EngineHarness(directory, kv_cache_dtype=kv_cache_dtype)
    await harness.generate(prefix + [5])
    sequences = [harness.add_request(prompt, max_tokens=6) for prompt in prompts]
    await harness.run_until_idle()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert harness.get_prefill_report(sequence).cached_tokens == 288
        assert [harness.get_output_tokens(sequence)] == await EngineHarness(
            directory, kv_cache_dtype=kv_cache_dtype
        ).generate(prompt, max_tokens=6)


async def test_blocks_are_transferred_in_their_quantized_format(directory):
    prompt, kv_cache_dtype = make_random_prompt(random.Random(1), 150), "turboquant_k8v3"
    async with run_node(directory, kv_cache_gb=0.002, kv_cache_dtype=kv_cache_dtype) as node:
        tokens, report = await node.generate(prompt)
    assert [tokens] == await EngineHarness(directory, kv_cache_dtype=kv_cache_dtype).generate(prompt)
    assert report.remote_tokens == 149
    assert sum(t.bytes for t in report.transfers if t.status == "ok") == 10 * 16 * 400


def test_each_kv_cache_dtype_has_its_own_size_and_identity(directory):
    kv_cache_dtypes = "auto", "fp8", "turboquant_k8v4", "turboquant_k8v3"
    layouts = [
        EngineHarness(directory, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype).engine.model_runner.layout
        for kv_cache_dtype in kv_cache_dtypes
    ]
    assert [layout.bytes_per_token / 4 for layout in layouts] == [
        256,
        128,
        108,
        100,
    ]  # There are 2 layers with 2 KV heads each.
    assert len({layout.get_identity_string() for layout in layouts}) == 4


def test_unsupported_head_dim_is_rejected(tmp_path):
    with pytest.raises(StartupError, match="TurboQuant.*head_dim.* is 32"):
        EngineHarness(save_tiny_model(tmp_path), kv_cache_dtype="turboquant_k8v4")
