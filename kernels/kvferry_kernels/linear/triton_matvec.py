"""Matrix-vector products for a few tokens, with one matrix or with each token's selected experts.

They are memory-bound. A program loads its few weight rows completely, before the PDL wait where possible,
so memory stays busy across kernels. The RMSNorm is fused. Each thread loads vectors of 16 bytes or 16
values, each with its own address and scale, so a row can span all of a token's experts and their sum needs
no second pass.
"""

# mypy: disable-error-code="var-annotated, assignment"

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear import scale_groups, triton_fp4
from kvferry_kernels.linear.expert_indices import TopKOutput
from kvferry_kernels.linear.tensors import Activation, LinearTensors, NormWeight
from kvferry_kernels.linear.triton_matmul import apply_epilogue, get_weight_rows
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait, pdl_wait

_VECTORS_PER_WARP = 512  # 16 per thread, which take a quarter of its registers
_MAX_REREAD_BYTES = 20 << 20


def is_faster_than_matmul(num_tokens: int, weight: LinearTensors) -> bool:
    """Each token reads the whole weight, which beats a tiled matmul while the L2 cache serves the rereads."""
    return num_tokens == 1 or num_tokens * weight.data.nbytes <= _MAX_REREAD_BYTES


def launch_matvec(
    x: torch.Tensor,
    weight: LinearTensors,
    norm: NormWeight | None,
    gate: Activation | None,
    out: torch.Tensor,
    add: bool = False,
    topk: TopKOutput | None = None,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """Launch the kernel. With `topk` and `gate`, map tokens to pairs; with only `topk`, sum pairs per token.

    The second form reads `topk` before its PDL wait, so it must directly follow the first.
    """
    columns, depth = out.shape[1], x.shape[1]
    top_k = topk.expert_ids.shape[1] if topk else 1
    fan_out, fan_in = (top_k, 1) if gate else (1, top_k)
    vector_size = 16 // weight.data.itemsize
    num_vectors = fan_in * triton.cdiv(depth, vector_size)
    height, warps = choose_launch_config(num_vectors, bool(norm))
    tile = height // 2 if gate else height
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    expert_ids, weights, shared_weights = topk or (None, None, None)
    matvec_kernel[(triton.cdiv(columns, tile), len(out))](
        x, norm_weight, weight.data, weight.scale, weight.fp4_scale, weight.bias, expert_ids,
        None if gate else weights, shared, shared_weights, out, eps, fan_out, fan_in, columns, depth, gate,
        weight.is_block_scaled, add, tile, height, vector_size, 32 * warps,
        triton.cdiv(num_vectors, 32 * warps), num_warps=warps, **get_pdl_kwargs(),
    )  # fmt: skip
    return out


def choose_launch_config(num_vectors: int, has_norm: bool) -> tuple[int, int]:
    """Return a program's weight row count and warp count, for rows of `num_vectors` vectors."""
    height = 8 if num_vectors <= 128 else 4 if num_vectors <= 1024 or has_norm else 2
    return height, min(
        max(triton.next_power_of_2(triton.cdiv(height * num_vectors, _VECTORS_PER_WARP)), 4), 16
    )


@triton.jit
def matvec_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    fp4_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    expert_ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    shared_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    ADD: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    THREADS: tl.constexpr,
    STEPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first, out_row = tl.program_id(0) * TILE_COLUMNS, tl.program_id(1)
    norm_weights = ()  # loaded early, unless they would displace the weights from registers
    if norm_weight_ptr is not None and STEPS * VECTOR_SIZE <= 32 and THREADS <= 256:
        for step in tl.static_range(STEPS):
            _, channels, mask, _ = _get_indices(
                None, out_row, step, FAN_OUT, FAN_IN, DEPTH, VECTOR_SIZE, THREADS
            )
            norm_weights += (
                _load_input(
                    norm_weight_ptr, 0, channels, mask, DEPTH, VECTOR_SIZE, fp4_scale_ptr is not None
                ),
            )
    if expert_ids_ptr is not None and ACTIVATION is not None:
        pdl_wait(USE_PDL)  # This also delays the next kernel until the experts are selected.

    indices = ()  # per step: the rows of x, first channels, mask and experts of its vectors
    for step in tl.static_range(STEPS):
        indices += (
            _get_indices(expert_ids_ptr, out_row, step, FAN_OUT, FAN_IN, DEPTH, VECTOR_SIZE, THREADS),
        )
    loaded_weights = ()
    for step in tl.static_range(STEPS):
        _, channels, mask, expert = indices[step]
        for i in tl.static_range(HEIGHT):
            if ACTIVATION is None:
                row = expert * COLUMNS + tl.minimum(first + i, COLUMNS - 1)
            else:
                row = (2 * expert + i % 2) * COLUMNS + tl.minimum(first + i // 2, COLUMNS - 1)
            loaded_weights += (
                _load_weights(
                    w_ptr, w_scale_ptr, fp4_scale_ptr, row, channels, mask, DEPTH, VECTOR_SIZE, BLOCK_SCALED
                ),
            )
    pdl_launch_and_wait(USE_PDL)  # Even if this is the second wait, it stops ptxas from delaying the loads.

    w_rows = get_weight_rows(first, TILE_COLUMNS, COLUMNS, ACTIVATION)
    # Load the residual early. `apply_epilogue` would stall on this load.
    residual = tl.load(out_ptr + out_row * COLUMNS + w_rows) if ADD else 0.0
    squares = tl.zeros((THREADS,), tl.float32)
    sums = (squares,) * HEIGHT
    for step in tl.static_range(STEPS):
        x_row, channels, mask, _ = indices[step]
        x = _load_input(x_ptr, x_row, channels, mask, DEPTH, VECTOR_SIZE, fp4_scale_ptr is not None)
        if norm_weight_ptr is not None:
            squares += tl.sum(x * x, 1)
            if len(norm_weights):
                x *= norm_weights[step]
            else:
                x *= _load_input(
                    norm_weight_ptr, 0, channels, mask, DEPTH, VECTOR_SIZE, fp4_scale_ptr is not None
                )
        routing_weight = 1.0 if weights_ptr is None else tl.load(weights_ptr + x_row)
        new_sums = ()
        for i in tl.static_range(HEIGHT):
            w, scale, fp4_scale = loaded_weights[step * HEIGHT + i]
            if fp4_scale_ptr is not None:
                w, scale = triton_fp4.unpack_fp4(w, fp4_scale[:, None]), scale * triton_fp4.UNPACK_SCALE
            new_sums += (sums[i] + tl.sum(x * w.to(tl.float32), 1) * (scale * routing_weight),)
        sums = new_sums
    y = tl.sum(_stack(sums).reshape(THREADS, HEIGHT), 0)
    if norm_weight_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / DEPTH + eps)
    y += residual
    if shared_ptr is not None:
        y += load_shared_expert_output(shared_ptr, shared_weights_ptr, out_row, w_rows, COLUMNS)
    rows = out_row + tl.zeros((1, 1), tl.int32)
    apply_epilogue(
        y[None, :],
        None,
        bias_ptr,
        out_ptr,
        rows,
        out_row + 1,
        first,
        w_rows,
        COLUMNS,
        ACTIVATION,
        False,
        False,
    )


@triton.jit
def load_shared_expert_output(
    shared_ptr: tl.tensor, weights_ptr: tl.tensor, token: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    y = tl.load(shared_ptr + token * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
    return y if weights_ptr is None else y * tl.load(weights_ptr + token)


@triton.jit
def _get_indices(
    expert_ids_ptr: tl.tensor,
    out_row: tl.tensor,
    step: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tuple:
    NUM_VECTORS: tl.constexpr = (DEPTH + VECTOR_SIZE - 1) // VECTOR_SIZE
    vectors = step * THREADS + tl.arange(0, THREADS)
    mask = vectors < FAN_IN * NUM_VECTORS
    if FAN_IN == 1:
        pair, x_row = out_row, out_row // FAN_OUT
    else:
        pair = out_row * FAN_IN + tl.minimum(vectors // NUM_VECTORS, FAN_IN - 1)
        x_row, vectors = pair, vectors % NUM_VECTORS
    if expert_ids_ptr is None:
        expert = 0
    else:
        # The L1 cache may still hold stale lines.
        expert = tl.load(expert_ids_ptr + pair, cache_modifier=".cg")
        mask &= tl.broadcast_to(expert, mask.shape) >= 0
    return x_row, vectors * VECTOR_SIZE, mask, tl.maximum(expert, 0)


@triton.jit
def _load_weights(
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    fp4_scale_ptr: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    DEPTH: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
) -> tl.tuple:
    row = row.to(tl.int64)
    if fp4_scale_ptr is None:
        w, fp4_scale = _load_vectors(w_ptr, row, channels, mask, DEPTH, VECTOR_SIZE, "evict_first"), 1.0
    else:
        w = _load_vectors(w_ptr, row, channels // 2, mask, DEPTH // 2, VECTOR_SIZE // 2, "evict_first")
        fp4_scale = tl.load(fp4_scale_ptr + row * (DEPTH // VECTOR_SIZE) + channels // VECTOR_SIZE, mask, 0.0)
    if BLOCK_SCALED:
        scale_ptrs = (
            w_scale_ptr
            + row * tl.cdiv(DEPTH, scale_groups.FP8_GROUP_SIZE)
            + channels // scale_groups.FP8_GROUP_SIZE
        )
        scale = tl.load(scale_ptrs, mask, 0.0)
    else:
        scale = 1.0 if w_scale_ptr is None else tl.load(w_scale_ptr + row)
    return w, scale, fp4_scale


@triton.jit
def _load_input(
    ptr: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    DEPTH: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    IN_HALVES: tl.constexpr,
) -> tl.tensor:
    """Load inputs in the shape of the weight's bytes; otherwise Triton splits a vector across threads."""
    if IN_HALVES:
        low = _load_vectors(ptr, row, channels, mask, DEPTH, VECTOR_SIZE // 2, "")
        high = _load_vectors(ptr, row, channels + VECTOR_SIZE // 2, mask, DEPTH, VECTOR_SIZE // 2, "")
        values = tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], VECTOR_SIZE)
    else:
        values = _load_vectors(ptr, row, channels, mask, DEPTH, VECTOR_SIZE, "")
    return values.to(tl.float32)


@triton.jit
def _load_vectors(
    ptr: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    DEPTH: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    offsets, element_mask = tl.arange(0, VECTOR_SIZE)[None, :], mask[:, None]
    starts = row * DEPTH + channels
    if DEPTH % VECTOR_SIZE == 0:
        starts = tl.multiple_of(starts, VECTOR_SIZE)
    else:
        element_mask &= channels[:, None] + offsets < DEPTH
    return tl.load(ptr + starts[:, None] + offsets, element_mask, 0.0, eviction_policy=EVICTION)


@triton.jit
def _stack(tensors: tl.tuple) -> tl.tensor:
    """Stack `tensors` along new trailing dimensions of size 2, within each thread."""
    if len(tensors) == 1:
        return tensors[0]
    else:
        joined = ()
        for i in tl.static_range(len(tensors) // 2):
            joined += (tl.join(tensors[i], tensors[i + len(tensors) // 2]),)
        return _stack(joined)
