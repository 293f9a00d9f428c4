"""The kernels that write latents and index keys to the cache, and row helpers for the MLA kernels."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.batch import LayerCache
from kvferry_kernels.linear.weights import NormWeight
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait


def store_latents(
    x: torch.Tensor,
    q_norm: NormWeight | None,
    kv_norm: NormWeight,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
) -> torch.Tensor:
    cache = layer.cache
    q = x.new_empty(len(x), x.shape[1] - cache.shape[2])
    store_latents_kernel[(len(x),)](
        x, q if q_norm else None, q_norm and q_norm.weight, (q_norm or kv_norm).eps, kv_norm.weight,
        kv_norm.eps, cos_sin, positions, layer.slot_mapping, cache, cache.stride(0), cache.shape[1],
        q.shape[1], len(kv_norm.weight), cos_sin.shape[1], **get_pdl_kwargs(),
    )  # fmt: skip
    return q


def store_index_keys(
    keys: torch.Tensor,
    norm: NormWeight,
    bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
) -> None:
    cache = layer.cache
    store_index_keys_kernel[(len(keys),)](
        keys, norm.weight, bias, norm.eps, cos_sin, positions, layer.slot_mapping, cache, cache.stride(0),
        *cache.shape[1:], cos_sin.shape[1], num_warps=1, **get_pdl_kwargs(),
    )  # fmt: skip


@triton.jit
def store_latents_kernel(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    q_norm_weight_ptr: tl.tensor,
    q_eps: tl.tensor,
    norm_weight_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    Q_RANK: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pdl_launch_and_wait(USE_PDL)
    slot, row = tl.load(slots_ptr + token), x_ptr + token * (Q_RANK + RANK + ROTARY)
    latent = _rms_norm(load_rows(row + Q_RANK, RANK), norm_weight_ptr, eps, RANK)
    angles = cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY
    key = apply_interleaved_rope(load_rows(row + Q_RANK + RANK, ROTARY), angles, ROTARY)
    if Q_RANK > 0:
        q = _rms_norm(load_rows(row, Q_RANK), q_norm_weight_ptr, q_eps, Q_RANK)
        store_rows(q_ptr + token * Q_RANK, q, True, Q_RANK)
    ptrs = get_row_pointer(cache_ptr, slot // BLOCK_SIZE, slot % BLOCK_SIZE, BLOCK_STRIDE, RANK + ROTARY)
    store_rows(ptrs, latent, slot >= 0, RANK)  # A cast to FP8 saturates on the GPU.
    store_rows(ptrs + RANK, key, slot >= 0, ROTARY)


@triton.jit
def store_index_keys_kernel(
    keys_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pdl_launch_and_wait(USE_PDL)
    slot, key = tl.load(slots_ptr + token), load_rows(keys_ptr + token * DIM, DIM).to(tl.float32)
    key = tl.where(padded_arange(DIM) < DIM, key - tl.sum(key) / DIM, 0.0)
    key = _rms_norm(key, norm_weight_ptr, eps, DIM) + load_rows(bias_ptr, DIM)
    key = apply_interleaved_rope(key, cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY, ROTARY)
    store_rows(
        get_row_pointer(cache_ptr, slot // BLOCK_SIZE, slot % BLOCK_SIZE, BLOCK_STRIDE, DIM),
        key,
        slot >= 0,
        DIM,
    )


@triton.jit
def _rms_norm(row: tl.tensor, norm_weight_ptr: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    row = row.to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * load_rows(norm_weight_ptr, WIDTH)


@triton.jit
def padded_arange(WIDTH: tl.constexpr) -> tl.tensor:
    """Return a row of indices, padded to a size that `tl.dot` accepts."""
    return tl.arange(0, triton.next_power_of_2(WIDTH) if WIDTH > 16 else 16)[None, :]


@triton.jit
def get_row_pointer(
    cache_ptr: tl.tensor, block: tl.tensor, offset: tl.tensor, BLOCK_STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return cache_ptr + (block.to(tl.int64) * BLOCK_STRIDE + offset * WIDTH)


@triton.jit
def load_rows(ptrs: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load zero-padded rows from `ptrs`, which is one pointer or a column of pointers."""
    offsets = padded_arange(WIDTH)
    return (
        tl.load(ptrs + offsets)
        if offsets.shape[1] == WIDTH
        else tl.load(ptrs + offsets, offsets < WIDTH, 0.0)
    )


@triton.jit
def store_rows(ptrs: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(ptrs + padded_arange(WIDTH), rows, padded_arange(WIDTH) < tl.where(mask, WIDTH, 0))


@triton.jit
def apply_interleaved_rope(rows: tl.tensor, angles: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """Rotate adjacent pairs of the first `ROTARY` channels by the cosines and sines at `angles`."""
    pairs = tl.arange(0, rows.shape[1] // 2)[None, :]
    cos = tl.load(angles + pairs, pairs < ROTARY // 2, 1.0)
    sin = tl.load(angles + ROTARY // 2 + pairs, pairs < ROTARY // 2, 0.0)
    even, odd = rows.to(tl.float32).reshape(rows.shape[0], rows.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(rows.shape)
