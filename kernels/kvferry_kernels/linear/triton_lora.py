"""LoRA updates for a mixed batch, in two launches whose grids depend only on the token count.

Tokens are not sorted. Each tile is multiplied by every adapter that occurs in it, with the other rows
masked, so the host builds no metadata and one CUDA graph serves every mix of adapters.
"""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear.lora_weights import MAX_FUSED_PROJECTIONS, LoraLayerWeights
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait

_MAX_SPLIT_K_ROWS = 256  # Up to this many rows, the tiles alone cannot occupy the GPU, so K is split.
_SPLIT_K = 8


def add_lora(x: torch.Tensor, lora: LoraLayerWeights, slots: torch.Tensor, y: torch.Tensor) -> None:
    assert x.is_contiguous() and y.is_contiguous()
    (rows, depth), (num_slots, _, rank), num_projections = x.shape, lora.lora_b.shape, len(lora.output_sizes)
    tile, splits = (16, _SPLIT_K) if rows <= _MAX_SPLIT_K_ROWS else (64, 1)
    padded_rank = max(triton.next_power_of_2(rank), 16)
    step = min(max(16384 // (padded_rank * x.itemsize), 16), 128)  # An adapter's tile takes at most 16 KiB.
    low_rank = x.new_empty(splits, rows, num_projections * rank, dtype=torch.float32)
    tiles, widths = (
        triton.cdiv(rows, tile),
        (*lora.output_sizes, *[0] * (MAX_FUSED_PROJECTIONS - num_projections)),
    )
    lora_shrink_kernel[(tiles, num_slots, num_projections * splits)](
        x, lora.lora_a, slots, low_rank, rows, lora.lora_a.stride(0), depth, num_projections, rank,
        padded_rank, splits, tile, step, num_warps=4, num_stages=3, **get_pdl_kwargs(),
    )  # fmt: skip
    lora_expand_kernel[(tiles, triton.cdiv(max(widths), step), num_projections)](
        low_rank, lora.lora_b, slots, y, rows, lora.lora_b.stride(0), *widths, num_projections, rank,
        padded_rank, splits, tile, step, num_warps=4 if padded_rank <= 64 else 8, num_stages=1,
        **get_pdl_kwargs(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def lora_shrink_kernel(
    x_ptr: tl.tensor,
    lora_a_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    low_rank_ptr: tl.tensor,
    num_rows: tl.tensor,
    slot_stride: tl.tensor,
    DEPTH: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    slot, projection, split = tl.program_id(1), tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    uses_slot = tl.load(slots_ptr + rows, rows < num_rows, -1) == slot
    if tl.max(uses_slot.to(tl.int32)) > 0:
        ranks = tl.arange(0, PADDED_RANK)[None, :]
        lora_a_ptrs = lora_a_ptr + slot.to(tl.int64) * slot_stride + (projection * RANK + ranks) * DEPTH
        sums = tl.zeros((TILE_ROWS, PADDED_RANK), tl.float32)
        for iteration in range((DEPTH + SPLITS * STEP - 1) // (SPLITS * STEP)):
            offsets = (iteration * SPLITS + split) * STEP + tl.arange(0, STEP)
            mask = offsets < DEPTH
            x = tl.load(
                x_ptr + rows[:, None] * DEPTH + offsets[None, :], uses_slot[:, None] & mask[None, :], 0.0
            )
            lora_a = tl.load(lora_a_ptrs + offsets[:, None], mask[:, None] & (ranks < RANK), 0.0)
            sums = tl.dot(x, lora_a, sums, input_precision="ieee")
        low_rank_ptrs = (
            low_rank_ptr + ((split * num_rows + rows[:, None]) * PROJECTIONS + projection) * RANK + ranks
        )
        tl.store(low_rank_ptrs, sums, uses_slot[:, None] & (ranks < RANK))


@triton.jit(do_not_specialize=["num_rows"])
def lora_expand_kernel(
    low_rank_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    y_ptr: tl.tensor,
    num_rows: tl.tensor,
    slot_stride: tl.tensor,
    OUTPUT_SIZE_0: tl.constexpr,
    OUTPUT_SIZE_1: tl.constexpr,
    OUTPUT_SIZE_2: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    projection = tl.program_id(2)
    first = (
        (projection > 0).to(tl.int32) * OUTPUT_SIZE_0
        + (projection > 1).to(tl.int32) * OUTPUT_SIZE_1
        + tl.program_id(1) * TILE_COLUMNS
    )
    end = (
        OUTPUT_SIZE_0
        + (projection > 0).to(tl.int32) * OUTPUT_SIZE_1
        + (projection > 1).to(tl.int32) * OUTPUT_SIZE_2
    )
    slots = tl.load(slots_ptr + rows, rows < num_rows, -1)
    slot = tl.max(slots)
    if (slot >= 0) & (first < end):
        has_adapter, ranks = slots[:, None] >= 0, tl.arange(0, PADDED_RANK)
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        low_rank = tl.zeros((TILE_ROWS, PADDED_RANK), tl.float32)
        for split in tl.static_range(SPLITS):
            low_rank_ptrs = (
                low_rank_ptr
                + ((split * num_rows + rows[:, None]) * PROJECTIONS + projection) * RANK
                + ranks[None, :]
            )
            low_rank += tl.load(low_rank_ptrs, has_adapter & (ranks[None, :] < RANK), 0.0)
        y_ptrs = y_ptr + rows[:, None] * (OUTPUT_SIZE_0 + OUTPUT_SIZE_1 + OUTPUT_SIZE_2) + columns
        y = tl.load(y_ptrs, has_adapter & (columns < end), 0.0).to(tl.float32)
        while slot >= 0:
            lora_b_ptrs = lora_b_ptr + slot.to(tl.int64) * slot_stride + columns * RANK + ranks[:, None]
            lora_b = tl.load(lora_b_ptrs, (columns < end) & (ranks[:, None] < RANK), 0.0)
            y = tl.dot(
                tl.where(slots[:, None] == slot, low_rank, 0.0).to(lora_b.dtype),
                lora_b,
                y,
                input_precision="ieee",
            )
            slot = tl.max(tl.where(slots < slot, slots, -1))
        tl.store(y_ptrs, y, has_adapter & (columns < end))
