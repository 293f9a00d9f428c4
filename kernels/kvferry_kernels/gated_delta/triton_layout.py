"""The int32 layout of a recurrent group's step, which lets one CUDA graph serve any batch.

The header is followed by each token's `SequenceChunk`, and then by three lists of token ranges (first, end):
  SHORT_SPANS  spans that are processed token by token
  LONG_SPANS   spans that are processed in chunks
  CHUNKS       the fixed-size chunks of the long spans
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.gated_delta.common import CHUNK_SIZE, expand_chunks_per_token, split_sequence_chunks

# Header indices. SHORT_SPANS, LONG_SPANS and CHUNKS each index a pair (offset, count).
NUM_TOKENS, SHORT_SPANS, LONG_SPANS, CHUNKS, HEADER_INTS = 0, 1, 3, 5, 8
SPAN_START, START_POSITION, SOURCE_BLOCK, _, STOP, TARGET_BLOCK, SEQUENCE_CHUNK_INTS = range(7)
MAX_RECURRENT_TOKENS = 16


def get_chunk_size(dtype: torch.dtype) -> int:
    """IEEE float32 dots do not use tensor cores, and large ones take minutes to compile."""
    return CHUNK_SIZE if dtype.itemsize == 2 else 16


class DeltaLayout:
    """The static buffer that the kernels read."""

    def __init__(self, device: torch.device, dtype: torch.dtype, block_size: int, max_tokens: int) -> None:
        self._block_size = block_size
        self._chunk_size = get_chunk_size(dtype)
        self.buffer = torch.zeros(
            HEADER_INTS + (SEQUENCE_CHUNK_INTS + 4) * max_tokens, dtype=torch.int32, device=device
        )

    def upload(self, spans: Sequence[QuerySpan]) -> None:
        sequence_chunks = split_sequence_chunks(spans, self._block_size)
        short_spans: list[int] = []
        long_spans: list[int] = []
        end = 0
        for span in spans:
            (short_spans if span.length <= MAX_RECURRENT_TOKENS else long_spans).extend(
                (end, end := end + span.length)
            )
        chunks, long_span_starts = [], set(long_spans[::2])
        for chunk in sequence_chunks if long_spans else ():
            if chunk.span_start in long_span_starts:
                for first in range(chunk.first, chunk.stop, self._chunk_size):
                    chunks += [first, min(first + self._chunk_size, chunk.stop)]
        header, offset = [end], HEADER_INTS + SEQUENCE_CHUNK_INTS * end
        for ranges in short_spans, long_spans, chunks:
            header += [offset, len(ranges) // 2]
            offset += len(ranges)
        sections: list[npt.ArrayLike] = [
            [*header, 0],
            expand_chunks_per_token(sequence_chunks).ravel(),
            short_spans + long_spans + chunks,
        ]
        packed = torch.from_numpy(np.concatenate(sections, dtype=np.int32, casting="same_kind"))
        self.buffer[:offset].copy_(packed.pin_memory() if self.buffer.is_cuda else packed, non_blocking=True)
