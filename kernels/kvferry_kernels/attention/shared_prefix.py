"""Grouping of a batch by shared prefix, so that attention reads each shared KV range once."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kvferry_kernels.math_utils import ceil_div

# For a shorter shared range, merging the partial outputs costs more than sharing saves.
MIN_SHARED_TOKENS = 256


class QuerySpan(NamedTuple):
    """The new tokens of one sequence. A batch is the concatenation of its spans' tokens.

    Two block tables have the same id at an index only if their tokens are equal up to that block's end.
    """

    block_table: "array[int]"  # 32-bit block ids
    start: int  # position of the first new token
    length: int
    num_draft_tokens: int = 0  # the trailing tokens that verification may reject


class KVRange(NamedTuple):
    """The keys at positions [begin, end) of `block_table`, read by all tokens of `span_indices`.

    `begin` is block-aligned. A range of several spans ends before the first new token of each.
    """

    block_table: "array[int]"
    begin: int
    end: int
    span_indices: list[int]


class AttentionOptions(NamedTuple):
    """A layer's deviations from standard causal attention."""

    window: int | None = None  # the number of keys that a token attends to, including its own
    cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)


DEFAULT_ATTENTION_OPTIONS = AttentionOptions()


def find_kv_ranges(
    spans: Sequence[QuerySpan], block_size: int, min_shared_tokens: int = MIN_SHARED_TOKENS
) -> list[KVRange]:
    """Partition each span's keys into nested shared ranges and one private range."""
    stride = ceil_div(min_shared_tokens, block_size)
    tables = [span.block_table for span in spans]
    num_cached_blocks = [span.start // block_size for span in spans]
    shared_ends = [0] * len(spans)
    kv_ranges = []
    pending = [(0, list(range(len(spans))))]
    while pending:
        depth, span_indices = pending.pop()
        branches = defaultdict(list)
        for i in span_indices:
            if num_cached_blocks[i] >= depth + stride:
                branches[tables[i][depth + stride - 1]].append(i)
        for branch in branches.values():
            if len(branch) == 1:
                continue
            table, shared = tables[branch[0]], min(num_cached_blocks[i] for i in branch)
            for i in branch:
                shared = _count_common_blocks(table, tables[i], depth + stride, shared)
            for i in branch:
                shared_ends[i] = shared * block_size
            kv_ranges.append(KVRange(table, depth * block_size, shared * block_size, branch))
            pending.append((shared, branch))
    kv_ranges += [
        KVRange(span.block_table, shared_ends[i], span.start + span.length, [i])
        for i, span in enumerate(spans)
    ]
    return kv_ranges


def _count_common_blocks(a: "array[int]", b: "array[int]", at_least: int, at_most: int) -> int:
    if a[at_most - 1] == b[at_most - 1]:
        return at_most
    return bisect_left(range(at_most), True, lo=at_least, key=lambda i: a[i] != b[i])
