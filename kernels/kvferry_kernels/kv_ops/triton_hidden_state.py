"""The Triton kernel of `hidden_state.copy_rows`."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.mla.triton_cache import load_rows, store_rows


def copy_rows(rows: torch.Tensor, cache: torch.Tensor, blocks: torch.Tensor, to_cache: bool) -> None:
    copy_rows_kernel[(len(rows),)](rows, cache, blocks, cache.stride(0), rows.shape[1], to_cache, num_warps=8)


@triton.jit
def copy_rows_kernel(
    rows_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TO_CACHE: tl.constexpr,
) -> None:
    block = tl.load(blocks_ptr + tl.program_id(0)).to(tl.int64)
    row, cached_row = rows_ptr + tl.program_id(0).to(tl.int64) * WIDTH, cache_ptr + block * BLOCK_STRIDE
    if block >= 0:
        if TO_CACHE:
            store_rows(cached_row, load_rows(row, WIDTH), True, WIDTH)
        else:
            store_rows(row, load_rows(cached_row, WIDTH), True, WIDTH)
