"""The GPU attention back end, which builds a step's layout and launches the kernels for it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention import triton_portable, triton_single_token
from kvferry_kernels.attention.shared_prefix import (
    DEFAULT_ATTENTION_OPTIONS,
    AttentionOptions,
    KVRange,
    QuerySpan,
    find_kv_ranges,
)
from kvferry_kernels.attention.tiling import (
    LOG2_E,
    NARROW_QUEUE,
    PAGES_OFFSET,
    WIDE_QUEUE,
    AttentionKernel,
    AttentionWorkspace,
    TileCostModel,
    TileScheduler,
    compute_decode_increment,
)
from kvferry_kernels.attention.triton_merge import merge_attention_states
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops.turboquant import get_cache_format, get_turboquant_format
from kvferry_kernels.linear.weights import FP8_DTYPE
from kvferry_kernels.math_utils import ceil_div
from kvferry_kernels.triton_utils.launch import get_num_sms, is_hopper

_LN_2 = 0.6931471805599453
_LAYOUT_BUFFER_INTS = 1 << 23
_MAX_NARROW_ONLY_TOKENS = 1024  # Larger steps always launch the wide kernel, so fewer graphs are needed.
_MAX_NARROW_ONLY_READS = 1.4  # mean reads per key; up to this, the L2 cache serves the repeated reads


class TritonAttentionMetadata(NamedTuple):
    """Selects the kernels that a step launches. Their other inputs are in the back end's buffers."""

    backend: "TritonAttentionBackend"
    narrow_only: bool
    is_single_token: bool = False


@dataclass(slots=True)
class _CachedDecodeLayout:
    """The layout of a decode-only step. The next step often differs only by one token per sequence."""

    next_spans: list[tuple[bytes, int, int]]  # the block tables, starts and lengths of such a next step
    narrow_only: bool
    layout: npt.NDArray[np.int32]
    stride: npt.NDArray[np.int32] | None = None


class TritonAttentionBackend:
    """Owns the buffers that the kernels read, so their addresses are fixed for CUDA graphs."""

    def __init__(
        self,
        cache: torch.Tensor,
        num_heads: int,
        dtype: torch.dtype,
        max_tokens: int,
        allow_hopper_kernel: bool = True,
        options: AttentionOptions = DEFAULT_ATTENTION_OPTIONS,
    ) -> None:
        _, _, kv_heads, block_size, _ = cache.shape
        dim, value_bits = get_cache_format(cache)
        self._turboquant_format = get_turboquant_format(cache)
        group = num_heads // kv_heads
        max_partials = 4096 + (0 if options.window else 2 * max_tokens)  # Sliding windows share no KV ranges.
        self.kernel: AttentionKernel = triton_portable.PortableAttentionKernel(
            group, dim, dtype, value_bits, options
        )
        self.mixes_tile_kinds = False  # whether one launch processes both wide and narrow work items
        if allow_hopper_kernel and is_hopper() and not value_bits and options == DEFAULT_ATTENTION_OPTIONS:
            from kvferry_kernels.attention import triton_hopper as hopper

            if hopper.is_supported(cache, group, dtype):
                # With FP8, narrow work items are compute-bound too, so mixing gains nothing.
                self.kernel, self.mixes_tile_kinds = hopper.HopperAttentionKernel(), cache.dtype != FP8_DTYPE
        wide, narrow = (
            TileCostModel(rows // group, programs * get_num_sms(), overhead)
            for (rows, programs), overhead in zip(self.kernel.get_tile_shapes(), (256, 96), strict=True)
        )
        self._tiler = TileScheduler(
            block_size, kv_heads, wide, narrow, max_partials, sliding_window=options.window
        )
        self._narrow_tiler = replace(self._tiler, all_narrow=True)
        if self.mixes_tile_kinds:
            self._tiler = TileScheduler(
                block_size, kv_heads, wide, narrow._replace(num_programs=wide.num_programs), max_partials, 0.9
            )
        self._cached_decode_layout: _CachedDecodeLayout | None = None
        self._single_token_max_context = (
            triton_single_token.get_max_context_length(cache, dtype)
            if options == DEFAULT_ATTENTION_OPTIONS and not value_bits
            else 0
        )
        self.buffers = AttentionWorkspace(
            cache.new_zeros(_LAYOUT_BUFFER_INTS, dtype=torch.int32),
            cache.new_empty(max_partials, num_heads, dim, dtype=dtype),
            cache.new_empty(max_partials, num_heads, dtype=torch.float32),
        )

    def build(self, spans: Sequence[QuerySpan]) -> TritonAttentionMetadata:
        if self._tiler.sliding_window:
            return self._build_sliding_window(spans)
        block_size, cached = self._tiler.block_size, self._cached_decode_layout
        if len(spans) == spans[0].length == 1 and spans[0].start < self._single_token_max_context:
            self._upload_layout(triton_single_token.build_layout(spans[0], block_size))
            return TritonAttentionMetadata(self, True, is_single_token=True)
        if cached and cached.next_spans == [
            (span.block_table.tobytes(), span.start, span.length) for span in spans
        ]:
            stride = compute_decode_increment(cached.layout) if cached.stride is None else cached.stride
            narrow_only, layout = cached.narrow_only, cached.layout + stride
        else:
            kv_ranges, stride = find_kv_ranges(spans, block_size), None
            narrow_only = _should_use_narrow_tiles(self._tiler, spans, kv_ranges)
            layout = (self._narrow_tiler if narrow_only else self._tiler).build_layout(spans, kv_ranges)
        self._upload_layout(layout)
        self._cached_decode_layout = None
        if all(span.length == 1 and (span.start + 1) % block_size for span in spans):
            next_spans = [(span.block_table.tobytes(), span.start + 1, 1) for span in spans]
            self._cached_decode_layout = _CachedDecodeLayout(next_spans, narrow_only, layout, stride)
        return TritonAttentionMetadata(self, narrow_only)

    def forward(
        self, q: torch.Tensor, layer: LayerCache[TritonAttentionMetadata], scale: float
    ) -> torch.Tensor:
        out = self._launch_kernels(q, layer.cache, layer.metadata, scale, None)
        return self._turboquant_format.apply_inverse_rotation(out) if self._turboquant_format else out

    def forward_range(
        self, q: torch.Tensor, cache: torch.Tensor, span: QuerySpan, kv_range: KVRange, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        # Every token goes through the merge kernel, which writes its log-sum-exp in base 2.
        narrow_only = span.length <= self._tiler.narrow.num_tokens
        tiler = replace(self._narrow_tiler if narrow_only else self._tiler, min_partials_to_merge=1)
        self._upload_layout(tiler.build_layout([span], [kv_range]))
        out = self._launch_kernels(q, cache, TritonAttentionMetadata(self, narrow_only), scale, lse)
        return out, lse.mul_(_LN_2)

    def get_capture_metadata(self, num_tokens: int) -> list[TritonAttentionMetadata]:
        possible = {
            False: num_tokens > self._tiler.narrow.num_tokens,
            True: num_tokens <= _MAX_NARROW_ONLY_TOKENS,
        }
        variants = [
            TritonAttentionMetadata(self, narrow_only)
            for narrow_only, is_possible in possible.items()
            if is_possible
        ]
        return (
            [*variants, TritonAttentionMetadata(self, True, is_single_token=True)]
            if num_tokens == 1 and self._single_token_max_context
            else variants
        )

    def _launch_kernels(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        metadata: TritonAttentionMetadata,
        scale: float,
        lse: torch.Tensor | None,
    ) -> torch.Tensor:
        out = torch.empty_like(q)
        if metadata.is_single_token:
            triton_single_token.paged_attention(q, cache, self.buffers, out, scale * LOG2_E)
            return out.flatten(1)
        launches: list[tuple[int, ...]]
        if metadata.narrow_only:
            launches = [(NARROW_QUEUE,)]
        elif self.mixes_tile_kinds:
            launches = [(WIDE_QUEUE, NARROW_QUEUE)]
        else:
            launches = [(WIDE_QUEUE,), (NARROW_QUEUE,)]
        for queues in launches:
            self.kernel.launch(q, cache, self.buffers, out, scale * LOG2_E, queues)
        merge_attention_states(self.buffers, out, lse)
        return out.flatten(1)

    def _build_sliding_window(self, spans: Sequence[QuerySpan]) -> TritonAttentionMetadata:
        narrow_only, layout, block_slices = _build_window_layout(
            self._tiler, tuple(span[1:3] for span in spans)
        )
        pages = np.frombuffer(
            b"".join(
                [s.block_table[block_slice] for s, block_slice in zip(spans, block_slices, strict=True)]
            ),
            np.int32,
        )
        layout = layout.copy()
        layout[layout[PAGES_OFFSET] :][: len(pages)] = pages
        self._upload_layout(layout)
        return TritonAttentionMetadata(self, narrow_only)

    def _upload_layout(self, values: npt.NDArray[np.int32]) -> None:
        packed, layout = torch.from_numpy(values), self.buffers.layout
        layout[: len(packed)].copy_(packed.pin_memory() if layout.is_cuda else packed, non_blocking=True)


@lru_cache(maxsize=1)
def _build_window_layout(
    tiler: TileScheduler, extents: tuple[tuple[int, int], ...]
) -> tuple[bool, npt.NDArray[np.int32], list[slice]]:
    """Build a layout without block ids, and the table slices to fill in. Sliding-window groups share it."""
    block_size, window = tiler.block_size, tiler.sliding_window or 0
    block_slices = [
        slice(max(start - window + 1, 0) // block_size, ceil_div(start + count, block_size))
        for start, count in extents
    ]
    zero_table = array("i", [0]) * max(blocks.stop for blocks in block_slices)
    spans = [QuerySpan(zero_table, *extent) for extent in extents]
    kv_ranges = [
        KVRange(zero_table, blocks.start * block_size, sum(extents[i]), [i])
        for i, blocks in enumerate(block_slices)
    ]
    narrow_only = _should_use_narrow_tiles(tiler, spans, kv_ranges)
    return narrow_only, replace(tiler, all_narrow=narrow_only).build_layout(spans, kv_ranges), block_slices


def _should_use_narrow_tiles(
    tiler: TileScheduler, spans: Sequence[QuerySpan], kv_ranges: list[KVRange]
) -> bool:
    lengths, tile_tokens = [span.length for span in spans], tiler.narrow.num_tokens
    keys = reads = 0
    for kv_range in kv_ranges:
        rows = sum(map(lengths.__getitem__, kv_range.span_indices))
        keys += kv_range.end - kv_range.begin
        reads += ceil_div(rows, tile_tokens) * (
            kv_range.end - kv_range.begin - (rows // 2 if len(kv_range.span_indices) == 1 else 0)
        )
    return sum(lengths) <= _MAX_NARROW_ONLY_TOKENS and reads <= _MAX_NARROW_ONLY_READS * keys
