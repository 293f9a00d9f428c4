"""Tests of sliding windows, soft caps, partial RoPE and output gates."""

from array import array

import pytest
import torch

from kvferry_kernels.attention import ops as attention
from kvferry_kernels.attention import triton_backend as gpu_attention
from kvferry_kernels.attention.shared_prefix import AttentionOptions, QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import rope
from kvferry_kernels.kv_ops import triton_rope as gpu_rope
from kvferry_kernels.kv_ops.turboquant import STORAGE_DTYPE, TurboQuantFormat
from kvferry_kernels.linear import elementwise, triton_elementwise
from kvferry_kernels.linear.weights import FP8_DTYPE, NormWeight
from tests.kernels.test_attention import BLOCK_SIZE, compute_reference_attention, make_case
from tests.kernels.test_cpu import make_single_sequence_case
from tests.kernels.test_turboquant import dequantize_cache, quantize_cache
from tests.support.tensors import assert_rows_close

OPTIONS = [
    AttentionOptions(1),
    AttentionOptions(37, 2.0),
    AttentionOptions(300),
    AttentionOptions(None, 2.0),
]


def release_blocks_outside_window(spans, window):
    """Return `spans` with -1 for each block that is outside `window`."""
    num_released = [max(span.start - window + 1, 0) // BLOCK_SIZE if window else 0 for span in spans]
    return [
        s._replace(block_table=array("i", [-1] * n) + s.block_table[n:])
        for s, n in zip(spans, num_released, strict=True)
    ]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_attention(options, dtype):
    spans, layers, q = make_case(0, 6, 2, 32, dtype, dtype, 8)
    for batch, cache, queries in (spans, layers[:, 1], q), make_single_sequence_case(530, 300, dtype):
        metadata = attention.create_metadata_builder(cache, 6, dtype, len(queries), options).build(
            release_blocks_outside_window(batch, options.window)
        )
        out = attention.paged_attention(queries, LayerCache(cache, None, metadata), 0.3)
        assert_rows_close(out, compute_reference_attention(queries, cache, batch, 0.3, options))


def test_sliding_window_with_turboquant():
    spans, layers, q = make_case(1, 4, 2, 64, torch.float32, torch.float32, 4)
    cache, options = quantize_cache(TurboQuantFormat(64, 4), layers[:, 1])[:, 1], AttentionOptions(37, 2.0)
    metadata = attention.create_metadata_builder(cache, 4, q.dtype, len(q), options).build(
        release_blocks_outside_window(spans, 37)
    )
    out = attention.paged_attention(q, LayerCache(cache, None, metadata), 0.3)
    assert_rows_close(out, compute_reference_attention(q, dequantize_cache(cache), spans, 0.3, options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_attention_kernel(device, options):
    cases = [(64, torch.float16, torch.float16, 3, 20)]
    if device.type == "cuda":
        cases += [(dim, torch.bfloat16, torch.bfloat16, n, 200) for dim in (128, 256) for n in (1, 40)]
        cases += [(256, torch.bfloat16, FP8_DTYPE, 40, 200)]
    for dim, dtype, kv_dtype, *size in cases:
        spans, layers, _ = make_case(2, 4, 1, dim, dtype, kv_dtype, *size)
        end = spans[0].start + spans[0].length
        spans[0] = spans[0]._replace(start=max(end - 45, 0), length=min(end, 45))  # for wide tiles
        cache, q = (
            layers.to(device)[:, 1],
            torch.randn(sum(s.length for s in spans), 4, dim).to(device, dtype),
        )
        metadata = gpu_attention.TritonAttentionBackend(cache, 4, dtype, len(q), options=options).build(
            release_blocks_outside_window(spans, options.window)
        )
        out = attention.paged_attention(q, LayerCache(cache, None, metadata), dim**-0.5)
        assert_rows_close(out, compute_reference_attention(q, cache, spans, dim**-0.5, options))


@pytest.mark.parametrize(
    ("rotary_dim", "kv_format"), [(16, None), (48, None), (64, None), (16, TurboQuantFormat(64, 4))], ids=str
)
def test_partial_rope_with_gated_queries(device, rotary_dim, kv_format):
    qkv, angles, norms = torch.randn(3, 10 * 64), torch.randn(50, rotary_dim // 2), torch.randn(2, 64)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    positions, slots = torch.tensor([[0, 7, 49], [5, 47, 16]], dtype=torch.int32)
    empty = (
        torch.zeros(3, 1, 2, BLOCK_SIZE, kv_format.words_per_token, dtype=STORAGE_DTYPE)
        if kv_format
        else torch.zeros(3, 2, 2, BLOCK_SIZE, 64)
    )
    metadata = attention.create_metadata_builder(empty, 3, qkv.dtype, 3).build(
        [QuerySpan(array("i", [0]), 0, 3)]
    )

    def run(function, target_device, metadata):
        cache, *inputs = (
            t.to(target_device, copy=True) for t in (empty, qkv, cos_sin, positions, slots, *norms)
        )
        q = function(
            inputs[0], 3, *inputs[1:3], LayerCache(cache, inputs[3], metadata), *inputs[4:], 1e-6, True
        )
        return q, kv_format.dequantize(cache.cpu()) if kv_format else cache

    q, cache = run(rope.apply_rope_and_cache, "cpu", None)
    normed = torch.rms_norm(qkv.view(3, 5, 2, 64)[:, :3, 0], (64,), norms[0], 1e-6)
    rotated = torch.complex(*normed[..., :rotary_dim].chunk(2, 2)) * (1j * angles[positions, None]).exp()
    assert_rows_close(q, torch.cat([rotated.real, rotated.imag, normed[..., rotary_dim:]], 2))
    for other_q, other_cache in (
        run(rope.apply_rope_and_cache, "cpu", metadata),
        run(gpu_rope.apply_rope_and_cache, device, None),
    ):
        assert_rows_close(other_q, q)
        assert_rows_close(other_cache, cache, 2e-3 if kv_format else None)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # `tanh` handles an infinite exp.
def test_gates_caps_and_norms(device, dtype):
    x, y, qkv = ((4 * torch.randn(3, width)).to(dtype) for width in (1152, 1152, 2500))
    results = []
    for module, target_device in (elementwise, "cpu"), (triton_elementwise, device):
        total, heads, logits, *rest = (
            t.to(target_device, copy=True) for t in (x, x, 40 * x, y, qkv, y[0].float())
        )
        module.add_rms_norm(rest[0], NormWeight(rest[2], 1e-6), total)
        results.append(
            [total, module.apply_output_gate(heads, rest[1], 192), module.apply_softcap(logits, 3.0)]
        )
    for expected, actual in zip(*results, strict=True):
        assert_rows_close(actual, expected)
