"""The block tables of a sequence: one table for each KV cache group.

A windowed group (sliding-window or recurrent layers) reads only its last few blocks, and its table
holds `NULL_BLOCK` at the other indices. `KVCacheManager` makes every change to a table.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvferry.core.math_utils import ceil_div

NULL_BLOCK = -1

BlockIndex = tuple[int, int]  # A group, and an index into that group's table.


class KVRetention(NamedTuple):
    """Specifies which blocks of a sequence a KV cache group has to keep."""

    lookback_tokens: int | None = None  # The number of earlier tokens that a step reads. None means all.
    is_recurrent: bool = False  # A block holds only the state after its last computed token.

    def get_first_block_index(self, position: int, block_size: int) -> int:
        """Return the index of the first block that a sequence keeps after `position` computed tokens."""
        if self.lookback_tokens is None:
            return 0
        return max(position - position % block_size - self.lookback_tokens, 0) // block_size

    def get_num_blocks(self, num_tokens: int, block_size: int) -> int:
        """Return the number of blocks that the group needs for a sequence of `num_tokens`."""
        num_blocks = ceil_div(num_tokens, block_size)
        if self.lookback_tokens is None:
            return num_blocks
        return min(num_blocks, ceil_div(self.lookback_tokens, block_size) + 1)


FULL_RETENTION = KVRetention()
RECURRENT_RETENTION = KVRetention(1, is_recurrent=True)


def make_group_hash(block_hash: bytes, group: int) -> bytes:
    """Return the cache key of a block in `group`. Group 0 uses `block_hash`, which routers look up."""
    return block_hash[:-1] + bytes([block_hash[-1] ^ group]) if group else block_hash


class BlockTables:
    """The blocks of one sequence or lease. Lengths and indices count blocks, and positions count tokens."""

    def __init__(self, retentions: Sequence[KVRetention], block_size: int, num_headroom_blocks: int) -> None:
        self._retentions = retentions
        self._block_size = block_size
        self.num_headroom_blocks = num_headroom_blocks  # Kept available for a decoding sequence's growth.
        self.clear()

    def __len__(self) -> int:
        return len(self.block_ids[0])

    def clear(self) -> None:
        """Start with empty tables. A step that is in flight keeps its reference to the previous ones."""
        self.block_ids = [array("i") for _ in self._retentions]
        self.num_reserved_blocks = 0  # Reserved for the windowed groups at admission, and not yet allocated.
        self.num_cached_blocks = 0
        self.trimmed_position = 0  # The windows have advanced to this position.
        self.checkpoints: set[int] = set()  # Lengths at which other prompts are likely to diverge.

    def get_block_indices(self, start: int, end: int) -> list[BlockIndex]:
        """Return the blocks that a transfer must fill to advance from position `start` to `end`."""
        block_size = self._block_size
        return [
            (group, index)
            for group, retention in enumerate(self._retentions)
            for index in range(
                max(start // block_size, retention.get_first_block_index(end, block_size)),
                ceil_div(end, block_size),
            )
        ]

    def get_block_ids(self, block_indices: Iterable[BlockIndex]) -> list[int]:
        return [self.block_ids[group][index] for group, index in block_indices]
