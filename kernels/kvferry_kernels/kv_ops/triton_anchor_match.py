"""Matches all segments of a prompt in two launches. As torch calls, launch overhead would dominate."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.kv_ops import fingerprints

_TILE = tl.constexpr(128)
_MASKED_COSINE = tl.constexpr(-2.0)  # below every cosine
_TABLE_ARGUMENTS = ["slots_ptr", "queries_ptr", "anchors_ptr"]


def match_anchors(
    cache: torch.Tensor, slots: torch.Tensor, queries: torch.Tensor, anchors: torch.Tensor, max_length: int
) -> fingerprints.AnchorMatchOutput:
    _, _, _, heads, block_size, dim = cache.shape
    num_queries, max_anchors, width = anchors.shape
    result = fingerprints.AnchorMatchOutput.empty(len(slots), num_queries, cache.device)
    cosines = cache.new_empty(len(slots), fingerprints.MAX_ANCHORS, dtype=torch.float32)
    shared_args = (
        queries,
        anchors,
        cosines,
        torch.empty_like(cosines, dtype=torch.int32),
        max_anchors,
        width,
        block_size,
    )
    values = [
        layer * cache.stride(1) + cache.stride(2) for layer in fingerprints.get_fingerprint_layers(cache)
    ]
    find_nearest_tokens_kernel[(triton.cdiv(max_length, _TILE.value), max_anchors, num_queries)](
        cache, slots, *shared_args, cache.stride(0), *values, heads, dim, 128 // cache.itemsize, num_warps=8
    )
    anchor_weights_kernel[(num_queries,)](*result, *shared_args, num_warps=8)
    return result


# One compiled variant serves all sizes and table alignments.
@triton.jit(do_not_specialize=["max_anchors", "width"], do_not_specialize_on_alignment=_TABLE_ARGUMENTS)
def find_nearest_tokens_kernel(
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    cosines_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    max_anchors: tl.tensor,
    width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    EARLY_VALUES: tl.constexpr,
    LATE_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each program compares one tile of a segment's tokens with one anchor."""
    HALF: tl.constexpr = HEADS * DIM  # half the length of a fingerprint
    start, anchor, query = tl.program_id(0) * _TILE, tl.program_id(1), tl.program_id(2)
    first, num_tokens, _, num_anchors = _load_query(queries_ptr, query)
    if start >= num_tokens or anchor >= num_anchors:
        return
    rows = first + tl.minimum(start + tl.arange(0, _TILE), num_tokens - 1)
    slots = tl.load(slots_ptr + rows).to(tl.int64)
    query_ptrs = cache_ptr + (slots // BLOCK_SIZE * BLOCK_STRIDE + slots % BLOCK_SIZE * DIM)[:, None]
    early = _inverse_norm(query_ptrs + EARLY_VALUES, BLOCK_SIZE, DIM, HALF, STEP)
    late = _inverse_norm(query_ptrs + LATE_VALUES, BLOCK_SIZE, DIM, HALF, STEP)

    entry = anchors_ptr + (query * max_anchors + anchor) * width
    length, best, best_position = (
        tl.load(entry),
        tl.full((_TILE,), -1.0, tl.float32),
        tl.zeros((_TILE,), tl.int32),
    )
    for anchor_start in range(0, length, _TILE):
        positions = tl.minimum(anchor_start + tl.arange(0, _TILE), length - 1)
        blocks = tl.load(entry + 1 + positions // BLOCK_SIZE).to(tl.int64)
        anchor_ptrs = cache_ptr + (blocks * BLOCK_STRIDE + positions % BLOCK_SIZE * (2 * HALF))[:, None]
        cosines = early * _dot_fingerprints(
            query_ptrs + EARLY_VALUES, anchor_ptrs, BLOCK_SIZE, DIM, HALF, STEP
        )
        cosines += late * _dot_fingerprints(
            query_ptrs + LATE_VALUES, anchor_ptrs + HALF, BLOCK_SIZE, DIM, HALF, STEP
        )
        # NaN also becomes -1.
        tile_max, tile_index = tl.max(tl.where(cosines > -1, cosines, -1.0), 1, return_indices=True)
        nearer = tile_max > best
        best, best_position = (
            tl.where(nearer, tile_max, best),
            tl.where(nearer, tl.minimum(anchor_start + tile_index, length - 1), best_position),
        )
    tl.store(cosines_ptr + rows * fingerprints.MAX_ANCHORS + anchor, best)
    tl.store(positions_ptr + rows * fingerprints.MAX_ANCHORS + anchor, best_position)


@triton.jit
def _load_query(queries_ptr: tl.tensor, query: tl.tensor) -> tl.tuple:
    ptrs = queries_ptr + 4 * query
    return tl.load(ptrs), tl.load(ptrs + 1), tl.load(ptrs + 2), tl.load(ptrs + 3)


@triton.jit
def _load_values(
    ptrs: tl.tensor, channels: tl.tensor, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    return tl.load(ptrs + (channels // DIM * (BLOCK_SIZE * DIM) + channels % DIM), channels < HALF, 0.0)


@triton.jit
def _inverse_norm(
    query_ptrs: tl.tensor, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Return the factor that normalizes one layer's values to half of a unit fingerprint."""
    squares = tl.zeros((_TILE, STEP), tl.float32)
    for k in range(0, HALF, STEP):
        values = _load_values(query_ptrs, k + tl.arange(0, STEP)[None, :], BLOCK_SIZE, DIM, HALF).to(
            tl.float32
        )
        squares += values * values
    return tl.rsqrt(tl.maximum(2 * tl.sum(squares, 1, keep_dims=True), 1e-24))


@triton.jit
def _dot_fingerprints(
    query_ptrs: tl.tensor,
    anchor_ptrs: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros((_TILE, _TILE), tl.float32)
    for k in range(0, HALF, STEP):
        channels = k + tl.arange(0, STEP)[None, :]
        values, anchor_values = (
            _load_values(query_ptrs, channels, BLOCK_SIZE, DIM, HALF),
            tl.load(anchor_ptrs + channels, channels < HALF, 0.0),
        )
        products = tl.dot(values, anchor_values.T, products, input_precision="ieee")
    return products


@triton.jit(do_not_specialize=["max_anchors", "width"], do_not_specialize_on_alignment=_TABLE_ARGUMENTS)
def anchor_weights_kernel(
    sources_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    distances_ptr: tl.tensor,
    anchor_weights_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    cosines_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    max_anchors: tl.tensor,
    width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program processes one query: first the segment, and then the gap, which needs its means."""
    query, anchors = tl.program_id(0), tl.arange(0, fingerprints.MAX_ANCHORS)[None, :]
    first, num_tokens, gap, num_anchors = _load_query(queries_ptr, query)
    entries, valid = anchors_ptr + (query * max_anchors + anchors) * width, anchors < num_anchors
    lengths = tl.load(entries, valid, 0)
    means, anchor_weights, nearest = (
        tl.zeros(anchors.shape, tl.float32),
        tl.zeros(anchors.shape, tl.float32),
        0.0,
    )
    for start in range(0, num_tokens + gap, _TILE):
        rows = start + tl.arange(0, _TILE)[:, None]
        offsets, mask, in_segment = (
            (first + rows) * fingerprints.MAX_ANCHORS + anchors,
            rows < num_tokens + gap,
            rows < num_tokens,
        )
        cosines = tl.load(cosines_ptr + offsets, in_segment & valid, 0.0)
        positions = tl.where(
            in_segment, tl.load(positions_ptr + offsets, in_segment & valid, 0), lengths + rows - num_tokens
        )
        means += tl.sum(cosines, 0, keep_dims=True) / num_tokens
        cosines = tl.where(valid, tl.where(in_segment, cosines, means), _MASKED_COSINE)
        nearest += tl.sum(tl.where(in_segment, tl.max(cosines, 1, keep_dims=True), 0.0)) / num_tokens

        ranks, remaining = tl.full(cosines.shape, fingerprints.NUM_NEIGHBORS, tl.int32), cosines
        for rank in range(fingerprints.NUM_NEIGHBORS):
            best = anchors == tl.argmax(remaining, 1, keep_dims=True)
            ranks, remaining = tl.where(best, rank, ranks), tl.where(best, 2 * _MASKED_COSINE, remaining)
        selected, distances = (
            mask & (ranks < fingerprints.NUM_NEIGHBORS),
            tl.maximum(1 + fingerprints.MIN_DISTANCE - cosines, fingerprints.MIN_DISTANCE),
        )
        weights = tl.where(selected & valid, 1 / (distances * distances), 0.0)
        weights /= tl.maximum(tl.sum(weights, 1, keep_dims=True), 1e-30)
        blocks = tl.load(entries + 1 + positions // BLOCK_SIZE, selected & valid, 0)
        offsets = (first + rows) * fingerprints.NUM_NEIGHBORS + ranks
        tl.store(sources_ptr + offsets, blocks * BLOCK_SIZE + positions % BLOCK_SIZE, selected)
        tl.store(weights_ptr + offsets, weights, selected)
        anchor_weights += tl.sum(weights, 0, keep_dims=True)
    tl.store(distances_ptr + query * (fingerprints.MAX_ANCHORS + 1) + anchors, 1 - means)
    tl.store(distances_ptr + query * (fingerprints.MAX_ANCHORS + 1) + fingerprints.MAX_ANCHORS, 1 - nearest)
    tl.store(anchor_weights_ptr + query * fingerprints.MAX_ANCHORS + anchors, anchor_weights)
