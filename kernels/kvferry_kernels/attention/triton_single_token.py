"""Attention for a single-token step with a short context, which is latency-bound.

Each program loads one tile of earlier keys while the preceding kernels still run. Only split 0, the token's
own key, must wait for them. The layout is the token's position, followed by its block ids.
"""

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.attention.tiling import AttentionWorkspace
from kvferry_kernels.triton_utils.launch import (
    get_pdl_kwargs,
    pdl_launch_and_wait,
    pdl_launch_dependents,
    pdl_wait,
)

_TILE_KEYS = tl.constexpr(64)
_MERGE_CHANNELS = tl.constexpr(32)
_NUM_PROGRAMS, _MAX_SPLITS = 256, 64  # Higher values slow short contexts as much as they speed up long ones.


def get_max_context_length(cache: torch.Tensor, dtype: torch.dtype) -> int:
    """Return the exclusive upper bound of supported positions, or 0 if the head size is unsupported."""
    dim = cache.shape[4]
    is_supported = dim in (32, 64, 128, 256) and dim * dtype.itemsize <= 512
    return (_get_num_splits(cache) - 1) * _TILE_KEYS.value + 1 if is_supported else 0


def build_layout(span: QuerySpan, block_size: int) -> npt.NDArray[np.int32]:
    return np.array([span.start, *span.block_table[: span.start // block_size + 1]], np.int32)


def paged_attention(
    q: torch.Tensor, cache: torch.Tensor, buffers: AttentionWorkspace, out: torch.Tensor, scale: float
) -> None:
    _, _, kv_heads, block_size, dim = cache.shape
    heads, num_splits = q.shape[1], _get_num_splits(cache)
    rows = max(triton.next_power_of_2(heads // kv_heads), 16)
    single_token_attention_kernel[(kv_heads, num_splits)](
        q, cache, *buffers, scale, cache.stride(0), heads, kv_heads, block_size, dim, rows, **get_pdl_kwargs()
    )
    single_token_merge_kernel[(heads, dim // _MERGE_CHANNELS.value)](
        *buffers, out, heads, dim, num_splits, num_warps=1, **get_pdl_kwargs()
    )


def _get_num_splits(cache: torch.Tensor) -> int:
    count: int = triton.next_power_of_2(max(_NUM_PROGRAMS // cache.shape[2], 1))
    return min(count, _MAX_SPLITS)


@triton.jit
def single_token_attention_kernel(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    scale: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    pdl_launch_dependents(USE_PDL)
    kv_head, split, position = tl.program_id(0), tl.program_id(1), tl.load(layout_ptr)
    if (split - 1) * _TILE_KEYS >= position:
        return
    keys = tl.where(split == 0, position, (split - 1) * _TILE_KEYS) + tl.arange(0, _TILE_KEYS)
    last = tl.where(split == 0, position, position - 1)
    key_indices, channels = tl.minimum(keys, last).to(tl.uint32), tl.arange(0, DIM)[None, :]
    blocks = tl.load(layout_ptr + 1 + key_indices // BLOCK_SIZE).to(tl.int64)
    kv_ptrs = (
        cache_ptr + (blocks * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + key_indices % BLOCK_SIZE) * DIM)[:, None]
    )
    if split == 0:
        pdl_wait(USE_PDL)
    k = tl.load(kv_ptrs + channels, cache_modifier=".cg")  # The L1 cache may still hold stale lines.
    v = tl.load(kv_ptrs + channels + KV_HEADS * BLOCK_SIZE * DIM, cache_modifier=".cg")
    pdl_wait(USE_PDL)

    lanes = tl.arange(0, ROWS)
    heads, mask = kv_head * GROUP + lanes, lanes < GROUP
    q = tl.load(q_ptr + heads[:, None] * DIM + channels, mask[:, None], 0.0)
    scores = tl.dot(q, k.to(q.dtype).T, input_precision="ieee") * scale
    scores = tl.where(keys[None, :] <= last, scores, float("-inf"))
    row_max = tl.max(scores, 1)
    weights = tl.exp2(scores - row_max[:, None])
    row_sum, rows = tl.sum(weights, 1), split * HEADS + heads
    result = tl.dot(weights.to(q.dtype), v.to(q.dtype), input_precision="ieee") * (1 / row_sum)[:, None]
    tl.store(partials_ptr + rows[:, None] * DIM + channels, result, mask[:, None])
    tl.store(lse_ptr + rows, row_max + tl.log2(row_sum), mask)


@triton.jit
def single_token_merge_kernel(
    layout_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge all splits in one load, unlike `merge_attention_states_kernel`."""
    head, splits = tl.program_id(0), tl.arange(0, SPLITS)[:, None]
    channels = tl.program_id(1) * _MERGE_CHANNELS + tl.arange(0, _MERGE_CHANNELS)
    rows, mask = splits * HEADS + head, (splits - 1) * _TILE_KEYS < tl.load(layout_ptr)
    pdl_launch_and_wait(USE_PDL)
    results = tl.load(partials_ptr + rows * DIM + channels[None, :], mask, 0.0)
    lse = tl.load(lse_ptr + rows, mask, float("-inf"))
    weights = tl.exp2(lse - tl.max(lse, 0, keep_dims=True))
    tl.store(out_ptr + head * DIM + channels, tl.sum(weights * results, 0) / tl.sum(weights, 0))
