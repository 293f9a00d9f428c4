"""The attention kernel for any GPU, dtype and head size. It processes the work items of `tiling`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvferry_kernels.attention import tiling
from kvferry_kernels.attention.shared_prefix import AttentionOptions
from kvferry_kernels.kv_ops import triton_turboquant
from kvferry_kernels.kv_ops.turboquant import get_cache_format
from kvferry_kernels.linear.triton_elementwise import tanh
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, is_hopper, pdl_launch_and_wait


class _TileConfig(NamedTuple):
    rows: int  # tokens times the query heads that share a KV head
    keys: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


class PortableAttentionKernel:
    def __init__(
        self, group: int, dim: int, dtype: torch.dtype, value_bits: int, options: AttentionOptions
    ) -> None:
        self._options = options
        rows = max(16, triton.next_power_of_2(group))
        if value_bits and dim <= 128:
            # Every warp repeats a narrow tile's softmax, so few warps are used. Five stages give two buffers,
            # because the key load depends on the block id load. With 64 or more rows, Triton 3.6 uses
            # Hopper's warp-group MMA, and the resulting kernel reads out of bounds.
            wide, narrow = _TileConfig(max(32, rows), 64, 2, 5, 4), _TileConfig(rows, 64, 2, 5, 4)
        elif is_hopper() and not value_bits and dtype.itemsize == 2 and 128 < dim <= 256:
            wide, narrow = _TileConfig(128, 64, 8, 3, 1), _TileConfig(rows, 32, 4, 5, 2)
        elif dim * dtype.itemsize > 256 or dtype == torch.float32:
            # float32 dots are unrolled into scalar instructions, so a large tile takes 30 s to assemble.
            wide, narrow = _TileConfig(max(32, rows), 32, 4, 1, 1), _TileConfig(rows, 32, 4, 1, 2)
        else:
            wide = _TileConfig(128, 128, 8, 3, 1) if is_hopper() else _TileConfig(128, 32, 8, 2, 1)
            narrow = _TileConfig(rows, 64, 4, 3, 3)
        self._tiles = {tiling.WIDE_QUEUE: wide, tiling.NARROW_QUEUE: narrow}

    def get_tile_shapes(self) -> list[tuple[int, int]]:
        return [(tile.rows, tile.programs_per_sm) for tile in self._tiles.values()]

    def launch(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        buffers: tiling.AttentionWorkspace,
        out: torch.Tensor,
        scale: float,
        queues: tuple[int, ...],
    ) -> None:
        _, _, kv_heads, block_size, _ = cache.shape
        for queue in queues:
            tile = self._tiles[queue]
            paged_attention_kernel[(tile.programs_per_sm * get_num_sms(),)](
                q, cache, *buffers, out, scale, queue, cache.stride(0), q.shape[1], kv_heads, block_size,
                *get_cache_format(cache), *self._options, tile.rows, tile.keys, num_warps=tile.num_warps,
                num_stages=tile.num_stages, **get_pdl_kwargs(),
            )  # fmt: skip


@triton.jit
def paged_attention_kernel(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    QUEUE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program takes (work item, KV head) jobs from a shared queue until it is empty."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    work_items = layout_ptr + tl.load(layout_ptr + QUEUE)
    num_jobs = tl.load(layout_ptr + QUEUE + 1) * KV_HEADS
    all_rows = layout_ptr + tl.load(layout_ptr + tiling.ROWS_OFFSET)
    all_pages = layout_ptr + tl.load(layout_ptr + tiling.PAGES_OFFSET)
    lanes = tl.arange(0, TILE_ROWS)
    channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    job = tl.program_id(0)
    if job < tl.maximum(num_jobs, 1):  # Programs without a job exit immediately and free their SM.
        pdl_launch_and_wait(USE_PDL)
    while job < num_jobs:
        work_item, kv_head = work_items + job // KV_HEADS * tiling.WORK_ITEM_INTS, job % KV_HEADS
        mask = lanes // GROUP < tl.load(work_item + 1)
        rows = all_rows + 3 * (tl.load(work_item) + lanes // GROUP)
        heads = kv_head * GROUP + lanes % GROUP
        q_offsets = (tl.load(rows, mask, 0) * HEADS + heads)[:, None] * DIM + channels
        q = tl.load(q_ptr + q_offsets, mask[:, None] & (channels < DIM), 0.0)
        pages = all_pages + tl.load(work_item + 2)
        begin, end = tl.load(work_item + 3), tl.load(work_item + 5)
        unmasked_end = begin + (tl.load(work_item + 4) - begin) // TILE_KEYS * TILE_KEYS
        limit = tl.minimum(tl.load(rows + 1, mask, 0) + 1, end)
        window_start = None if WINDOW is None else tl.load(rows + 1, mask, 0) + 1 - WINDOW

        if VALUE_BITS:
            queries, acc = triton_turboquant.prepare_queries(q)
        else:
            queries, acc = q, tl.zeros(q.shape, tl.float32)
        row_max = tl.full((TILE_ROWS,), -1e30, tl.float32)
        row_sum = tl.zeros((TILE_ROWS,), tl.float32)
        if TILE_ROWS > 32:
            if WINDOW is not None:  # keys that are outside the window of later rows
                window_masked_end = tl.minimum(
                    begin + tl.cdiv(tl.maximum(tl.max(window_start) - begin, 0), TILE_KEYS) * TILE_KEYS,
                    unmasked_end,
                )
                acc, row_max, row_sum = _attend_key_range(
                    acc, row_max, row_sum, queries, scale, cache_ptr, kv_head, pages, begin,
                    window_masked_end, window_start, None, BLOCK_STRIDE, KV_HEADS, BLOCK_SIZE, DIM,
                    VALUE_BITS, CAP, TILE_KEYS,
                )  # fmt: skip
                begin = window_masked_end
            acc, row_max, row_sum = _attend_key_range(
                acc, row_max, row_sum, queries, scale, cache_ptr, kv_head, pages, begin, unmasked_end, None,
                None, BLOCK_STRIDE, KV_HEADS, BLOCK_SIZE, DIM, VALUE_BITS, CAP, TILE_KEYS,
            )  # fmt: skip
            begin = unmasked_end
        acc, row_max, row_sum = _attend_key_range(
            acc, row_max, row_sum, queries, scale, cache_ptr, kv_head, pages, begin, end, window_start, limit,
            BLOCK_STRIDE, KV_HEADS, BLOCK_SIZE, DIM, VALUE_BITS, CAP, TILE_KEYS,
        )  # fmt: skip
        job = tl.num_programs(0) + tl.atomic_add(layout_ptr + QUEUE + 2, 1, sem="relaxed")

        row_sum = tl.maximum(row_sum, 1e-30)  # All keys of this work item may be masked for a row.
        first_partial = tl.load(rows + 2, mask, -1)
        partial = (first_partial + tl.load(work_item + 6)) * HEADS + heads
        out_ptrs = out_ptr + (tl.load(rows, mask, 0) * HEADS + heads) * DIM
        target = tl.where(first_partial < 0, out_ptrs, partials_ptr + partial * DIM)
        target = tl.multiple_of(target[:, None] + channels, (16, 16))
        result = triton_turboquant.concat_accumulators(acc) if VALUE_BITS else acc
        tl.store(target, result * (1 / row_sum)[:, None], mask[:, None] & (channels < DIM))
        tl.store(lse_ptr + partial, row_max + tl.log2(row_sum), first_partial >= 0)


@triton.jit
def _attend_key_range(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    q: tl.tensor,
    scale: tl.tensor,
    cache_ptr: tl.tensor,
    kv_head: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    window_start: tl.tensor,
    limit: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    CAP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Accumulate keys [begin, end) into an online softmax, masked per row to [window_start, limit)."""
    head_ptr = cache_ptr + kv_head * BLOCK_SIZE * DIM
    channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    if channels.shape[1] != DIM:
        channels %= DIM  # The padding channels of the queries are zero.
    for start in range(begin, end, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        # Past `end`, reload the last key, because uninitialized memory may contain NaN.
        key_indices = keys if limit is None else tl.minimum(keys, end - 1)
        key_indices = key_indices.to(tl.uint32)  # Unsigned division compiles to a shift.
        blocks = tl.load(pages + key_indices // BLOCK_SIZE).to(tl.int64)
        if VALUE_BITS:
            block_ptrs = cache_ptr + blocks * BLOCK_STRIDE
            kv_ptrs = triton_turboquant.get_section_pointers(
                block_ptrs, kv_head, key_indices % BLOCK_SIZE, BLOCK_SIZE, DIM, VALUE_BITS
            )
            scores, value_scales = triton_turboquant.compute_scores(q, kv_ptrs)
        else:
            kv_ptrs = head_ptr + (blocks * BLOCK_STRIDE + key_indices % BLOCK_SIZE * DIM)[:, None] + channels
            scores = tl.dot(q, tl.load(kv_ptrs).to(q.dtype).T, input_precision="ieee")
        if CAP is not None:
            unscaled_cap = CAP * tiling.LOG2_E / scale  # the cap before scaling
            scores = unscaled_cap * tanh(scores * (1 / unscaled_cap))
        if window_start is not None:
            scores = tl.where(keys[None, :] >= window_start[:, None], scores, float("-inf"))
        if limit is not None:
            scores = tl.where(keys[None, :] < limit[:, None], scores, float("-inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_row_max[:, None])
        decay = tl.exp2(row_max - new_row_max)
        if VALUE_BITS:
            acc = triton_turboquant.accumulate_values(
                acc, decay, weights * value_scales[None, :], kv_ptrs, VALUE_BITS
            )
        else:
            values = tl.load(kv_ptrs + KV_HEADS * BLOCK_SIZE * DIM).to(q.dtype)
            acc = tl.dot(weights.to(q.dtype), values, acc * decay[:, None], input_precision="ieee")
        row_max, row_sum = new_row_max, row_sum * decay + tl.sum(weights, 1)
    return acc, row_max, row_sum
