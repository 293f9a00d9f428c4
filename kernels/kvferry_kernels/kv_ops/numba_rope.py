"""The Numba kernel of `rope.apply_rope_and_cache`."""

from typing import Any

import numpy as np
import torch

from kvferry_kernels.batch import LayerCache
from kvferry_kernels.linear.numba_matvec import inverse_rms
from kvferry_kernels.numba_utils import DTYPE_TAGS, simd
from kvferry_kernels.numba_utils.launch import get_address, jit_kernel

_F32 = np.float32(0)


def apply_rope_and_cache(
    qkv: torch.Tensor,
    num_heads: int,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    cache, qkv = layer.cache, qkv.contiguous()
    _, _, kv_heads, block_size, dim = cache.shape
    q = qkv.new_empty(qkv.shape[0], num_heads, dim)
    norm_weights = [None if norm is None else norm.float() for norm in (q_norm, k_norm)]
    _rope_and_cache_kernel(
        qkv.data_ptr(),
        q.data_ptr(),
        cache.data_ptr(),
        cache.stride()[:3],
        (num_heads, kv_heads, block_size, dim),
        cos_sin.data_ptr(),
        cos_sin.shape[1] // 2,
        positions.numpy(),
        layer.slot_mapping.numpy(),
        *map(get_address, norm_weights),
        eps,
        DTYPE_TAGS[qkv.dtype],
    )
    return q


@jit_kernel
def _rope_and_cache_kernel(
    qkv: int,
    q: int,
    cache: int,
    strides: Any,
    sizes: Any,
    cos_sin: int,
    half: int,
    positions: Any,
    slots: Any,
    q_norm: int,
    k_norm: int,
    eps: float,
    dtype_tag: Any,
) -> None:
    heads, kv_heads, block_size, dim = sizes
    itemsize, x = simd.itemsize(dtype_tag), np.empty(dim, np.float32)
    for token in range(len(positions)):
        angles = cos_sin + 8 * half * np.int64(positions[token])
        page = np.int64(slots[token]) // block_size * strides[0] + slots[token] % block_size * dim
        for head in range(heads + 2 * kv_heads):
            source = qkv + (token * (heads + 2 * kv_heads) + head) * dim * itemsize
            is_value, kv_head = divmod(max(head - heads, 0), kv_heads)
            norm_weight = q_norm if head < heads else 0 if is_value else k_norm
            factor = inverse_rms(source, dim, eps, dtype_tag) if norm_weight else np.float32(1)
            for i in range(dim):
                x[i] = simd.load_scalar(source, i, dtype_tag) * (
                    factor * simd.load_scalar(norm_weight, i, _F32) if norm_weight else factor
                )
            for i in range(0 if is_value else half):
                low, high = x[i], x[half + i]
                cos, sin = simd.load_scalar(angles, i, _F32), simd.load_scalar(angles, half + i, _F32)
                x[i], x[half + i] = low * cos - high * sin, high * cos + low * sin
            target = cache + (page + is_value * strides[1] + kv_head * strides[2]) * itemsize
            for i in range(dim):
                simd.store_scalar(
                    q + (token * heads + head) * dim * itemsize if head < heads else target,
                    i,
                    dtype_tag,
                    x[i],
                )
