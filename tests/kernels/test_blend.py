import pytest
import torch

from kvferry_kernels.kv_ops import triton_blend as gpu
from kvferry_kernels.kv_ops.blend import blend_and_rotate_kv


def view_by_slot(cache):
    return cache.movedim(4, 1).flatten(0, 1)


@pytest.mark.parametrize("sizes", [(64, 21, 17, 3), (80, 1, 0, 0), (128, 32, 40, 8)], ids=str)
def test_kernel_matches_torch(device, dtype, sizes):
    dim, tokens, rows, count = sizes
    cache = torch.randn(8, 3, 2, 2, 16, dim).to(dtype)
    cache[7] = torch.nan  # A source of weight 0 may contain NaN.
    targets, bases = torch.randperm(48)[:tokens], torch.randint(48, 112, (tokens,))
    bases[::2] = targets[::2]
    moves = torch.stack([targets, bases, torch.randint(-40_000, 40_000, (tokens,))], 1).int()
    sources, weights = torch.randint(48, 112, (rows, count)).int(), torch.randn(rows, count)
    sources[1::3, -1:], weights[1::3, -1:] = 112, 0
    tables = moves, torch.rand(dim // 2), sources, weights
    arguments = [tensor.to(device, copy=True) for tensor in (cache, *tables)]
    gpu.blend_and_rotate_kv(*arguments)
    blend_and_rotate_kv(cache, *tables)
    assert view_by_slot(cache)[targets].isfinite().all()
    tolerance = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(arguments[0].cpu(), cache, equal_nan=True, atol=tolerance, rtol=tolerance)


def test_keys_rotate_as_complex_numbers_and_layer_0_copies_the_base():
    cache = torch.randn(2, 2, 2, 1, 4, 8)
    before, frequencies = view_by_slot(cache).clone(), torch.randn(4)
    blend_and_rotate_kv(
        cache, torch.tensor([[6, 1, 3]]), frequencies, torch.tensor([[5]]), torch.tensor([[0.25]])
    )
    expected = before[1] + 0.25 * before[5] * torch.tensor([0, 1]).view(2, 1, 1, 1)
    keys = torch.complex(*expected[:, 0].chunk(2, -1)) * torch.exp(3j * frequencies)
    expected[:, 0] = torch.cat([keys.real, keys.imag], -1)
    before[6] = expected
    torch.testing.assert_close(view_by_slot(cache), before)
