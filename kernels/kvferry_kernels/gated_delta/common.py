"""The shapes, weights and sequence chunks that the back ends of the gated delta rule share.

Block i of a recurrent layer holds the float32 state after the last token that was computed in it. For each
key head, that is [value head of its group, value channel, key channel], followed by a ring buffer of the
convolution's last inputs: [position % (taps - 1), query | key | values].
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention.shared_prefix import QuerySpan

CHUNK_SIZE = 64  # tokens whose updates are solved together
L2_EPS = 1e-6


class GatedDeltaShape(NamedTuple):
    key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size

    @property
    def num_value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def qkv_sizes(self) -> list[int]:
        """The widths of all queries, all keys and all values."""
        return [self.key_heads * self.key_dim] * 2 + [self.num_value_heads * self.value_dim]

    @property
    def conv_channels(self) -> int:
        """The convolution's channel count per key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def recurrent_state_size(self) -> int:
        return self.group * self.value_dim * self.key_dim

    @property
    def state_size(self) -> int:
        return self.recurrent_state_size + (self.taps - 1) * self.conv_channels


class GatedDeltaWeights(NamedTuple):
    conv: torch.Tensor  # [all queries | all keys | all values, 1, tap]
    a_log: torch.Tensor  # [value head]
    dt_bias: torch.Tensor  # [value head]
    norm_weight: torch.Tensor  # [value channel], for the RMSNorm of each head's output
    eps: float


class SequenceChunk(NamedTuple):
    """Tokens [first, stop) of the batch. A span is split into chunks wherever its state is written."""

    span_start: int  # the span's first token
    start_position: int  # that token's position
    source_block: int  # the block with the span's initial state; -1 for zeros
    first: int
    stop: int
    target_block: int  # the block that receives the state after this chunk; -1 for none


def split_sequence_chunks(spans: Sequence[QuerySpan], block_size: int) -> list[SequenceChunk]:
    chunks, span_start = [], 0
    for table, start, length, num_drafts in spans:
        source = table[(start - 1) // block_size] if start else -1
        first, draft_start = span_start, span_start + length - num_drafts
        last_block = (start + length - num_drafts - 1) // block_size
        for block in range(start // block_size, last_block):
            if table[block] >= 0:
                stop = span_start + (block + 1) * block_size - start
                chunks.append(SequenceChunk(span_start, start, source, first, stop, table[block]))
                first = stop
        chunks.append(SequenceChunk(span_start, start, source, first, draft_start, table[last_block]))
        if num_drafts:
            chunks.append(SequenceChunk(span_start, start, source, draft_start, draft_start + num_drafts, -1))
        span_start += length
    return chunks


def expand_chunks_per_token(chunks: list[SequenceChunk]) -> npt.NDArray[np.int32]:
    """Return an array [token, field of the token's `SequenceChunk`]."""
    table = np.fromiter(chain.from_iterable(chunks), np.int32).reshape(len(chunks), -1)
    return table.repeat(table[:, 4] - table[:, 3], 0)
