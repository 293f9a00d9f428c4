"""The gated delta rule for long spans, as matrix multiplications.

Within a chunk, token i's state update is beta_i times the state's prediction error for v_i, which depends on
the earlier updates through a triangular system. `chunk_solve_kernel` inverts the systems of all chunks in
parallel. `chunk_scan_kernel` then scans each span, with five dots per chunk.
"""

import torch
import triton
import triton.language as tl

from kvferry_kernels.gated_delta import triton_layout
from kvferry_kernels.gated_delta.common import GatedDeltaShape
from kvferry_kernels.triton_utils.launch import (
    get_num_sms,
    get_pdl_kwargs,
    get_shared_memory_limit,
    pdl_launch_and_wait,
)

# Shared memory to require for three stages of `chunk_scan_kernel`. With heads of 128 channels they use
# 113 to 147 KiB, depending on the architecture, and two stages use 65 KiB.
_THREE_STAGE_BYTES = 160 << 10


def chunked_delta_rule(
    conv_out: torch.Tensor,
    gates: torch.Tensor,
    out: torch.Tensor,
    cache: torch.Tensor,
    layout: torch.Tensor,
    shape: GatedDeltaShape,
) -> None:
    heads, max_spans = shape.num_value_heads, len(out) // (triton_layout.MAX_RECURRENT_TOKENS + 1)
    chunk = triton_layout.get_chunk_size(conv_out.dtype)
    matrices = conv_out.new_empty(len(out), heads, 2, chunk)
    chunk_solve_kernel[(heads, min(max_spans, triton.cdiv(8 * get_num_sms(), heads)))](
        conv_out, gates, matrices, layout, *shape[:4], chunk, num_warps=4, num_stages=1, **get_pdl_kwargs()
    )  # fmt: skip
    rows = min(shape.value_dim, 64)
    tiles = shape.value_dim // rows
    chunk_scan_kernel[(tiles, heads, min(max_spans, triton.cdiv(2 * get_num_sms(), tiles * heads)))](
        conv_out, gates, matrices, out, cache, layout, *cache.stride()[:2], *shape[:4], rows, chunk,
        num_warps=4, num_stages=_choose_stage_count(conv_out.dtype), **get_pdl_kwargs(),
    )  # fmt: skip


def _choose_stage_count(dtype: torch.dtype) -> int:
    """Return the software pipeline depth of `chunk_scan_kernel`. A stage buffers one chunk's operands."""
    if dtype.itemsize > 2:
        return 1
    return 3 if get_shared_memory_limit() >= _THREE_STAGE_BYTES else 2


@triton.jit
def chunk_solve_kernel(
    conv_out_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write two square matrices per chunk, which map errors to deltas and deltas to outputs.

    Each log decay in `gates` is replaced by the cumulative sum since the start of its chunk.
    """
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    # The inverse's entries are at most about 1, so float16 holds them, with three more bits than bfloat16.
    SOLVE_DTYPE: tl.constexpr = tl.float32 if conv_out_ptr.dtype.element_ty == tl.float32 else tl.float16
    head, offsets = tl.program_id(0), tl.arange(0, CHUNK)
    i, j = offsets[:, None], offsets[None, :]
    chunks, count = (
        layout_ptr + tl.load(layout_ptr + triton_layout.CHUNKS),
        tl.load(layout_ptr + triton_layout.CHUNKS + 1),
    )
    pdl_launch_and_wait(USE_PDL)
    for chunk in range(tl.program_id(1), count, tl.num_programs(1)):
        tokens = tl.load(chunks + 2 * chunk) + offsets
        mask, jobs = tokens < tl.load(chunks + 2 * chunk + 1), tokens * (HEADS * GROUP) + head
        ptrs = (
            conv_out_ptr
            + ((tokens * HEADS + head // GROUP) * CHANNELS)[:, None]
            + tl.arange(0, KEY_DIM)[None, :]
        )
        q, k = tl.load(ptrs, mask[:, None], 0.0), tl.load(ptrs + KEY_DIM, mask[:, None], 0.0)
        cumulative_log_decay = tl.cumsum(tl.load(gates_ptr + 2 * jobs, mask, 0.0), 0)
        beta = tl.load(gates_ptr + 2 * jobs + 1, mask, 0.0)
        pairwise_decay = tl.exp(
            tl.where(i >= j, cumulative_log_decay[:, None] - cumulative_log_decay[None, :], float("-inf"))
        )
        matrices = matrices_ptr + (jobs * (2 * CHUNK))[:, None] + j
        tl.store(matrices + CHUNK, tl.dot(q, k.T, input_precision="ieee") * pairwise_decay, mask[:, None])
        system = (tl.dot(k, k.T, input_precision="ieee") * pairwise_decay * beta[:, None]).to(SOLVE_DTYPE)

        # Double the size of the inverted diagonal blocks at each level. A power series would need as many
        # dots, but it cancels catastrophically when keys repeat.
        inverse = (tl.where(i == j, 1.0, 0.0) - tl.where((i > j) & (i ^ j == 1), system, 0.0)).to(SOLVE_DTYPE)
        for level in tl.static_range(1, CHUNK.bit_length() - 1):
            off_diagonal = tl.where((i > j) & ((i ^ j) >> level == 1), system, 0.0).to(SOLVE_DTYPE)
            left = tl.dot(inverse, off_diagonal, input_precision="ieee").to(SOLVE_DTYPE)
            inverse -= tl.dot(left, inverse, input_precision="ieee").to(SOLVE_DTYPE)
        tl.store(matrices, inverse * beta[None, :], mask[:, None])
        tl.store(gates_ptr + 2 * jobs, cumulative_log_decay, mask)


@triton.jit
def chunk_scan_kernel(
    conv_out_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Rows are value channels throughout, so each dot's left operand is already in registers."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    DTYPE: tl.constexpr = conv_out_ptr.dtype.element_ty
    head, offsets, keys = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
    values = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = head % GROUP * VALUE_DIM + values
    tile = head // GROUP * WORDS + rows * KEY_DIM + keys
    spans, count = (
        layout_ptr + tl.load(layout_ptr + triton_layout.LONG_SPANS),
        tl.load(layout_ptr + triton_layout.LONG_SPANS + 1),
    )
    chunks = layout_ptr + triton_layout.HEADER_INTS
    pdl_launch_and_wait(USE_PDL)
    for span in range(tl.program_id(2), count, tl.num_programs(2)):
        first, end = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
        source = tl.load(chunks + first * triton_layout.SEQUENCE_CHUNK_INTS + triton_layout.SOURCE_BLOCK).to(
            tl.int64
        )
        state = tl.zeros((ROWS, KEY_DIM), tl.float32)
        if source >= 0:
            state = tl.load(cache_ptr + source * BLOCK_STRIDE + tile)
        while first < end:
            stop = tl.load(chunks + first * triton_layout.SEQUENCE_CHUNK_INTS + triton_layout.STOP)
            target = tl.load(
                chunks + first * triton_layout.SEQUENCE_CHUNK_INTS + triton_layout.TARGET_BLOCK
            ).to(tl.int64)
            for start in range(first, stop, CHUNK):
                tokens = start + offsets
                mask, jobs = tokens < stop, tokens * (HEADS * GROUP) + head
                ptrs = conv_out_ptr + (tokens * HEADS + head // GROUP) * CHANNELS
                q = tl.load(ptrs[:, None] + keys, mask[:, None], 0.0)
                k = tl.load(ptrs[:, None] + KEY_DIM + keys, mask[:, None], 0.0)
                v = tl.load(ptrs[None, :] + 2 * KEY_DIM + rows, mask[None, :], 0.0)
                matrices = matrices_ptr + (jobs * (2 * CHUNK))[:, None] + offsets[None, :]
                errors_to_deltas = tl.load(matrices, mask[:, None], 0.0)
                deltas_to_outputs = tl.load(matrices + CHUNK, mask[:, None], 0.0)
                cumulative_log_decay = tl.load(
                    gates_ptr + 2 * (tl.minimum(tokens, stop - 1) * (HEADS * GROUP) + head)
                )
                chunk_log_decay = tl.load(
                    gates_ptr + 2 * ((tl.minimum(start + CHUNK, stop) - 1) * (HEADS * GROUP) + head)
                )

                rounded_state, decay = state.to(DTYPE), tl.exp(cumulative_log_decay)[None, :]
                errors = v - decay * tl.dot(rounded_state, k.T, input_precision="ieee")
                results = decay * tl.dot(rounded_state, q.T, input_precision="ieee")
                deltas = tl.dot(errors.to(DTYPE), errors_to_deltas.T, input_precision="ieee")
                results = tl.dot(deltas.to(DTYPE), deltas_to_outputs.T, results, input_precision="ieee")
                tl.store(out_ptr + jobs[None, :] * VALUE_DIM + values, results * KEY_DIM**-0.5, mask[None, :])
                decayed_deltas = (deltas * tl.exp(chunk_log_decay - cumulative_log_decay)[None, :]).to(DTYPE)
                state = tl.dot(decayed_deltas, k, state * tl.exp(chunk_log_decay), input_precision="ieee")
            if target >= 0:
                tl.store(cache_ptr + target * BLOCK_STRIDE + tile, state)
            first = stop
