"""The state update: token by token for short spans, and in chunks for long spans.

A program keeps a tile of one value head's state in registers for a whole span. `conv_out` is
[token, key head, query | key | values], and `gates` is [token, value head, log decay | beta].
"""

import torch
import triton
import triton.language as tl

from kvferry_kernels.gated_delta import triton_chunked, triton_layout
from kvferry_kernels.gated_delta.common import GatedDeltaShape
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, pdl_launch_and_wait

_TILE_ROWS = 8  # One warp per program, so no row reduction goes through shared memory.


def apply_delta_rule(
    conv_out: torch.Tensor,
    gates: torch.Tensor,
    out: torch.Tensor,
    cache: torch.Tensor,
    layout: torch.Tensor,
    shape: GatedDeltaShape,
) -> None:
    tiles = shape.value_dim // _TILE_ROWS
    spans = min(len(out), triton.cdiv(256 * get_num_sms(), tiles * shape.num_value_heads))
    recurrent_delta_rule_kernel[(tiles, shape.num_value_heads, spans)](
        conv_out, gates, out, cache, layout, *cache.stride()[:2], *shape[:4], _TILE_ROWS, num_warps=1,
        **get_pdl_kwargs(),
    )  # fmt: skip
    if len(out) > triton_layout.MAX_RECURRENT_TOKENS:
        triton_chunked.chunked_delta_rule(conv_out, gates, out, cache, layout, shape)


@triton.jit
def recurrent_delta_rule_kernel(
    conv_out_ptr: tl.tensor,
    gates_ptr: tl.tensor,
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
    USE_PDL: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    head = tl.program_id(1)
    values = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    keys = tl.arange(0, KEY_DIM)[None, :]
    rows = head % GROUP * VALUE_DIM + values
    tile = cache_ptr + head // GROUP * WORDS + rows * KEY_DIM + keys
    spans, count = (
        layout_ptr + tl.load(layout_ptr + triton_layout.SHORT_SPANS),
        tl.load(layout_ptr + triton_layout.SHORT_SPANS + 1),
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
            state = tl.load(tile + source * BLOCK_STRIDE)
        for token in range(first, end):
            ptrs = conv_out_ptr + (token * HEADS + head // GROUP) * CHANNELS
            q, k = tl.load(ptrs + keys).to(tl.float32), tl.load(ptrs + KEY_DIM + keys).to(tl.float32)
            v = tl.load(ptrs + 2 * KEY_DIM + rows).to(tl.float32)
            job = token * (HEADS * GROUP) + head
            log_decay, beta = tl.load(gates_ptr + 2 * job), tl.load(gates_ptr + 2 * job + 1)
            chunk = chunks + token * triton_layout.SEQUENCE_CHUNK_INTS
            stop, target = (
                tl.load(chunk + triton_layout.STOP),
                tl.load(chunk + triton_layout.TARGET_BLOCK).to(tl.int64),
            )
            state *= tl.exp(log_decay)
            state += beta * (v - tl.sum(state * k, 1, keep_dims=True)) * k
            if (stop == token + 1) & (target >= 0):
                tl.store(tile + target * BLOCK_STRIDE, state)
            result = tl.sum(state * q, 1, keep_dims=True) * KEY_DIM**-0.5
            tl.store(out_ptr + job * VALUE_DIM + values, result)
