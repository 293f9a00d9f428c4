"""Tests of the optimized CPU kernels against reference implementations."""

import random
import subprocess
import sys
from array import array
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kvferry_kernels
from kvferry_kernels import numba_utils
from kvferry_kernels.attention import ops as attention
from kvferry_kernels.attention.shared_prefix import AttentionOptions, QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import rope
from kvferry_kernels.linear import ops as linear
from kvferry_kernels.linear.methods import NumbaPanelMethod
from kvferry_kernels.linear.onednn import pack_weight
from kvferry_kernels.linear.weights import FP8_DTYPE, LinearWeight, NormWeight
from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.numba_utils import launch
from tests.kernels.test_attention import BLOCK_SIZE, compute_reference_attention, make_case
from tests.support.tensors import assert_rows_close

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(params=["numba", "torch"])
def cpu_backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(numba_utils, "DTYPE_TAGS", {})


@pytest.fixture(autouse=True)
def guarded_scratch(monkeypatch):
    """Fill each thread's scratch memory with NaN, and check that nothing is written past its end."""
    prepare_threads, guards = launch.prepare_threads, []

    def prepare_guarded_threads(size):
        num_threads, _, stride = prepare_threads(size)
        memory = torch.full((num_threads, stride + 256), 255, dtype=torch.uint8)
        guards.append(memory[:, size:])
        return num_threads, memory.data_ptr(), stride + 256

    monkeypatch.setattr(launch, "prepare_threads", prepare_guarded_threads)
    yield
    assert all((guard == 255).all() for guard in guards)


def run_attention(q, cache, spans, scale):
    metadata = attention.create_metadata_builder(cache, q.shape[1], q.dtype, len(q)).build(spans)
    return attention.paged_attention(q, LayerCache(cache, None, metadata), scale)


def make_single_sequence_case(start, length, dtype):
    blocks = ceil_div(start + length, BLOCK_SIZE)
    spans = [QuerySpan(array("i", range(1, blocks + 1)), start, length)]
    cache = torch.randn(blocks + 1, 2, 2, BLOCK_SIZE, 32).to(dtype)
    cache[0] = torch.nan  # Padding is read from block 0.
    return spans, cache, torch.randn(length, 6, 32).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("start", "length"), [(0, 1), (0, 300), (511, 2), (512, 129), (1300, 200), (2500, 1)]
)
def test_long_chunks_and_histories(cpu_backend, dtype, start, length):
    spans, cache, q = make_single_sequence_case(start, length, dtype)
    assert_rows_close(run_attention(q, cache, spans, 0.2), compute_reference_attention(q, cache, spans, 0.2))


@pytest.mark.parametrize("seed", range(3))
def test_large_batches(cpu_backend, seed):
    spans, layers, q = make_case(seed, 6, 2, 32, torch.bfloat16, torch.bfloat16, 30, 50)
    assert_rows_close(
        run_attention(q, layers[:, 1], spans, 0.2), compute_reference_attention(q, layers[:, 1], spans, 0.2)
    )


@pytest.mark.parametrize("offset", [-200, 200, 30_000])
def test_large_score_offset_preserves_precision(cpu_backend, offset):
    """Qwen2's key biases cause such offsets. Scores rounded to bfloat16 would have errors of 0.5 or more."""
    spans, cache, q = make_single_sequence_case(700, 40, torch.bfloat16)
    cache[:, 0, ..., 0], q[..., 0] = offset, 5
    assert_rows_close(run_attention(q, cache, spans, 0.2), compute_reference_attention(q, cache, spans, 0.2))


@pytest.mark.parametrize(("length", "tolerance"), [(1, 1e-5), (20, 0.08)])
def test_fp8_cache(length, tolerance):
    spans, cache, q = make_single_sequence_case(100, length, torch.float32)
    cache = cache.to(FP8_DTYPE)
    assert_rows_close(
        run_attention(q, cache, spans, 0.2), compute_reference_attention(q, cache, spans, 0.2), tolerance
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_heads_windows_and_thread_counts(cpu_backend, seed, dtype):
    rng, num_threads = random.Random(seed), torch.get_num_threads()
    group, dim, options = (
        rng.choice([1, 3, 7, 64]),
        rng.choice([16, 80]),
        AttentionOptions(rng.choice([None, 1, 37, 200])),
    )
    spans, layers, q = make_case(seed, 2 * group, 2, dim, dtype, dtype, 5, rng.choice([2, 90 // group + 2]))
    metadata = attention.create_metadata_builder(layers[:, 1], 2 * group, dtype, len(q), options).build(spans)
    torch.set_num_threads(rng.randint(1, 3))
    try:
        out = attention.paged_attention(q, LayerCache(layers[:, 1], None, metadata), 0.3)
    finally:
        torch.set_num_threads(num_threads)
    assert_rows_close(out, compute_reference_attention(q, layers[:, 1], spans, 0.3, options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("normed", "rotary_dim"), [(False, 32), (True, 32), (True, 8)])
def test_numba_rope_matches_torch(monkeypatch, dtype, normed, rotary_dim):
    qkv, table = (300 * torch.randn(3, 10 * 32)).to(dtype), torch.rand(50, rotary_dim)
    positions, slots = torch.tensor([[0, 7, 49], [5, 47, 16]], dtype=torch.int32)
    norms = torch.randn(2, 32).to(dtype) if normed else [None, None]
    caches = torch.zeros(2, 3, 2, 2, BLOCK_SIZE, 32, dtype=dtype)
    actual = rope.apply_rope_and_cache(
        qkv, 6, table, positions, LayerCache(caches[0], slots, None), *norms, 1e-6
    )
    monkeypatch.setattr(numba_utils, "DTYPE_TAGS", {})
    assert_rows_close(
        actual,
        rope.apply_rope_and_cache(qkv, 6, table, positions, LayerCache(caches[1], slots, None), *norms, 1e-6),
    )
    assert_rows_close(caches[0], caches[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_numba_gated_mlp_matches_torch(monkeypatch, dtype, tokens):
    def make_weight(rows, columns):
        return LinearWeight(
            (torch.randn(rows, columns) / columns**0.5).to(dtype), bias=torch.randn(rows).to(dtype)
        )

    norm, weights = (
        NormWeight(torch.randn(96).to(dtype), 1e-6),
        [make_weight(2 * 160, 96), make_weight(96, 160)],
    )
    actual, expected = torch.randn(tokens, 96).to(dtype).repeat(2, 1, 1)
    linear.add_gated_mlp(actual, norm, *weights)
    monkeypatch.setattr(numba_utils, "DTYPE_TAGS", {})
    linear.add_gated_mlp(expected, norm, *map(replace, weights))  # `replace` selects the method again.
    assert_rows_close(actual, expected)


def test_numba_kernels_do_not_take_addresses_of_local_arrays():
    """Numba frees such an array early, which corrupts a result only if another thread reuses the memory."""
    sources = list(Path(kvferry_kernels.__file__).parent.rglob("*.py"))
    assert sources and not [path.name for path in sources if ".ctypes" in path.read_text()]


def test_importing_operations_and_loading_weights_does_not_import_numba():
    script = """
import sys, torch
from kvferry_kernels.attention import incremental, ops
from kvferry_kernels.kv_ops import rope
from kvferry_kernels.linear import onednn, weights
from kvferry_kernels.moe import ops
weights.LinearWeight(torch.zeros(32, 32))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_packed_weight(dtype, rows):
    weight = LinearWeight(torch.randn(100, 72).to(dtype), bias=torch.randn(100).to(dtype))
    x = torch.randn(rows, 72).to(dtype)
    assert_rows_close(linear.linear(x, pack_weight(weight)), linear.linear(x, weight))


@pytest.mark.parametrize("seed", range(16))
def test_float32_weight_that_is_exact_in_bfloat16(seed):
    rng = random.Random(seed)
    rows, columns = rng.choice([5, 24, 100]), rng.choice([2, 70, 4098])
    tokens = rng.choice([1, 2, 3, 7, 8, 15, 41])
    weight = LinearWeight(
        torch.randn(rows, columns).bfloat16().float(), bias=rng.choice([None, torch.randn(rows)])
    )
    x, norm = torch.randn(tokens, columns), rng.choice([None, NormWeight(torch.randn(columns), 1e-6)])
    residual = rng.choice([None, torch.randn(tokens, rows)])
    expected = (x if norm is None else linear.rms_norm(x, norm)) @ weight.data.T
    expected += sum(addend for addend in (weight.bias, residual) if addend is not None)
    packed = pack_weight(weight)
    assert isinstance(packed.method, NumbaPanelMethod) == (torch.float32 in numba_utils.DTYPE_TAGS)
    assert_rows_close(linear.linear(x, packed, norm, residual), expected)
