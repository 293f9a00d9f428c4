"""A float32 matmul with a weight that is exact in bfloat16, which halves the bytes read.

A panel has one output per lane of a wide vector. Its layout is [input pair, output, 2].
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch.nn import functional

from kvferry_kernels.linear.numba_matvec import get_norm_arguments, rms_norm
from kvferry_kernels.linear.tensors import LinearTensors, NormWeight
from kvferry_kernels.numba_utils import launch, simd
from kvferry_kernels.numba_utils.launch import ThreadScratch, get_address, jit_kernel, jit_parallel_kernel
from kvferry_kernels.numba_utils.simd import FULL_TILE, LANES, TILE_ROWS, WIDE

_PANEL_WIDTH = len(WIDE) * LANES
_PANEL_ROW_BYTES = 4 * _PANEL_WIDTH
_BLOCK_BYTES = 256 << 10  # Inputs are processed in blocks of this size, which stay in the L2 cache.
_F32 = np.float32(0)


def pack_panels(data: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(data, (0, 0, 0, -len(data) % _PANEL_WIDTH))
    # torch transposes int32 pairs much faster than bfloat16 elements.
    pairs = padded.view(-1, _PANEL_WIDTH, data.shape[1]).view(torch.int32)
    return pairs.transpose(1, 2).contiguous()[..., None].view(data.dtype)


def matmul(
    x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
) -> torch.Tensor:
    (num_tokens, columns), rows = x.shape, weight.data.shape[0]
    out = x.new_empty(num_tokens, rows) if add_to is None else add_to
    block_tokens = min(max(_BLOCK_BYTES // (4 * columns) // TILE_ROWS, 4) * TILE_ROWS, max(num_tokens, 1))
    _matmul_kernel(
        x.data_ptr(),
        *get_norm_arguments(norm),
        get_address(weight.packed),
        get_address(weight.bias),
        out.data_ptr(),
        num_tokens,
        rows,
        columns,
        add_to is not None,
        block_tokens,
        launch.prepare_threads(TILE_ROWS * _PANEL_ROW_BYTES + 4 * block_tokens * columns),
    )
    return out


@jit_parallel_kernel
def _matmul_kernel(
    x: int,
    norm_weight: int,
    eps: float,
    panels: int,
    bias: int,
    out: int,
    num_tokens: int,
    rows: int,
    columns: int,
    add: bool,
    block_tokens: int,
    thread_scratch: ThreadScratch,
) -> None:
    num_threads, scratch, stride = thread_scratch
    num_panels = (rows + _PANEL_WIDTH - 1) // _PANEL_WIDTH
    for thread in prange(num_threads):
        first, last = (
            num_panels * np.int64(thread) // num_threads,
            num_panels * (np.int64(thread) + 1) // num_threads,
        )
        sums = scratch + np.int64(thread) * stride
        _multiply_panels(
            x,
            norm_weight,
            eps,
            panels,
            bias,
            out,
            num_tokens,
            rows,
            columns,
            add,
            block_tokens,
            first,
            last,
            sums,
        )


@jit_kernel
def _multiply_panels(
    x: int,
    norm_weight: int,
    eps: float,
    panels: int,
    bias: int,
    out: int,
    num_tokens: int,
    rows: int,
    columns: int,
    add: bool,
    block_tokens: int,
    first: int,
    last: int,
    sums: int,
) -> None:
    row_bytes, normed = 4 * columns, sums + TILE_ROWS * _PANEL_ROW_BYTES
    for start in range(0, num_tokens, block_tokens):
        inputs, size = x + start * row_bytes, min(block_tokens, num_tokens - start)
        if norm_weight:
            for offset in range(0, size * row_bytes, row_bytes):
                rms_norm(normed + offset, inputs + offset, norm_weight, columns, eps, _F32)
            inputs = normed
        for panel in range(first, last):
            weights, row, token = panels + panel * (columns // 2) * _PANEL_ROW_BYTES, panel * _PANEL_WIDTH, 0
            while token < size:
                offset = inputs + token * row_bytes
                if size - token >= TILE_ROWS:
                    height = _compute_tile(sums, offset, weights, columns, FULL_TILE)
                elif size - token >= 2:
                    height = _compute_tile(sums, offset, weights, columns, (0, 0))
                else:
                    height = _compute_tile(sums, offset, weights, columns, (0,))
                for i in range(height):
                    target = out + 4 * ((start + token + i) * rows + row)
                    _apply_epilogue(
                        target,
                        sums + i * _PANEL_ROW_BYTES,
                        bias and bias + 4 * row,
                        add,
                        min(_PANEL_WIDTH, rows - row),
                    )
                token += height


@jit_kernel
def _compute_tile(sums: int, x: int, panel: int, columns: int, height: Any) -> int:
    tile = simd.zero_tile(height, WIDE)
    for pair in range(columns // 2):
        for line in range(0, _PANEL_ROW_BYTES, 64):
            simd.prefetch(panel + pair * _PANEL_ROW_BYTES + line + simd.PREFETCH_DISTANCE_BYTES)
        even, odd = simd.unpack_bf16(simd.load(panel + pair * _PANEL_ROW_BYTES, WIDE))
        tile = simd.mac_rows(tile, x + 8 * pair, 4 * columns, even, _F32)
        tile = simd.mac_rows(tile, x + 8 * pair + 4, 4 * columns, odd, _F32)
    for i in range(len(height)):
        simd.store(sums + i * _PANEL_ROW_BYTES, tile[i])
    return len(height)


@jit_kernel
def _apply_epilogue(target: int, sums: int, bias: int, add: bool, count: int) -> None:
    for i in range(count):
        y = simd.load_scalar(sums, i, _F32) + (simd.load_scalar(bias, i, _F32) if bias else _F32)
        simd.store_scalar(target, i, _F32, y + simd.load_scalar(target, i, _F32) if add else y)
