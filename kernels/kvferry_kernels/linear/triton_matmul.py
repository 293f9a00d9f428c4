"""A tiled matmul for up to a few hundred tokens, and for block-scaled weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear.scale_groups import FP8_GROUP_SIZE
from kvferry_kernels.linear.tensors import Activation, LinearTensors
from kvferry_kernels.linear.triton_activation import activation_factor
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_dependents, pdl_wait


class MatmulTileConfig(NamedTuple):
    rows: int
    columns: int  # rows of the weight
    depth_bytes: int  # bytes of each row per K step
    num_warps: int
    num_stages: int


def launch_matmul(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: LinearTensors,
    gate: Activation | None,
    out: torch.Tensor,
    add: bool,
    tile: MatmulTileConfig,
) -> torch.Tensor:
    (rows, depth), columns = x.shape, out.shape[1]
    width = tile.columns // (2 if gate else 1)
    step = FP8_GROUP_SIZE if weight.is_block_scaled else tile.depth_bytes // weight.data.itemsize
    # A block-scaled K step is shorter than the tile's, so more stages are needed to saturate memory.
    stages = (
        min(tile.num_stages * tile.depth_bytes // FP8_GROUP_SIZE, 12)
        if weight.is_block_scaled
        else tile.num_stages
    )
    matmul_kernel[(triton.cdiv(rows, tile.rows), triton.cdiv(columns, width))](
        x, x_scale, weight.data, weight.scale, weight.bias, out, rows, columns, depth, gate,
        weight.is_block_scaled, add, tile.rows, width, step, num_warps=tile.num_warps, num_stages=stages,
        **get_pdl_kwargs(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def matmul_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    first = tl.program_id(1) * TILE_COLUMNS
    w_rows = get_weight_rows(first, TILE_COLUMNS, COLUMNS, ACTIVATION)
    offsets = tl.arange(0, STEP)
    x_ptrs = x_ptr + rows * DEPTH + offsets[None, :]
    w_ptrs = w_ptr + w_rows[None, :].to(tl.int64) * DEPTH + offsets[:, None]
    mask = rows < num_rows
    pdl_wait(USE_PDL)

    y = tl.zeros((TILE_ROWS, w_rows.shape[0]), tl.float32)
    for k in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            x, w = tl.load(x_ptrs + k, mask, 0.0), tl.load(w_ptrs + k)
        else:
            x = tl.load(x_ptrs + k, mask & (offsets[None, :] < DEPTH - k), 0.0)
            w = tl.load(w_ptrs + k, offsets[:, None] < DEPTH - k, 0.0)
        if BLOCK_SCALED:
            y += tl.dot(x, w) * tl.load(w_scale_ptr + w_rows * triton.cdiv(DEPTH, STEP) + k // STEP)[None, :]
        else:
            y = tl.dot(x, w, y)
    # If launched earlier, the next matmul's programs would be concentrated on a few SMs.
    pdl_launch_dependents(USE_PDL)
    if x_scale_ptr is not None:
        y *= tl.load(x_scale_ptr + rows, mask)
    apply_epilogue(
        y,
        w_scale_ptr,
        bias_ptr,
        out_ptr,
        rows,
        num_rows,
        first,
        w_rows,
        COLUMNS,
        ACTIVATION,
        BLOCK_SCALED,
        ADD,
    )


@triton.jit
def get_weight_rows(
    first: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Return the weight rows for `COUNT` output columns. With `ACTIVATION`, gate and up rows alternate."""
    if ACTIVATION is not None:
        pairs = tl.arange(0, 2 * COUNT)
        rows = tl.minimum(first + pairs // 2, COLUMNS - 1) + pairs % 2 * COLUMNS
    else:
        rows = tl.minimum(first + tl.arange(0, COUNT), COLUMNS - 1)
    return rows


@triton.jit
def apply_epilogue(
    y: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    first: tl.tensor,
    w_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Apply the scale, bias and activation to the tile `y`, and store it or, with `ADD`, accumulate it."""
    if w_scale_ptr is not None and not BLOCK_SCALED:
        y *= tl.load(w_scale_ptr + w_rows)[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + w_rows)[None, :]
    if ACTIVATION is not None:
        gates, ups = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        y = gates * activation_factor(gates, ACTIVATION) * ups
    columns = first + tl.arange(0, y.shape[1])[None, :]
    out_ptrs, mask = out_ptr + rows * COLUMNS + columns, (rows < num_rows) & (columns < COLUMNS)
    if ADD:
        y += tl.load(out_ptrs, mask)
    tl.store(out_ptrs, y, mask)
