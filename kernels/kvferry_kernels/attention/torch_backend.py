"""The torch attention back end, which is also the reference: a few batched gathers from the cache per step.

A partial is one token's attention over one KV range. Partials are numbered in the order of computation,
and `TorchAttentionMetadata.partial_indices` lists those that are merged into each token's output.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention.shared_prefix import (
    DEFAULT_ATTENTION_OPTIONS,
    AttentionOptions,
    KVRange,
    QuerySpan,
    find_kv_ranges,
)
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops.turboquant import get_turboquant_format
from kvferry_kernels.linear.tensors import quantize_fp8_per_row
from kvferry_kernels.linear.weights import FP8_DTYPE
from kvferry_kernels.math_utils import IntArray, ceil_div

_CALL_OVERHEAD_KEYS = 512  # the fixed cost of a call, in keys read
_MAX_GATHER_KEYS = 8192  # A gather's output must still be in the CPU cache when it is used.
_TOKENS_PER_COST_UNIT = 8  # Scores of up to this many tokens add little to a gather's cache footprint.
_MAX_TILE_SCORES = 2**21  # A tile's scores must fit in the CPU cache too.
_WINDOW_CHUNK_TOKENS = 256  # With a sliding window, most scores of a longer chunk would be masked.
_flash_attention_cpu = torch._scaled_dot_product_flash_attention_for_cpu  # also returns the log-sum-exp


class QueryTile(NamedTuple):
    partials: slice
    num_keys: int  # the number of leading keys of each range
    mask: torch.Tensor | None  # additive: [1, range, token * query head of a group, key]


class KVGather(NamedTuple):
    num_ranges: int
    page_offsets: torch.Tensor  # of each [token, channel] page: [key or value * head * range * block]
    padding_indices: torch.Tensor | None  # into [range * key]; padding may contain any value, even NaN
    tiles: list[QueryTile]


@dataclass(slots=True)
class TorchAttentionMetadata:
    backend: "TorchAttentionBackend"
    gathers: list[KVGather]
    token_indices: torch.Tensor | None  # of each partial; None if partial i belongs to token i
    partial_indices: torch.Tensor  # [token * depth]
    padding_mask: torch.Tensor | None  # [token, depth, 1]: -inf for padding; None at depth 1
    quantize_queries: bool  # to FP8, as a GPU does for FP8 keys in a step that includes a prefill
    logit_softcap: float | None


class _BlockRange(NamedTuple):
    blocks: Sequence[int]
    length: int
    tokens: Sequence[int]
    causal: bool  # whether the last keys belong to `tokens`


class TorchAttentionBackend:
    def __init__(
        self,
        cache: torch.Tensor,
        num_heads: int,
        dtype: torch.dtype,
        options: AttentionOptions = DEFAULT_ATTENTION_OPTIONS,
    ) -> None:
        _, _, num_kv_heads, self._block_size, _ = cache.shape
        self._num_heads = num_heads
        self._group = num_heads // num_kv_heads
        self._dtype = dtype
        self._window, self._cap = options
        self._fp8 = cache.dtype == FP8_DTYPE
        self._block_stride = cache.stride(0)
        self._page_starts = np.add.outer(
            np.arange(2) * cache.stride(1), np.arange(num_kv_heads) * cache.stride(2)
        )

    def build(self, spans: Sequence[QuerySpan]) -> TorchAttentionMetadata:
        tokens: list[int] = []
        ranges = self._iter_window_ranges(spans, self._window) if self._window else self._iter_ranges(spans)
        gathers = [self._build_gather(batch, tokens) for batch in _batch_ranges(list(ranges))]
        partial_tokens = np.array(tokens)
        order, counts = partial_tokens.argsort(kind="stable"), np.bincount(partial_tokens)
        present = np.arange(counts.max()) < counts[:, None]
        partials = np.zeros(present.shape, np.int64)
        partials[present] = order
        in_order = len(partial_tokens) == len(counts) and (order == np.arange(len(order))).all()
        return TorchAttentionMetadata(
            self,
            gathers,
            None if in_order else torch.from_numpy(partial_tokens),
            torch.from_numpy(partials.ravel()),
            _to_additive_mask(present[..., None]) if present.shape[1] > 1 else None,
            self._fp8 and len(counts) > len(spans),
            self._cap,
        )

    def forward(
        self, q: torch.Tensor, layer: LayerCache[TorchAttentionMetadata], scale: float
    ) -> torch.Tensor:
        """Run attention with the query heads that share a KV head stacked as rows."""
        metadata = layer.metadata
        cache, (num_tokens, _, dim) = layer.cache, q.shape
        num_blocks, _, heads, block_size, _ = cache.shape
        # Row i is the page that starts at element i, so one `index_select` gathers in any order.
        last_page = (num_blocks - 1) * cache.stride(0) + cache.stride(1) + (heads - 1) * cache.stride(2)
        pages = cache.as_strided((last_page + 1, block_size * dim), (1, 1))
        if metadata.quantize_queries:
            quantized, q_scales = quantize_fp8_per_row(q.flatten(0, 1))
            q = (quantized.float() * q_scales[:, None]).to(q.dtype).view(q.shape)
        if metadata.token_indices is not None:
            q = q.index_select(0, metadata.token_indices)
        q = q.view(q.shape[0], heads, -1).transpose(0, 1)  # [head, partial, group * channel]

        results = []
        for gather in metadata.gathers:
            kv = pages.index_select(0, gather.page_offsets)
            if kv.dtype != q.dtype:
                kv = kv.to(q.dtype)
            if gather.padding_indices is not None:
                kv.view(2 * heads, -1, dim).index_fill_(1, gather.padding_indices, 0)
            kv = kv.view(2, heads, gather.num_ranges, -1, dim)
            for partials, num_keys, mask in gather.tiles:
                k, v = kv.narrow(3, 0, num_keys).unbind()
                rows = q[:, partials].reshape(heads, gather.num_ranges, -1, dim)
                if metadata.logit_softcap:
                    results.append(_attend_with_softcap(rows, k, v, mask, scale, metadata.logit_softcap))
                else:
                    results.append(_flash_attention_cpu(rows, k, v, attn_mask=mask, scale=scale))

        outs = [out.reshape(heads, -1, q.shape[2]) for out, _ in results]
        out = outs[0] if len(outs) == 1 else torch.cat(outs, 1)
        if metadata.token_indices is not None:
            out = out.index_select(1, metadata.partial_indices)
        if metadata.padding_mask is not None:
            lse = torch.cat([lse.reshape(heads, -1, q.shape[2] // dim) for _, lse in results], 1)
            # [head, token, depth, group]
            lse = lse.index_select(1, metadata.partial_indices).unflatten(1, (num_tokens, -1))
            weights = lse.add_(metadata.padding_mask).softmax(2).unsqueeze(-1)
            out = out.view(*lse.shape, dim).float().mul_(weights).sum(2).to(q.dtype)
        return out.transpose(0, 1).reshape(num_tokens, -1)

    def forward_range(
        self, q: torch.Tensor, cache: torch.Tensor, span: QuerySpan, kv_range: KVRange, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return attend_kv_range(q, cache, span, kv_range, scale)

    def _iter_ranges(self, spans: Sequence[QuerySpan]) -> Iterator[_BlockRange]:
        block_size = self._block_size
        first = [0, *accumulate(span.length for span in spans)]
        for table, begin, end, span_indices in find_kv_ranges(spans, block_size):
            tokens = [token for i in span_indices for token in range(first[i], first[i + 1])]
            causal = len(span_indices) == 1
            if causal and len(tokens) > 1:
                # A long history becomes a separate range, which needs no mask.
                history = (
                    (end - len(tokens) - begin)
                    // _CALL_OVERHEAD_KEYS
                    * _CALL_OVERHEAD_KEYS
                    // block_size
                    * block_size
                )
                if history:
                    yield _BlockRange(
                        table[begin // block_size : (begin + history) // block_size], history, tokens, False
                    )
                    begin += history
            yield _BlockRange(
                table[begin // block_size : ceil_div(end, block_size)], end - begin, tokens, causal
            )

    def _iter_window_ranges(self, spans: Sequence[QuerySpan], window: int) -> Iterator[_BlockRange]:
        block_size, first = self._block_size, 0
        for span in spans:
            for start in range(span.start, span.start + span.length, _WINDOW_CHUNK_TOKENS):
                end = min(start + _WINDOW_CHUNK_TOKENS, span.start + span.length)
                block = max(start - window + 1, 0) // block_size
                tokens = range(first, first := first + end - start)
                yield _BlockRange(
                    span.block_table[block : ceil_div(end, block_size)],
                    end - block * block_size,
                    tokens,
                    True,
                )

    def _build_gather(self, ranges: list[_BlockRange], tokens: list[int]) -> KVGather:
        """Gather `ranges`, sorted longest first, and append each new partial's token to `tokens`."""
        num_tokens, max_length = len(ranges[0].tokens), ranges[0].length
        width = ceil_div(max_length, self._block_size) * self._block_size
        blocks = np.zeros((len(ranges), width // self._block_size), np.int64)
        for row, block_range in zip(blocks, ranges, strict=True):
            row[: len(block_range.blocks)] = block_range.blocks
        pages = np.add.outer(self._page_starts, blocks * self._block_stride)

        lengths = np.array([block_range.length for block_range in ranges])[:, None]
        visible = lengths - np.arange(num_tokens)[::-1] * ranges[0].causal  # key counts: [range, token]
        tile_tokens = min(max(_MAX_TILE_SCORES // (self._num_heads * max_length) // 32 * 32, 32), 128)
        tiles = []
        for start in range(0, num_tokens, tile_tokens):
            tile_visible = visible[:, start : start + tile_tokens]
            num_keys = int(tile_visible.max())
            partials = slice(len(tokens), len(tokens) + tile_visible.size)
            tiles.append(QueryTile(partials, num_keys, self._build_mask(tile_visible, num_keys)))
            for block_range in ranges:
                tokens += block_range.tokens[start : start + tile_tokens]
        padding_indices = None
        if ranges[-1].length < tiles[-1].num_keys:
            padding_indices = torch.from_numpy(np.flatnonzero(np.arange(width) >= lengths))
        return KVGather(len(ranges), torch.from_numpy(pages.ravel()), padding_indices, tiles)

    def _build_mask(self, visible: IntArray, num_keys: int) -> torch.Tensor | None:
        if visible.min() == num_keys <= (self._window or num_keys):
            return None
        keys, ends = np.arange(num_keys), visible.repeat(self._group, 1)[None, ..., None]
        allowed = keys < ends
        if self._window:
            allowed &= keys >= ends - self._window
        return _to_additive_mask(allowed).to(self._dtype)


def _batch_ranges(ranges: list[_BlockRange]) -> Iterator[list[_BlockRange]]:
    """Batch the ranges while padding them to one length costs less than another call."""
    ranges_by_shape = defaultdict(list)
    for block_range in ranges:
        ranges_by_shape[len(block_range.tokens), block_range.causal].append(block_range)
    for (num_tokens, _), candidates in ranges_by_shape.items():
        batch: list[_BlockRange] = []
        for block_range in sorted(candidates, key=lambda block_range: -block_range.length):
            if batch and (
                (batch[0].length - block_range.length) * num_tokens > _CALL_OVERHEAD_KEYS
                or (len(batch) + 1) * batch[0].length * ceil_div(num_tokens, _TOKENS_PER_COST_UNIT)
                > _MAX_GATHER_KEYS
            ):
                yield batch
                batch = []
            batch.append(block_range)
        yield batch


def _to_additive_mask(allowed: npt.NDArray[np.bool_]) -> torch.Tensor:
    return torch.from_numpy(np.where(allowed, np.float32(0), np.float32(-np.inf)))


def attend_kv_range(
    q: torch.Tensor, cache: torch.Tensor, span: QuerySpan, kv_range: KVRange, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Implement `AttentionBackend.forward_range` for every CPU back end."""
    kv = cache.index_select(0, torch.tensor(span.block_table))
    if kv_format := get_turboquant_format(cache):
        kv = kv_format.dequantize(kv)
    k, v = kv.to(q.dtype).permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : kv_range.end]
    rows = q.unflatten(1, (k.shape[1], -1)).transpose(0, 1)  # [key head, token, group, channel]
    mask = None
    if span.start + 1 < kv_range.end:
        mask = q.new_full((len(q), kv_range.end), -torch.inf).triu_(span.start + 1)
        mask = mask.repeat_interleave(rows.shape[2], 0)
    results = _flash_attention_cpu(rows.flatten(1, 2)[None], k, v, attn_mask=mask, scale=scale)
    out, lse = (result[0].unflatten(1, (len(q), -1)).transpose(0, 1).flatten(1, 2) for result in results)
    return out, lse


def _attend_with_softcap(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float, cap: float
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = (q.float() @ k.float().mT).mul_(scale / cap).tanh_().mul_(cap)
    if mask is not None:
        scores.add_(mask)
    row_max = scores.amax(3, keepdim=True)
    row_sum = scores.sub_(row_max).exp_().sum(3, keepdim=True)
    return scores.div_(row_sum).to(v.dtype) @ v, row_max.add_(row_sum.log_())
