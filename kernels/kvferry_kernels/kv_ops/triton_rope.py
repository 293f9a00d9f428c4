"""The Triton kernel of `rope.apply_rope_and_cache`."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import triton_turboquant
from kvferry_kernels.kv_ops.turboquant import TurboQuantFormat, get_cache_format
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait


def apply_rope_and_cache(
    qkv: torch.Tensor,
    num_heads: int,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    gated: bool = False,
) -> torch.Tensor:
    _, _, kv_heads, block_size, _ = layer.cache.shape
    dim, value_bits = get_cache_format(layer.cache)
    rotation, _, _, thresholds = (
        TurboQuantFormat(dim, value_bits).get_tables(qkv.device) if value_bits else [None] * 4
    )
    q = qkv.new_empty(len(qkv), num_heads, dim)
    rope_and_cache_kernel[(len(qkv),)](
        qkv, q, layer.cache, cos_sin, positions, layer.slot_mapping, q_norm, k_norm, eps, rotation,
        thresholds, layer.cache.stride(0), num_heads, kv_heads, block_size, dim, value_bits, cos_sin.shape[1],
        2 if gated else 1, num_warps=8, **get_pdl_kwargs(),
    )  # fmt: skip
    return q


@triton.jit
def rope_and_cache_kernel(
    qkv_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    eps: tl.tensor,
    rotation_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    half = tl.arange(0, triton.next_power_of_2(DIM // 2))[None, :]
    in_half = half < DIM // 2
    # Channel `low` is rotated with channel `low + gap`. Unrotated channels are paired too, with angle 0.
    low, gap, is_rotated = half, DIM // 2, half < ROTARY_DIM // 2
    if ROTARY_DIM < DIM:
        low, gap = (
            tl.where(is_rotated, half, half + ROTARY_DIM // 2),
            tl.where(is_rotated, ROTARY_DIM // 2, (DIM - ROTARY_DIM) // 2),
        )
    # Positions and slots are uploaded before the step's first kernel, so they precede the PDL wait.
    angles = cos_sin_ptr + tl.load(positions_ptr + token) * ROTARY_DIM + half
    cos, sin = tl.load(angles, is_rotated, 1.0), tl.load(angles + ROTARY_DIM // 2, is_rotated, 0.0)
    slot = tl.load(slots_ptr + token)
    q_norm_weights, k_norm_weights = (
        _load_norm_weights(q_norm_ptr, low, gap, in_half),
        _load_norm_weights(k_norm_ptr, low, gap, in_half),
    )
    pdl_launch_and_wait(USE_PDL)

    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
    q_mask = (heads < HEADS) & in_half
    num_stored_heads = tl.where(slot >= 0, KV_HEADS, 0)
    kv_mask = (kv_heads < num_stored_heads) & in_half
    row = qkv_ptr + token * (QUERY_STEP * HEADS + 2 * KV_HEADS) * DIM
    kv_row = row + (QUERY_STEP * HEADS + kv_heads) * DIM
    q_low, q_high = _load_halves(row + heads * (QUERY_STEP * DIM) + low, gap, q_mask)
    k_low, k_high = _load_halves(kv_row + low, gap, kv_mask)
    v_low, v_high = _load_halves(kv_row + KV_HEADS * DIM + half, DIM // 2, kv_mask)
    q_low, q_high = _norm_and_rotate(q_low, q_high, cos, sin, q_norm_weights, eps, DIM)
    k_low, k_high = _norm_and_rotate(k_low, k_high, cos, sin, k_norm_weights, eps, DIM)

    block = cache_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
    _store_halves(q_ptr + (token * HEADS + heads) * DIM + low, gap, q_low, q_high, q_mask)
    if VALUE_BITS:
        head_indices = tl.arange(0, kv_heads.shape[0])
        k = triton_turboquant.concat_columns(k_low, k_high)
        if ROTARY_DIM < DIM:  # Restore the channel order.
            channels = tl.arange(0, DIM)[None, :]
            source_channels = tl.where(
                channels < ROTARY_DIM, channels + (DIM - ROTARY_DIM) // 2, channels - ROTARY_DIM // 2
            )
            is_unmoved = (channels < ROTARY_DIM // 2) | (channels >= (DIM + ROTARY_DIM) // 2)
            k = tl.gather(k, tl.broadcast_to(tl.where(is_unmoved, channels, source_channels), k.shape), 1)
        triton_turboquant.quantize_and_store(

            triton_turboquant.get_section_pointers(
                block, head_indices, slot % BLOCK_SIZE, BLOCK_SIZE, DIM, VALUE_BITS
            ),
            head_indices < num_stored_heads, k, triton_turboquant.concat_columns(v_low, v_high), rotation_ptr,
            thresholds_ptr, VALUE_BITS,
        )  # fmt: skip
    else:
        keys = block + ((kv_heads * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM)
        _store_halves(keys + low, gap, k_low, k_high, kv_mask)
        _store_halves(keys + KV_HEADS * BLOCK_SIZE * DIM + half, DIM // 2, v_low, v_high, kv_mask)


@triton.jit
def _load_halves(ptrs: tl.tensor, gap: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(ptrs, mask, 0.0).to(tl.float32), tl.load(ptrs + gap, mask, 0.0).to(tl.float32)


@triton.jit
def _load_norm_weights(norm_ptr: tl.tensor, channels: tl.tensor, gap: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return () if norm_ptr is None else _load_halves(norm_ptr + channels, gap, mask)


@triton.jit
def _store_halves(ptrs: tl.tensor, gap: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    # A cast to FP8 saturates on the GPU.
    tl.store(ptrs, low, mask)
    tl.store(ptrs + gap, high, mask)


@triton.jit
def _norm_and_rotate(
    low: tl.tensor,
    high: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weights: tl.tuple,
    eps: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if len(norm_weights):
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low, high = low * scale * norm_weights[0], high * scale * norm_weights[1]
    return low * cos - high * sin, high * cos + low * sin
