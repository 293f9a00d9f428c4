"""Rotary position embedding of a fused QKV projection, fused with the KV cache write."""

from collections.abc import Callable
from functools import cache

import torch

from kvferry_kernels import numba_utils
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import triton_rope as gpu
from kvferry_kernels.kv_ops.turboquant import get_cache_format, get_turboquant_format
from kvferry_kernels.linear.weights import FP8_DTYPE, FP8_MAX


def apply_rope_and_cache(
    qkv: torch.Tensor,
    num_heads: int,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
) -> torch.Tensor:
    """Write the keys and values to the cache, and return the queries [tokens, heads, head_dim].

    `cos_sin` is [position, cosines | sines]. If it is narrower than a head, only the leading channels are
    rotated. With `gated`, each query in `qkv` is followed by head_dim gate channels, which are skipped.
    """
    if qkv.is_cuda:
        return gpu.apply_rope_and_cache(qkv, num_heads, cos_sin, positions, layer, q_norm, k_norm, eps, gated)
    if gated:
        queries = qkv.unflatten(1, (-1, get_cache_format(layer.cache)[0]))
        qkv = torch.cat([queries[:, : 2 * num_heads : 2], queries[:, 2 * num_heads :]], 1).flatten(1)
    if kv_format := get_turboquant_format(layer.cache):
        # Write to an unquantized cache with one block per token, and then quantize that.
        kv = torch.empty(len(qkv), 2, layer.cache.shape[2], 1, kv_format.dim)
        staging_layer = LayerCache(kv, torch.arange(len(qkv)), None)
        q = apply_rope_and_cache(qkv, num_heads, cos_sin, positions, staging_layer, q_norm, k_norm, eps)
        kv_format.quantize_and_store(layer.cache, layer.slot_mapping, kv.squeeze(3))
        return q
    if layer.cache.dtype == qkv.dtype in numba_utils.DTYPE_TAGS:
        return _import_numba_kernel()(qkv, num_heads, cos_sin, positions, layer, q_norm, k_norm, eps)
    _, _, num_kv_heads, block_size, head_dim = layer.cache.shape
    q, k, v = qkv.float().unflatten(1, (-1, head_dim)).split([num_heads, num_kv_heads, num_kv_heads], 1)
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

    def rotate(x: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        if norm is not None:
            x = torch.rms_norm(x, (head_dim,), norm.float(), eps)
        low, high, unrotated = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)

    kv = torch.stack([rotate(k, k_norm), v], dim=1)
    if layer.cache.dtype == FP8_DTYPE:
        kv = kv.clamp(-FP8_MAX, FP8_MAX)
    layer.cache[layer.slot_mapping // block_size, :, :, layer.slot_mapping % block_size] = kv.to(
        layer.cache.dtype
    )
    return rotate(q, q_norm).to(qkv.dtype)


@cache
def _import_numba_kernel() -> Callable[..., torch.Tensor]:
    from kvferry_kernels.kv_ops import numba_rope  # A GPU worker never imports Numba.

    return numba_rope.apply_rope_and_cache
