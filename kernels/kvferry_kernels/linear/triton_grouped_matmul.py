"""A tiled matmul of each expert with its assigned tokens, or of one matrix with all tokens.

The weight is the left operand. Tensor cores need 64 rows on the left but only 8 on the right, and an expert
often has few tokens. Also, only the left operand can be in registers, where a weight is upcast.
"""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear import scale_groups, triton_fp4
from kvferry_kernels.linear.expert_indices import ExpertAssignments
from kvferry_kernels.linear.scale_groups import FP8_GROUP_SIZE
from kvferry_kernels.linear.tensors import Activation, LinearTensors
from kvferry_kernels.linear.triton_matmul import MatmulTileConfig, apply_epilogue, get_weight_rows
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, is_hopper, pdl_launch_dependents, pdl_wait

_SMALL_WEIGHT_ROWS, _LARGE_WEIGHT_ROWS = 1024, 8192
# The largest step that is compiled at start-up must use the same kernels as all larger steps.
_LARGE_BATCH_TOKENS = 2048


def launch_grouped_matmul(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: LinearTensors,
    gate: Activation | None,
    out: torch.Tensor,
    add: bool = False,
    assignments: ExpertAssignments | None = None,
) -> torch.Tensor:
    """Launch the kernel. With `assignments`, `out` has a row per pair, as has `x` unless `gate` is set."""
    (rows, columns), depth = out.shape, x.shape[1]
    num_experts, num_tokens = assignments.pairs.shape if assignments else (1, rows)
    # A matrix with few rows, such as a router, is distributed over the SMs by token.
    typical_rows = (
        assignments.mean_count
        if assignments
        else rows * min(columns, _LARGE_WEIGHT_ROWS) // _LARGE_WEIGHT_ROWS
    )
    tile = choose_tile_config(rows if num_tokens >= _LARGE_BATCH_TOKENS else typical_rows, weight, x.dtype)
    width = tile.columns // (2 if gate else 1)
    step = FP8_GROUP_SIZE if weight.is_block_scaled else tile.depth_bytes // x.itemsize
    # Each expert's last tile may be nearly empty.
    tiles = triton.cdiv(rows, tile.rows) + min(num_experts, rows) - 1
    pairs, counts, top_k = assignments[:3] if assignments else (None, None, 1)
    grouped_matmul_kernel[(triton.cdiv(columns, width), tiles)](
        x, x_scale, weight.data, weight.scale, weight.fp4_scale, weight.bias, pairs, counts, out, num_tokens,
        rows, num_experts, triton.next_power_of_2(num_experts), top_k if gate else 1, columns, depth, gate,
        weight.is_block_scaled, add, tile.rows, width, step, num_warps=tile.num_warps,
        num_stages=tile.num_stages, **get_pdl_kwargs(),
    )  # fmt: skip
    return out


def choose_tile_config(rows: int, weight: LinearTensors, dtype: torch.dtype) -> MatmulTileConfig:
    """Return the tile for about `rows` tokens per matrix. Hopper's were measured on an H100 in FP8."""
    if dtype == torch.float32:
        return MatmulTileConfig(16, 64, 128, 4, 2)
    if is_hopper():  # Other GPUs have too little shared memory.
        if rows <= 8 and len(weight.data) <= _SMALL_WEIGHT_ROWS:
            return MatmulTileConfig(16, 64, 512, 4, 4)
        if rows <= 24 and weight.is_block_scaled:  # Its K steps are short.
            return MatmulTileConfig(16 if rows <= 8 else 32, 64, 128, 4, 8)
        # Such a weight has enough of these large tiles to occupy the GPU.
        if len(weight.data) > 2 * _LARGE_WEIGHT_ROWS and not weight.is_block_scaled:
            if rows <= 8:
                return MatmulTileConfig(16, 128, 256, 4, 3)
            return MatmulTileConfig(32 if rows <= 40 else 64 if rows <= 96 else 128, 256, 128, 8, 3)
    return (
        MatmulTileConfig(16 if rows <= 8 else 32, 64, 256, 4, 4)
        if rows <= 24
        else MatmulTileConfig(64, 128, 128, 4, 3)
    )


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def grouped_matmul_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    fp4_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    PADDED_NUM_EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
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
    PRECISION: tl.constexpr = "ieee" if x_ptr.dtype.element_ty == tl.float32 else "tf32"
    first, tile = tl.program_id(0) * TILE_COLUMNS, tl.program_id(1)
    w_rows = get_weight_rows(first, TILE_COLUMNS, COLUMNS, ACTIVATION).to(tl.int64)
    pdl_wait(USE_PDL)
    if pairs_ptr is None:
        rows = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    else:
        experts = tl.arange(0, PADDED_NUM_EXPERTS)
        tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < NUM_EXPERTS, 0), TILE_ROWS)
        earlier = tl.cumsum(tiles) <= tile
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= NUM_EXPERTS:
            return
        indices = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        rows = tl.load(
            pairs_ptr + expert * num_tokens + indices, indices < tl.load(counts_ptr + expert), num_rows
        )
        w_rows += expert * (COLUMNS if ACTIVATION is None else 2 * COLUMNS)
    x_rows = tl.where(rows < num_rows, rows // FAN_OUT, 0).to(tl.int64)

    y = tl.zeros((w_rows.shape[0], TILE_ROWS), tl.float32)
    for k in range(0, tl.cdiv(DEPTH, STEP)):
        x = _load_tile(x_ptr, x_rows, k, DEPTH, STEP).T
        if fp4_scale_ptr is None:
            w = _load_tile(w_ptr, w_rows, k, DEPTH, STEP).to(x.dtype)
        else:
            codes = _load_tile(w_ptr, w_rows, k, DEPTH // 2, STEP // 2)
            scales = _load_tile(
                fp4_scale_ptr,
                w_rows,
                k,
                DEPTH // scale_groups.FP4_GROUP_SIZE,
                STEP // scale_groups.FP4_GROUP_SIZE,
            )
            codes = codes.reshape(scales.shape[0], scales.shape[1], scale_groups.FP4_GROUP_SIZE // 2)
            w = triton_fp4.unpack_fp4(codes, scales[:, :, None]).reshape(scales.shape[0], STEP).to(x.dtype)
        if BLOCK_SCALED:
            scale = tl.load(w_scale_ptr + w_rows * tl.cdiv(DEPTH, STEP) + k)
            y += tl.dot(w, x, input_precision=PRECISION) * scale[:, None]
        else:
            y = tl.dot(w, x, y, input_precision=PRECISION)
    pdl_launch_dependents(USE_PDL)
    if fp4_scale_ptr is not None:
        y *= triton_fp4.UNPACK_SCALE
    if x_scale_ptr is not None:
        y *= tl.load(x_scale_ptr + x_rows)[None, :]
    rows = rows.to(tl.int64)[:, None]
    apply_epilogue(
        y.T,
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
def _load_tile(
    ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    offsets = k * STEP + tl.arange(0, STEP)[None, :]
    ptrs = ptr + rows[:, None] * DEPTH + offsets
    return tl.load(ptrs) if DEPTH % STEP == 0 else tl.load(ptrs, offsets < DEPTH, 0.0)
