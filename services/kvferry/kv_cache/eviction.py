"""The eviction order of cached, unreferenced blocks."""

from collections import OrderedDict
from collections.abc import Iterable

# The additional age at which a high-priority block is evicted, as a multiple of the queue's length.
_RETENTION_BONUS = 1.0
_REUSE_HIT_RATIO = 0.75
OFFLOAD_WATERMARK = 0.08  # The fraction of a pool that is kept reclaimable by offloading it in advance.


def is_reuse_likely(cached_tokens: int, num_tokens: int) -> bool:
    """A prompt that is mostly cached is about twice as likely as other prompts to be continued."""
    return cached_tokens >= _REUSE_HIT_RATIO * num_tokens


class EvictionQueue:
    """An LRU queue with two exceptions.

    Offloaded blocks are evicted before all others. Blocks with retention priority are evicted later than
    others of the same age, but they are never pinned.
    """

    def __init__(self) -> None:
        self._offloaded: OrderedDict[int, int] = (
            OrderedDict()
        )  # Each queue maps a block to its insertion time.
        self._normal: OrderedDict[int, int] = OrderedDict()
        self._high_priority: OrderedDict[int, int] = OrderedDict()
        self._queue_by_block: dict[int, OrderedDict[int, int]] = {}
        self._high_priority_blocks: set[int] = set()
        self._clock = 0

    def __len__(self) -> int:
        return len(self._queue_by_block)

    @property
    def num_offloaded(self) -> int:
        return len(self._offloaded)

    def count_members(self, blocks: Iterable[int]) -> int:
        return sum(map(self._queue_by_block.__contains__, blocks))

    def add(self, block: int, is_offloaded: bool = False) -> None:
        queue = (
            self._offloaded
            if is_offloaded
            else self._high_priority
            if block in self._high_priority_blocks
            else self._normal
        )
        self._queue_by_block[block] = queue
        queue[block] = self._clock = self._clock + 1

    def remove(self, block: int) -> None:
        del self._queue_by_block.pop(block)[block]

    def touch(self, blocks: Iterable[int]) -> None:
        """Mark those of `blocks` that are in the queue as most recently used."""
        for block in blocks:
            if (queue := self._queue_by_block.get(block)) is not None:
                del queue[block]
                self.add(block)

    def raise_retention_priority(self, block: int) -> None:
        """Give `block` retention priority for as long as it is cached, even while it is referenced."""
        self._high_priority_blocks.add(block)
        if self._queue_by_block.get(block) is self._normal:
            self.remove(block)
            self.add(block)

    def has_retention_priority(self, block: int) -> bool:
        return block in self._high_priority_blocks

    def peek_victim(self, skip_offloaded: bool = False) -> int:
        if self._offloaded and not skip_offloaded:
            return next(iter(self._offloaded))
        if not (self._normal and self._high_priority):
            return next(iter(self._normal or self._high_priority))
        normal_block, priority_block = next(iter(self._normal)), next(iter(self._high_priority))
        has_expired = (
            self._high_priority[priority_block] + _RETENTION_BONUS * len(self) < self._normal[normal_block]
        )
        return priority_block if has_expired else normal_block

    def reset_priority(self, block: int) -> None:
        """Clear the retention priority of `block`, which is no longer cached."""
        self._high_priority_blocks.discard(block)
