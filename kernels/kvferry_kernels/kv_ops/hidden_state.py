"""Provides each token with the hidden state of the preceding token, across steps and workers.

Each block stores the hidden state of its last computed token, in a cache of [block, channel]. That state
depends only on the tokens up to the block's end, so it is cached and transferred with the block.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops import triton_hidden_state as gpu
from kvferry_kernels.math_utils import ceil_div

_READ_ROW, _WRITE_ROW = range(2)


class HiddenStateMetadataBuilder:
    """The builder is also the metadata: `block_ids` has each token's block to read and to write, or -1."""

    def __init__(self, block_size: int, max_tokens: int, device: torch.device) -> None:
        self._block_size = block_size
        self.block_ids = torch.full((2, ceil_div(max_tokens, 4) * 4), -1, dtype=torch.int32, device=device)

    def get_capture_metadata(self, num_tokens: int) -> list["HiddenStateMetadataBuilder"]:
        return [self]

    def build(self, spans: Sequence[QuerySpan]) -> "HiddenStateMetadataBuilder":
        block_size, blocks, row = self._block_size, np.full(self.block_ids.shape, -1, np.int32), 0
        for span in spans:
            end = span.start + span.length
            if span.start:
                blocks[_READ_ROW, row] = span.block_table[(span.start - 1) // block_size]
            for index in range(span.start // block_size, ceil_div(end, block_size)):
                blocks[_WRITE_ROW, row + min((index + 1) * block_size, end) - 1 - span.start] = (
                    span.block_table[index]
                )
            row += span.length
        packed = torch.from_numpy(blocks)
        self.block_ids.copy_(packed.pin_memory() if self.block_ids.is_cuda else packed, non_blocking=True)
        return self


def load_previous_hidden_states(
    layer: LayerCache[HiddenStateMetadataBuilder], previous: torch.Tensor
) -> torch.Tensor:
    """Load the cached state into `previous` for the first token of each span that continues a sequence."""
    copy_rows(previous, layer.cache, layer.metadata.block_ids[_READ_ROW, : len(previous)], to_cache=False)
    return previous


def shift_hidden_states(layer: LayerCache[HiddenStateMetadataBuilder], states: torch.Tensor) -> torch.Tensor:
    """Cache `states`, and return each token's preceding state, which is arbitrary at position 0."""
    previous = load_previous_hidden_states(layer, states.roll(1, 0))
    copy_rows(states, layer.cache, layer.metadata.block_ids[_WRITE_ROW, : len(states)], to_cache=True)
    return previous


def copy_rows(rows: torch.Tensor, cache: torch.Tensor, blocks: torch.Tensor, to_cache: bool) -> None:
    """Copy between `rows[i]` and `cache[blocks[i]]`, skipping each row whose block is -1."""
    if rows.is_cuda:
        return gpu.copy_rows(rows, cache, blocks, to_cache)
    mask = blocks >= 0
    if to_cache:
        cache[blocks[mask]] = rows[mask].to(cache.dtype)
    else:
        rows[mask] = cache[blocks[mask]].to(rows.dtype)
