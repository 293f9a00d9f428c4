"""The Numba attention back end, which divides a step into work items for the threads.

A row is one query head of one token over one KV range. A work item has up to `MAX_WORK_ITEM_ROWS` rows of
one range. A partial is the rows of one token that share a KV head and a range.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention import numba_kernel
from kvferry_kernels.attention.numba_kernel import MAX_WORK_ITEM_ROWS
from kvferry_kernels.attention.shared_prefix import KVRange, QuerySpan, find_kv_ranges
from kvferry_kernels.attention.torch_backend import attend_kv_range
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.math_utils import IntArray, ceil_div
from kvferry_kernels.numba_utils.simd import LANES

_SPLIT_KEYS = 1024  # keys per work item in a range with few rows


class WorkTables(NamedTuple):
    work_items: IntArray  # [work item, (offset in `block_ids`, first key, end key, first row, row count)]
    block_ids: npt.NDArray[np.int32]
    partials: IntArray  # [partial, (token, first visible key, end of visible keys)]
    partials_by_token: IntArray  # indices into `partials`, sorted by token
    token_offsets: IntArray  # each token's start in `partials_by_token`
    partial_outputs: npt.NDArray[np.float32]  # [key head, row, channels | log-sum-exp]


class NumbaAttentionMetadata(NamedTuple):
    backend: "NumbaAttentionBackend"
    tables: WorkTables


class NumbaAttentionBackend:
    def __init__(self, cache: torch.Tensor, num_heads: int, window: int | None) -> None:
        _, _, self._num_kv_heads, self._block_size, self._head_dim = cache.shape
        self._group_size, self._window = num_heads // self._num_kv_heads, window

    def build(self, spans: Sequence[QuerySpan]) -> NumbaAttentionMetadata:
        query_starts, group = [0, *accumulate(span.length for span in spans)], self._group_size
        ends = np.array([p + 1 for span in spans for p in range(span.start, span.start + span.length)])
        starts = np.maximum(ends - self._window, 0) if self._window else np.zeros_like(ends)
        work_items, block_tables, partial_tokens, offset = [], [], list[int](), 0
        for table, begin, end, span_indices in self._find_kv_ranges(spans):
            tokens = [token for i in span_indices for token in range(query_starts[i], query_starts[i + 1])]
            num_rows = len(tokens) * group
            step = _SPLIT_KEYS if num_rows <= MAX_WORK_ITEM_ROWS else end
            for key in range(begin, end, step):
                for row in range(0, num_rows, MAX_WORK_ITEM_ROWS):
                    last = min(row + MAX_WORK_ITEM_ROWS, num_rows) - 1
                    visible_end = ends[tokens[last // group]] if len(span_indices) == 1 else end
                    first = max(key, starts[tokens[row // group]] // self._block_size * self._block_size)
                    work_items.append(
                        (
                            offset,
                            first,
                            min(key + step, visible_end),
                            len(partial_tokens) * group + row,
                            last + 1 - row,
                        )
                    )
                partial_tokens += tokens
            block_tables.append(np.frombuffer(table, np.int32))
            offset += len(table)
        work_items.sort(key=lambda item: (item[1] - item[2]) * ceil_div(item[4], LANES))
        token_indices = np.array(partial_tokens)
        tables = WorkTables(
            np.array(work_items),
            np.concatenate(block_tables),
            np.stack([token_indices, starts[token_indices], ends[token_indices]], 1),
            token_indices.argsort(kind="stable"),
            np.r_[0, np.bincount(token_indices).cumsum()],
            np.empty((self._num_kv_heads, len(partial_tokens) * group, self._head_dim + 1), np.float32),
        )
        return NumbaAttentionMetadata(self, tables)

    def forward(
        self, q: torch.Tensor, layer: LayerCache[NumbaAttentionMetadata], scale: float
    ) -> torch.Tensor:
        return numba_kernel.paged_attention(q, layer.cache, layer.metadata.tables, scale)

    forward_range = staticmethod(attend_kv_range)

    def _find_kv_ranges(self, spans: Sequence[QuerySpan]) -> list[KVRange]:
        if not self._window:
            return find_kv_ranges(spans, self._block_size)
        return [
            KVRange(
                table,
                max(start - self._window + 1, 0) // self._block_size * self._block_size,
                start + length,
                [i],
            )
            for i, (table, start, length, _) in enumerate(spans)
        ]
