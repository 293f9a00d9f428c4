"""The Triton kernel of `blend`."""

import torch
import triton
import triton.language as tl

_TILE_TOKENS = 16


def blend_and_rotate_kv(
    cache: torch.Tensor,
    moves: torch.Tensor,
    frequencies: torch.Tensor,
    sources: torch.Tensor,
    weights: torch.Tensor,
) -> None:
    _, layers, _, heads, block_size, dim = cache.shape
    blend_and_rotate_kv_kernel[(triton.cdiv(len(moves), _TILE_TOKENS), layers * heads)](
        cache, moves, frequencies, sources, weights, len(moves), *sources.shape, cache.stride(0), heads,
        block_size, dim // 2, triton.next_power_of_2(dim // 2), _TILE_TOKENS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens", "source_rows", "num_sources"])  # compiled only once
def blend_and_rotate_kv_kernel(
    cache_ptr: tl.tensor,
    moves_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    num_tokens: tl.tensor,
    source_rows: tl.tensor,
    num_sources: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program processes one head of one layer for a tile of tokens, as two half rows."""
    PLANE: tl.constexpr = BLOCK_SIZE * 2 * HALF
    VALUES: tl.constexpr = HEADS * PLANE
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    layer, head = tl.program_id(1) // HEADS, tl.program_id(1) % HEADS
    channels = tl.arange(0, WIDTH)[None, :]
    mask = rows < num_tokens
    channel_mask = mask[:, None] & (channels < HALF)
    keys_ptr = cache_ptr + (layer * 2 * HEADS + head) * PLANE + channels

    key_low = tl.zeros((TILE, WIDTH), tl.float32)
    key_high, value_low, value_high = key_low, key_low, key_low
    slot = tl.load(moves_ptr + 3 * rows + 1, mask, other=0)[:, None]
    weight = tl.full((TILE, 1), 1.0, tl.float32)
    index, num_used, source_offsets = (
        0,
        tl.where(layer == 0, 0, num_sources),
        (rows + source_rows - num_tokens) * num_sources,
    )
    counts = tl.where(mask & (source_offsets >= 0), num_used, 0)
    while index <= num_used:  # the base, and then the sources
        ptrs = keys_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * (2 * HALF)
        load_mask = channel_mask & (weight != 0)
        key_low += weight * tl.load(ptrs, load_mask, other=0.0).to(tl.float32)
        key_high += weight * tl.load(ptrs + HALF, load_mask, other=0.0).to(tl.float32)
        value_low += weight * tl.load(ptrs + VALUES, load_mask, other=0.0).to(tl.float32)
        value_high += weight * tl.load(ptrs + VALUES + HALF, load_mask, other=0.0).to(tl.float32)
        slot = tl.load(sources_ptr + source_offsets + index, index < counts, other=0)[:, None]
        weight = tl.load(weights_ptr + source_offsets + index, index < counts, other=0.0)[:, None]
        index += 1

    shift = tl.load(moves_ptr + 3 * rows + 2, mask, other=0).to(tl.float32)[:, None]
    angle = shift * tl.load(frequencies_ptr + channels, channels < HALF, other=0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    target = tl.load(moves_ptr + 3 * rows, mask, other=0).to(tl.int64)[:, None]
    ptrs = keys_ptr + target // BLOCK_SIZE * BLOCK_STRIDE + target % BLOCK_SIZE * (2 * HALF)
    tl.store(ptrs, key_low * cos - key_high * sin, channel_mask)
    tl.store(ptrs + HALF, key_high * cos + key_low * sin, channel_mask)
    tl.store(ptrs + VALUES, value_low, channel_mask)
    tl.store(ptrs + VALUES + HALF, value_high, channel_mask)
