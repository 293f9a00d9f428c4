"""The GPU back end of the gated delta rule, and its per-token kernels.

`causal_conv1d_kernel` only reads the convolution state and `gated_norm_and_conv_state_kernel` writes it,
because the first tokens of a span read the entries that its last token overwrites.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.gated_delta import common, triton_layout, triton_recurrent
from kvferry_kernels.gated_delta.common import GatedDeltaShape, GatedDeltaWeights
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait


class TritonDeltaMetadata(NamedTuple):
    """Every step launches the same kernels, whose other inputs are in the back end's layout buffer."""

    backend: "TritonDeltaBackend"


class TritonDeltaBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype, block_size: int, max_tokens: int) -> None:
        self._layout = triton_layout.DeltaLayout(device, dtype, block_size, max_tokens)
        self._metadata = TritonDeltaMetadata(self)

    def build(self, spans: Sequence[QuerySpan]) -> TritonDeltaMetadata:
        self._layout.upload(spans)
        return self._metadata

    def get_capture_metadata(self, num_tokens: int) -> list[TritonDeltaMetadata]:
        return [self._metadata]

    def forward(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        weights: GatedDeltaWeights,
        shape: GatedDeltaShape,
        layer: LayerCache[TritonDeltaMetadata],
    ) -> torch.Tensor:
        num_tokens, layout = len(qkvz), self._layout.buffer
        conv_out = qkvz.new_empty(num_tokens, shape.key_heads, shape.conv_channels)
        # The last axis is (log decay, beta).
        gates = qkvz.new_empty(num_tokens, shape.num_value_heads, 2, dtype=torch.float32)
        out = qkvz.new_empty(num_tokens, shape.qkv_sizes[2])
        rows, warps = (
            (1, 1)
            if num_tokens <= triton_layout.MAX_RECURRENT_TOKENS
            else (4, 2)
            if num_tokens <= 256
            else (16, 4)
        )
        grid = triton.cdiv(num_tokens, rows), shape.key_heads, 2 + shape.group
        shared_args = layer.cache, layout, layer.cache.stride(0), layer.cache.stride(1), *shape, rows
        causal_conv1d_kernel[grid](
            qkvz, ba, *weights[:3], conv_out, gates, *shared_args, num_warps=warps, **get_pdl_kwargs()
        )
        triton_recurrent.apply_delta_rule(conv_out, gates, out, layer.cache, layout, shape)
        gated_norm_and_conv_state_kernel[grid](
            qkvz, *weights[3:], out, num_tokens, *shared_args, num_warps=warps, **get_pdl_kwargs()
        )
        return out


@triton.jit
def causal_conv1d_kernel(
    qkvz_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    conv_out_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program convolves `ROWS` tokens of one key head's query, its key or one of its values."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    WIDTH: tl.constexpr = HEADS * (CHANNELS + GROUP * VALUE_DIM)
    head, part = tl.program_id(1), tl.program_id(2)
    tokens, mask, channels, columns, channel_mask = _get_indices(
        layout_ptr, HEADS, GROUP, KEY_DIM, VALUE_DIM, ROWS
    )
    conv_state = cache_ptr + head * WORDS + GROUP * VALUE_DIM * KEY_DIM + channels
    pdl_launch_and_wait(USE_PDL)
    y = tl.zeros((ROWS, channels.shape[1]), tl.float32)
    for lag in tl.static_range(TAPS):
        x, _ = _load_conv_input(
            qkvz_ptr + columns, conv_state, layout_ptr, tokens, mask, channel_mask, lag, BLOCK_STRIDE, WIDTH,
            CHANNELS, TAPS,
        )  # fmt: skip
        y += x * tl.load(conv_ptr + columns * TAPS + (TAPS - 1 - lag), channel_mask, 0.0).to(tl.float32)
    y *= tl.sigmoid(y)
    if part < 2:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + common.L2_EPS)
    else:
        value_head = head * GROUP + part - 2
        ba = ba_ptr + tokens * (2 * HEADS * GROUP) + value_head
        a = tl.load(ba + HEADS * GROUP, mask, 0.0).to(tl.float32) + tl.load(dt_bias_ptr + value_head)
        gates = gates_ptr + (tokens * (HEADS * GROUP) + value_head) * 2
        tl.store(gates, -tl.exp(tl.load(a_log_ptr + value_head)) * _softplus(a), mask)
        tl.store(gates + 1, tl.sigmoid(tl.load(ba, mask, 0.0).to(tl.float32)), mask)
    tl.store(conv_out_ptr + (tokens * HEADS + head) * CHANNELS + channels, y, mask & channel_mask)


@triton.jit(do_not_specialize=["num_rows"])
def gated_norm_and_conv_state_kernel(
    qkvz_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    cache_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write the convolution state, and normalize and gate the outputs in place. Padding rows become 0."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    VALUES: tl.constexpr = HEADS * GROUP * VALUE_DIM
    WIDTH: tl.constexpr = HEADS * CHANNELS + VALUES
    tokens, mask, channels, columns, channel_mask = _get_indices(
        layout_ptr, HEADS, GROUP, KEY_DIM, VALUE_DIM, ROWS
    )
    conv_state = cache_ptr + tl.program_id(1) * WORDS + GROUP * VALUE_DIM * KEY_DIM + channels
    chunks = layout_ptr + triton_layout.HEADER_INTS + tokens * triton_layout.SEQUENCE_CHUNK_INTS
    target = tl.load(
        chunks + triton_layout.TARGET_BLOCK, tl.load(chunks + triton_layout.STOP, mask, 0) == tokens + 1, -1
    )
    pdl_launch_and_wait(USE_PDL)
    if tl.max(target) >= 0:
        # Two chunks of a span may run concurrently: the first overwrites no entry that the second reads.
        for lag in tl.static_range(TAPS - 1):
            x, ring_offset = _load_conv_input(
                qkvz_ptr + columns, conv_state, layout_ptr, tokens, target >= 0, channel_mask, lag,
                BLOCK_STRIDE, WIDTH, CHANNELS, TAPS,
            )  # fmt: skip
            tl.store(
                conv_state + target.to(tl.int64) * BLOCK_STRIDE + ring_offset, x, (target >= 0) & channel_mask
            )
    if tl.program_id(2) >= 2:
        out_ptrs = out_ptr + tokens * VALUES + (columns - 2 * HEADS * KEY_DIM)
        y = tl.load(out_ptrs, mask & channel_mask, 0.0).to(tl.float32)
        z = tl.load(qkvz_ptr + tokens * WIDTH + VALUES + columns, mask & channel_mask, 0.0).to(tl.float32)
        norm_weight = tl.load(norm_weight_ptr + tl.arange(0, channels.shape[1])[None, :], channel_mask, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / VALUE_DIM + eps) * norm_weight * z * tl.sigmoid(z)
        tl.store(out_ptrs, y, (tokens < num_rows) & channel_mask)


@triton.jit
def _get_indices(
    layout_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Return the tokens, their mask, the channel indices in a key head and in `qkvz`, and their mask."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, part = tl.program_id(1), tl.program_id(2)
    offsets = tl.arange(0, KEY_DIM if KEY_DIM > VALUE_DIM else VALUE_DIM)[None, :]
    is_value, value = part >= 2, (part - 2) * VALUE_DIM
    channel = tl.where(is_value, 2 * KEY_DIM + value, part * KEY_DIM)
    column = tl.where(
        is_value, 2 * HEADS * KEY_DIM + head * GROUP * VALUE_DIM + value, (part * HEADS + head) * KEY_DIM
    )
    channel_mask = offsets < tl.where(is_value, VALUE_DIM, KEY_DIM)
    return (
        tokens,
        tokens < tl.load(layout_ptr + triton_layout.NUM_TOKENS),
        channel + offsets,
        column + offsets,
        channel_mask,
    )


@triton.jit
def _load_conv_input(
    columns: tl.tensor,
    conv_state: tl.tensor,
    layout_ptr: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tensor,
    channel_mask: tl.tensor,
    LAG: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the convolution input `LAG` positions before each token, and its ring buffer offset."""
    chunks = layout_ptr + triton_layout.HEADER_INTS + tokens * triton_layout.SEQUENCE_CHUNK_INTS
    offset = tokens.to(tl.int32) - LAG - tl.load(chunks + triton_layout.SPAN_START, mask, 0)
    ring_offset = (
        (tl.load(chunks + triton_layout.START_POSITION, mask, 0) + offset + TAPS - 1) % (TAPS - 1) * CHANNELS
    )
    x = tl.load(columns + (tokens - LAG) * WIDTH, mask & (offset >= 0) & channel_mask, 0.0).to(tl.float32)
    if LAG > 0:
        source = tl.load(chunks + triton_layout.SOURCE_BLOCK, mask, -1).to(tl.int64)
        x += tl.load(
            conv_state + source * BLOCK_STRIDE + ring_offset, (source >= 0) & (offset < 0) & channel_mask, 0.0
        )
    return x, ring_offset


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Use a series for very negative `x` (slowly decaying heads), where log(1 + exp(x)) rounds to 0."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
