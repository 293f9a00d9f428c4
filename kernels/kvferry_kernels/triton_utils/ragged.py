"""Vectorized construction of the index tables that kernels read from a step's spans."""

from collections.abc import Sequence

import numpy as np
import torch

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.math_utils import IntArray, ceil_div

LAYOUT_BUFFER_INTS = 1 << 22
# The header indices of the layout in `mla.triton_indexer`.
ROUNDS_OFFSET, TOKENS_OFFSET, JOBS_OFFSET, PAGES_OFFSET = range(4)


def expand_groups(counts: IntArray) -> tuple[IntArray, IntArray]:
    """For consecutive groups of sizes `counts`, return each element's group and its index in that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - exclusive_cumsum(counts)[groups]


def exclusive_cumsum(counts: IntArray) -> IntArray:
    return np.cumsum(counts) - counts


def expand_spans(spans: Sequence[QuerySpan]) -> tuple[IntArray, IntArray, IntArray]:
    """Return each token's span index, its index in that span, and its key count."""
    span, index = expand_groups(np.array([span.length for span in spans]))
    return span, index, np.array([span.start for span in spans])[span] + index + 1


def concat_block_tables(spans: Sequence[QuerySpan]) -> tuple[IntArray, IntArray]:
    """Return the concatenated block tables, and the offset of each."""
    tables = [np.frombuffer(span.block_table, np.int32) for span in spans]
    return np.concatenate(tables), exclusive_cumsum(np.array([len(table) for table in tables]))


def split_lengths(lengths: IntArray, num_splits: IntArray, unit: int) -> tuple[IntArray, IntArray, IntArray]:
    """Split each length into at most `num_splits` multiples of `unit`. Return (length index, begin, end)."""
    units = ceil_div(lengths, unit)
    num_splits = np.minimum(np.maximum(num_splits, 1), units)
    length_index, index = expand_groups(num_splits)
    begin, end = ((index + edge) * units[length_index] // num_splits[length_index] * unit for edge in (0, 1))
    return length_index, begin, np.minimum(end, lengths[length_index])


def upload_layout(layout: torch.Tensor, header: IntArray, sections: dict[int, IntArray]) -> torch.Tensor:
    """Upload `header` and `sections`, with each section's offset stored in `header` at the section's key.

    If they do not fit in `layout`, return a new tensor, which no CUDA graph has captured.
    """
    header[list(sections)] = len(header) + exclusive_cumsum(
        np.array([section.size for section in sections.values()])
    )
    arrays = [header, *(section.ravel() for section in sections.values())]
    packed = torch.from_numpy(np.concatenate(arrays, dtype=np.int32))
    layout = layout if len(packed) <= len(layout) else layout.new_empty(len(packed))
    layout[: len(packed)].copy_(packed.pin_memory() if layout.is_cuda else packed, non_blocking=True)
    return layout
