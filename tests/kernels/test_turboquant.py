import pytest
import torch

from kvferry_kernels.attention import ops as attention
from kvferry_kernels.attention import triton_backend as gpu_attention
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import rope
from kvferry_kernels.kv_ops import triton_rope as gpu_rope
from kvferry_kernels.kv_ops.turboquant import (
    HEAD_DIMS,
    STORAGE_DTYPE,
    TurboQuantFormat,
    get_turboquant_format,
)
from tests.kernels.test_attention import BLOCK_SIZE, compute_reference_attention, make_case
from tests.support.tensors import assert_rows_close

LLOYD_MAX_ERROR = {3: 0.03455, 4: 0.00950}
FORMATS = [TurboQuantFormat(dim, bits) for dim in HEAD_DIMS for bits in (3, 4)]
KERNEL_FORMATS = [TurboQuantFormat(128, 4), TurboQuantFormat(64, 3)]


def quantize_cache(kv_format, unquantized):
    """Return a two-layer TurboQuant cache whose second layer is the quantized `unquantized`."""
    blocks, _, heads, block_size, _ = unquantized.shape
    layers = torch.zeros(blocks, 2, 1, heads, block_size, kv_format.words_per_token, dtype=STORAGE_DTYPE)
    kv_format.quantize_and_store(
        layers[:, 1], torch.arange(blocks * block_size), unquantized.permute(0, 3, 1, 2, 4).flatten(0, 1)
    )
    return layers


def dequantize_cache(cache):
    kv_format = get_turboquant_format(cache)
    unquantized = kv_format.dequantize(cache)
    unquantized[:, 1] = kv_format.apply_inverse_rotation(unquantized[:, 1])
    return unquantized


@pytest.fixture
def half(device):
    return torch.float16 if device.type == "cpu" else torch.bfloat16


@pytest.mark.parametrize("bits", [3, 4])
def test_level_error_matches_lloyd_max(bits):
    normal = torch.special.ndtri((torch.arange(200_000) + 0.5) / 200_000)
    tables = TurboQuantFormat(64, bits).get_tables(normal.device)
    error = (tables.levels[torch.bucketize(normal, tables.thresholds)] - normal).square().mean()
    assert error == pytest.approx(LLOYD_MAX_ERROR[bits], rel=0.002)


@pytest.mark.parametrize("kv_format", FORMATS, ids=str)
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_error_is_bounded_for_any_scale_and_outliers(kv_format, size):
    unquantized = (torch.randn(8, 2, 3, 5, kv_format.dim) + 2) * size
    unquantized[..., 7] *= 8
    restored = dequantize_cache(quantize_cache(kv_format, unquantized)[:, 1])
    keys, values = unquantized.unbind(1)
    assert ((restored[:, 0] - keys).abs().amax(-1) <= (keys.amax(-1) - keys.amin(-1)) / 509).all()
    squared_norm = values.square().sum(-1)
    assert ((restored[:, 1] - values).square().sum(-1) / squared_norm).mean() < 1.15 * LLOYD_MAX_ERROR[
        kv_format.value_bits
    ]
    assert torch.allclose((restored[:, 1] * values).sum(-1), squared_norm, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kv_format", FORMATS, ids=str)
def test_constant_keys_and_zero_values_are_exact(kv_format):
    unquantized = torch.zeros(1, 2, 1, 2, kv_format.dim)
    unquantized[:, 0, :, 1] = -3.5
    assert torch.equal(dequantize_cache(quantize_cache(kv_format, unquantized)[:, 1]), unquantized)


@pytest.mark.parametrize("seed", range(4))
def test_torch_backend_matches_reference_on_dequantized_cache(seed):
    spans, layers, q = make_case(seed, 6, 2, 64, torch.float32, torch.float32, 12)
    cache = quantize_cache(TurboQuantFormat(64, 3 + seed % 2), layers[:, 1])[:, 1]
    metadata = attention.create_metadata_builder(cache, 6, q.dtype, len(q)).build(spans)
    out = attention.paged_attention(q, LayerCache(cache, None, metadata), 0.2)
    assert_rows_close(out, compute_reference_attention(q, dequantize_cache(cache), spans, 0.2))


@pytest.mark.parametrize("kv_format", KERNEL_FORMATS, ids=str)
def test_kernel_cache_write_matches_torch(device, half, kv_format):
    qkv, angles = torch.randn(4, 15 * kv_format.dim).to(half), torch.randn(50, kv_format.dim // 2)
    qkv[1] = 0
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    positions, slots = torch.tensor([[0, 7, 49, 3], [5, 47, 16, -1]], dtype=torch.int32)
    layers = torch.zeros(3, 2, 1, 3, BLOCK_SIZE, kv_format.words_per_token, dtype=STORAGE_DTYPE)
    on_device = [t.to(device, copy=True) for t in (qkv, cos_sin, positions, layers, slots)]
    q = gpu_rope.apply_rope_and_cache(
        on_device[0], 9, *on_device[1:3], LayerCache(on_device[3][:, 1], on_device[4], None), None, None, 0
    )
    layer = LayerCache(layers[:, 1], slots[:3], None)
    assert_rows_close(q[:3], rope.apply_rope_and_cache(qkv[:3], 9, cos_sin, positions[:3], layer))
    written = on_device[3].cpu()
    assert not written[:, 0].any()
    # The tolerance allows a key to round in the other direction.
    assert_rows_close(kv_format.dequantize(written[:, 1]), kv_format.dequantize(layers[:, 1]), 2e-3)


@pytest.mark.parametrize("kv_format", KERNEL_FORMATS, ids=str)
def test_kernel_matches_reference_on_dequantized_cache(device, half, kv_format):
    sizes = [(1, 24), (4, 20)] if device.type == "cpu" else [(1, 400), (6, 24), (40, 24)]
    for seed, size in enumerate(sizes):
        spans, layers, q = make_case(seed, 8, 2, kv_format.dim, half, half, *size)
        cache, q = quantize_cache(kv_format, layers[:, 1]).to(device)[:, 1], q.to(device)
        metadata = gpu_attention.TritonAttentionBackend(cache, 8, half, len(q)).build(spans)
        out = attention.paged_attention(q, LayerCache(cache, None, metadata), kv_format.dim**-0.5)
        assert_rows_close(
            out,
            compute_reference_attention(q, dequantize_cache(cache), spans, kv_format.dim**-0.5),
            1.5e-2 if q.is_cuda else 4e-3,
        )
