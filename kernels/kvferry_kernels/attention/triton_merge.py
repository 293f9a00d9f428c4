"""The kernel that merges each token's partial attention outputs by their log-sum-exp."""

# Kernels extend tuples, and Triton does not allow annotating them.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from kvferry_kernels.attention import tiling
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, pdl_launch_and_wait


def merge_attention_states(
    buffers: tiling.AttentionWorkspace, out: torch.Tensor, out_lse: torch.Tensor | None = None
) -> None:
    num_tokens, heads, dim = out.shape
    grid = heads, min(num_tokens, max(32 * get_num_sms() // heads, 1))
    merge_attention_states_kernel[grid](*buffers, out, out_lse, heads, dim, num_warps=1, **get_pdl_kwargs())


@triton.jit
def merge_attention_states_kernel(
    layout_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_lse_ptr: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge the partials, and reset both queues' job counters for the next layer."""
    merges = layout_ptr + tl.load(layout_ptr + tiling.MERGES_OFFSET)
    count = tl.load(layout_ptr + tiling.NUM_MERGES)
    head, channels = tl.program_id(0), tl.arange(0, triton.next_power_of_2(DIM))
    index = tl.program_id(1)
    token, first, end = _load_merge_entry(merges, index, count)
    pdl_launch_and_wait(USE_PDL)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(layout_ptr + tiling.WIDE_QUEUE + 2, 0)
        tl.store(layout_ptr + tiling.NARROW_QUEUE + 2, 0)

    while index < count:
        acc, row_max, row_sum = tl.zeros(channels.shape, tl.float32), -1e30, 0.0
        for start in range(first, end, 8):
            # Issue eight loads before using any, to overlap their latency.
            lses, values, new_row_max = (), (), row_max
            for i in tl.static_range(8):
                row = tl.minimum(start + i, end - 1) * HEADS + head
                lses += (tl.where(start + i < end, tl.load(lse_ptr + row), float("-inf")),)
                values += (tl.load(partials_ptr + row * DIM + channels, channels < DIM),)
                new_row_max = tl.maximum(new_row_max, lses[i])
            decay = tl.exp2(row_max - new_row_max)
            acc, row_sum, row_max = acc * decay, row_sum * decay, new_row_max
            for i in tl.static_range(8):
                weight = tl.exp2(lses[i] - row_max)
                acc, row_sum = acc + weight * values[i], row_sum + weight
        tl.store(
            out_ptr + (token * HEADS + head) * DIM + channels,
            acc / tl.maximum(row_sum, 1e-30),
            channels < DIM,
        )
        if out_lse_ptr is not None:
            tl.store(out_lse_ptr + token * HEADS + head, row_max + tl.log2(row_sum))
        index += tl.num_programs(1)
        token, first, end = _load_merge_entry(merges, index, count)


@triton.jit
def _load_merge_entry(merges: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return the token, its first partial and the end of its partials."""
    entry, mask = merges + 3 * index, index < count
    first = tl.load(entry + 1, mask, 0)
    return tl.load(entry, mask, 0), first, first + tl.load(entry + 2, mask, 0)
