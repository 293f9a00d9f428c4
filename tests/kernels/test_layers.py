import pytest
import torch

from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import checksum, rope
from kvferry_kernels.kv_ops import triton_checksum as gpu_checksum
from kvferry_kernels.kv_ops import triton_rope as gpu_rope
from kvferry_kernels.linear import ops as linear
from kvferry_kernels.linear import triton_backend as gpu_linear
from kvferry_kernels.linear.triton_activation import act_norm_quantize
from kvferry_kernels.linear.weights import LinearWeight, NormWeight
from kvferry_kernels.math_utils import ceil_div
from tests.support.tensors import assert_rows_close


def copy_to(device, *tensors):
    return [None if t is None else t.to(device, copy=True) for t in tensors]


@pytest.mark.parametrize(("dim", "normed"), [(64, True), (80, False)])
def test_rope_kernel_matches_torch(device, dtype, dim, normed):
    qkv, angles = torch.randn(4, 15 * dim).to(dtype), torch.randn(50, dim // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    positions, slots = torch.tensor([[0, 7, 49, 3], [5, 47, 16, -1]], dtype=torch.int32)
    norms = torch.randn(2, dim).to(dtype) if normed else [None, None]
    layers = torch.zeros(3, 2, 2, 3, 16, dim, dtype=dtype)
    on_device = copy_to(device, qkv, cos_sin, positions, layers, slots, *norms)
    q = gpu_rope.apply_rope_and_cache(
        on_device[0],
        9,
        *on_device[1:3],
        LayerCache(on_device[3][:, 1], on_device[4], None),
        *on_device[5:],
        1e-6,
    )
    layer = LayerCache(layers[:, 1], slots[:3], None)
    assert_rows_close(
        q[:3], rope.apply_rope_and_cache(qkv[:3], 9, cos_sin, positions[:3], layer, *norms, 1e-6)
    )
    assert_rows_close(on_device[3], layers)


def make_weight(rows, columns, weight_format, dtype):
    data, scale = (torch.randn(rows, columns) / columns**0.5).to(dtype), None
    if weight_format != "unquantized":
        data, scale = linear.quantize_fp8_per_row(data)
    if weight_format == "block-scaled":
        scale = scale[:, None] * (torch.rand(rows, ceil_div(columns, 128)) + 0.5)
    return data, scale, None if columns > rows else torch.randn(rows).to(dtype)


@pytest.mark.parametrize("rows", [1, 2, 13, 50, 100, 300])
@pytest.mark.parametrize("weight_format", ["unquantized", "per-channel", "block-scaled"])
def test_linear_kernels_match_torch(device, monkeypatch, rows, weight_format):
    dtype = torch.bfloat16
    if device.type == "cpu":
        if rows > 13 or (rows > 1 and weight_format != "unquantized"):
            pytest.skip("needs cuBLAS, or the GPU's rounding to FP8")
        dtype = torch.float16
        monkeypatch.setattr(gpu_linear, "is_hopper", lambda: True)
    x, norm_weight = torch.randn(rows, 320).to(dtype), torch.randn(320).to(dtype)
    up, down = make_weight(2 * 336, 320, weight_format, dtype), make_weight(320, 336, weight_format, dtype)
    device_x, device_norm = x.to(device, copy=True), NormWeight(norm_weight.to(device), 0.1)
    tolerance = 0.02 if weight_format == "unquantized" else 0.09

    out = gpu_linear.linear(device_x, LinearWeight(*copy_to(device, *up)), device_norm, None)
    assert_rows_close(out, linear.linear(x, LinearWeight(*up), NormWeight(norm_weight, 0.1)), tolerance)
    gpu_linear.gated_mlp(
        device_x,
        device_norm,
        LinearWeight(*copy_to(device, *up)),
        LinearWeight(*copy_to(device, *down)),
        device_x,
    )
    linear.add_gated_mlp(x, NormWeight(norm_weight, 0.1), LinearWeight(*up), LinearWeight(*down))
    assert_rows_close(device_x, x, tolerance)


@pytest.mark.parametrize("depth", [4096, 6144])
def test_matvec_fuses_the_norm_of_a_wide_input(device, depth):
    x, norm_weight = torch.randn(2, 1, depth).half()
    parts = make_weight(8, depth, "block-scaled", torch.float16)
    out = gpu_linear.linear(
        x.to(device), LinearWeight(*copy_to(device, *parts)), NormWeight(norm_weight[0].to(device), 0.1), None
    )
    assert_rows_close(out, linear.linear(x, LinearWeight(*parts), NormWeight(norm_weight[0], 0.1)), 0.09)


@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_activation_of_a_wide_row(device, dtype, gate):
    y = torch.randn(3, 5000).to(dtype)
    out, _ = act_norm_quantize(y.to(device), gate=gate)
    assert_rows_close(out, linear.act_and_mul(y.float(), gate))


def test_checksum_kernel_matches(device):
    kv_cache, blocks = (
        torch.randint(256, (4, 80_000), dtype=torch.uint8),
        torch.tensor([3, 0], dtype=torch.int32),
    )
    sums = gpu_checksum.compute_block_checksums(kv_cache.to(device).view(torch.int32), blocks.to(device))
    assert sums.tolist() == checksum.compute_block_checksums(kv_cache, blocks).tolist()


def test_checksum_detects_flipped_bits_and_swapped_words():
    kv_cache = torch.randint(256, (1, 4096), dtype=torch.uint8).repeat(201, 1)
    for i in range(1, 101):
        kv_cache[i, (i * 41) % 4096] ^= 1 << i % 8
        words = kv_cache[100 + i].view(torch.int32)
        words[[i, 7 * i]] = words[[7 * i, i]]
    assert len(set(checksum.compute_block_checksums(kv_cache, torch.arange(201)).tolist())) == 201
