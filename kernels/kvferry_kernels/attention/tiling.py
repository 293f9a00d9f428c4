"""Division of a step's KV ranges into work items for the GPU attention kernels.

A work item is a tile of queries and a range of keys. A range with many queries gets wide tiles, which are
compute-bound; one with few gets narrow tiles, which are memory-bound. The kernels read all work items from
one int32 array, the layout, so one CUDA graph serves any batch with the same token count.

The layout starts with a header that has the offset of each section:
  work items  `WORK_ITEM_INTS` each: first row, row count, page offset, first key, end of the keys that
              need no mask, end key, split index within the tile
  rows        (token, position, first partial); the partial is -1 if the token's output needs no merge
  merges      (token, first partial, partial count) for each token whose output needs a merge
  pages       block ids; key k of a work item is in pages[page offset + k // block_size]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention.shared_prefix import MIN_SHARED_TOKENS, KVRange, QuerySpan, find_kv_ranges
from kvferry_kernels.math_utils import IntArray, ceil_div
from kvferry_kernels.triton_utils import ragged

# Header indices. Each queue has four entries: offset, count, next job, and programs that start on it.
WIDE_QUEUE, NARROW_QUEUE = 0, 4
ROWS_OFFSET, PAGES_OFFSET, MERGES_OFFSET, NUM_MERGES, HEADER_INTS = range(8, 13)
WORK_ITEM_INTS = 7
LOG2_E = 1.4426950408889634
_KEY_ALIGNMENT = 128
_SPLIT_CANDIDATES = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 33, 48, 66])


class AttentionWorkspace(NamedTuple):
    layout: torch.Tensor
    partial_outputs: torch.Tensor  # [partial, head, channel], each normalized
    partial_lse: torch.Tensor  # [partial, head], in base 2


class AttentionKernel(Protocol):
    def get_tile_shapes(self) -> list[tuple[int, int]]:
        """Return (query rows, programs per SM) for wide tiles and for narrow tiles."""

    def launch(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        buffers: AttentionWorkspace,
        out: torch.Tensor,
        scale: float,
        queues: tuple[int, ...],
    ) -> None:
        """Process `queues`, each `WIDE_QUEUE` or `NARROW_QUEUE`. `scale` is for a softmax in base 2."""


class TileCostModel(NamedTuple):
    num_tokens: int  # queries in a tile
    num_programs: int  # concurrent programs; each processes one work item for one KV head at a time
    overhead_keys: int  # the fixed cost of a work item, in keys


@dataclass(frozen=True)
class TileScheduler:
    block_size: int
    num_kv_heads: int
    wide: TileCostModel
    narrow: TileCostModel
    max_partials: int
    # If the same programs process both kinds of tile: the cost ratio of a narrow to a wide tile, per key.
    narrow_cost: float = 0.0
    all_narrow: bool = False
    min_partials_to_merge: int = 2  # A token with fewer partials skips the merge.
    sliding_window: int | None = None  # If set, a tile starts at the first key in its first token's window.

    def build_layout(self, spans: Sequence[QuerySpan], kv_ranges: list[KVRange]) -> npt.NDArray[np.int32]:
        """Build the layout, with less sharing and splitting if the partials would exceed `max_partials`."""
        coarseness = 1
        while (layout := self._try_build_layout(spans, kv_ranges, coarseness)) is None:
            coarseness *= 4
            if len(kv_ranges) > 1 and not self.sliding_window:
                kv_ranges = find_kv_ranges(spans, self.block_size, MIN_SHARED_TOKENS * coarseness)
        return layout

    def _try_build_layout(
        self, spans: Sequence[QuerySpan], kv_ranges: list[KVRange], coarseness: int
    ) -> npt.NDArray[np.int32] | None:
        block_size = self.block_size
        pages = np.frombuffer(
            b"".join(
                [
                    kv_range.block_table[kv_range.begin // block_size : ceil_div(kv_range.end, block_size)]
                    for kv_range in kv_ranges
                ]
            ),
            np.int32,
        )
        begin, end, num_spans = np.array(
            [(kv_range.begin, kv_range.end, len(kv_range.span_indices)) for kv_range in kv_ranges]
        ).T
        page_offset = (
            ragged.exclusive_cumsum(ceil_div(end, block_size) - begin // block_size) - begin // block_size
        )

        # A row is one token in one KV range.
        start, length = np.array([span[1:3] for span in spans]).T
        span_indices = np.array([i for range_index in kv_ranges for i in range_index.span_indices])
        member, offset = ragged.expand_groups(length[span_indices])
        token = ragged.exclusive_cumsum(length)[span_indices[member]] + offset
        position = start[span_indices[member]] + offset
        range_rows = np.add.reduceat(length[span_indices], ragged.exclusive_cumsum(num_spans))

        range_is_wide = (range_rows > self.narrow.num_tokens) & (not self.all_narrow)
        height = np.where(range_is_wide, self.wide.num_tokens, self.narrow.num_tokens)
        range_index, index = ragged.expand_groups(ceil_div(range_rows, height))
        first_row = ragged.exclusive_cumsum(range_rows)[range_index] + index * height[range_index]
        rows = np.minimum(height[range_index], range_rows[range_index] - index * height[range_index])
        visible = position[first_row] + 1
        first_key = (
            np.maximum(begin[range_index], visible - self.sliding_window)
            if self.sliding_window
            else begin[range_index]
        )
        keys = np.minimum(end[range_index], position[first_row + rows - 1] + 1) - first_key

        is_wide = range_is_wide[range_index]
        wide_work, narrow_work = keys[is_wide].sum(), keys[~is_wide].sum() * self.narrow_cost
        wide_fraction = wide_work / max(wide_work + narrow_work, 1)
        wide_programs = int(np.ceil(wide_fraction * self.wide.num_programs))
        narrow_programs = self.narrow.num_programs - (wide_programs if self.narrow_cost else 0)
        max_keys = np.where(
            is_wide,
            _choose_split_length(keys[is_wide], wide_programs / self.num_kv_heads, self.wide.overhead_keys),
            _choose_split_length(
                keys[~is_wide], max(narrow_programs, 1) / self.num_kv_heads, self.narrow.overhead_keys
            ),
        )
        step = _align_num_keys(ceil_div(keys, ceil_div(keys, max_keys * coarseness)))
        splits = ceil_div(keys, step)

        # A token's partials are contiguous.
        row_partials = np.repeat(splits, rows)
        token_partials = np.bincount(token, row_partials).astype(np.int64)
        merged = np.flatnonzero(token_partials >= self.min_partials_to_merge)
        row_partials[token_partials[token] < self.min_partials_to_merge] = 0
        if row_partials.sum() > self.max_partials:
            return None
        by_token = np.argsort(token, kind="stable")
        first_partial = np.empty_like(row_partials)
        first_partial[by_token] = ragged.exclusive_cumsum(row_partials[by_token])
        first_partial[row_partials == 0] = -1

        tile, split = ragged.expand_groups(splits)
        low = first_key[tile] + split * step[tile]
        high = np.minimum(low + step[tile], (first_key + keys)[tile])
        unmasked = np.clip(visible[tile], low, high)
        work_items = np.stack(
            [first_row[tile], rows[tile], page_offset[range_index][tile], low, unmasked, high, split], 1
        )
        # Sort the longest first, and keep items that read the same keys adjacent for L2 cache hits.
        work_items = work_items[np.lexsort((split, range_index[tile], low - high, ~is_wide[tile]))]
        num_wide = int(splits[is_wide].sum())

        sections = [
            work_items[:num_wide].ravel(),
            work_items[num_wide:].ravel(),
            np.stack([token, position, first_partial], 1).ravel(),
            pages,
            np.stack(
                [merged, ragged.exclusive_cumsum(token_partials[merged]), token_partials[merged]], 1
            ).ravel(),
        ]
        header = np.zeros(HEADER_INTS, np.int64)
        header[[WIDE_QUEUE, NARROW_QUEUE, ROWS_OFFSET, PAGES_OFFSET, MERGES_OFFSET]] = (
            HEADER_INTS + ragged.exclusive_cumsum(np.array([len(s) for s in sections]))
        )
        header[[WIDE_QUEUE + 1, NARROW_QUEUE + 1, NUM_MERGES]] = (
            num_wide,
            len(work_items) - num_wide,
            len(merged),
        )
        header[WIDE_QUEUE + 3] = wide_programs
        return np.concatenate([header, *sections], dtype=np.int32, casting="same_kind")


def compute_decode_increment(layout: npt.NDArray[np.int32]) -> npt.NDArray[np.int32]:
    """Return the per-token increment of a decode-only `layout`, valid until a sequence starts a new block."""
    increment = np.zeros_like(layout)
    work_items, rows = (
        slice(layout[WIDE_QUEUE], layout[ROWS_OFFSET]),
        slice(layout[ROWS_OFFSET] + 1, layout[PAGES_OFFSET], 3),
    )
    first_rows, *_, ends, _ = layout[work_items].reshape(-1, WORK_ITEM_INTS).T
    increment[work_items].reshape(-1, WORK_ITEM_INTS)[ends == layout[rows][first_rows] + 1, 4:6] = 1
    increment[rows] = 1
    return increment


def _choose_split_length(keys: IntArray, concurrency: float, overhead: int) -> int:
    """Return the key limit per work item that minimizes the estimated time at this `concurrency`."""
    if not len(keys):
        return _KEY_ALIGNMENT
    limits = _align_num_keys(ceil_div(keys.max(keepdims=True), _SPLIT_CANDIDATES))[:, None]
    splits = ceil_div(keys, limits)
    cost = keys / splits + overhead
    max_keys = cost.max(1)
    rounds = np.ceil((splits * (cost > 0.6 * max_keys[:, None])).sum(1) / concurrency)
    balanced_cost = (splits * cost).sum(1) / concurrency
    return int(limits[(np.maximum(rounds * max_keys, balanced_cost) + balanced_cost).argmin(), 0])


def _align_num_keys(keys: IntArray) -> IntArray:
    return ceil_div(keys, _KEY_ALIGNMENT) * _KEY_ALIGNMENT
