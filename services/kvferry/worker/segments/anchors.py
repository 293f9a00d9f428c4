"""The pool of anchors for each template slot. Their KV is in the `SegmentRunCache`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.core.segments import Anchor

MAX_ANCHORS_PER_POOL = 20
_PRUNING_WINDOW = 5


@dataclass(eq=False, slots=True)
class AnchorEntry:
    anchor: Anchor
    block_hashes: list[bytes]


class AnchorPools:
    """Holds the pools. Updates apply immediately, also while other requests are running.

    `discard` is called with the block hashes of each removed anchor.
    """

    def __init__(self, discard: Callable[[list[bytes]], None]) -> None:
        self.num_blocks = 0
        self._discard = discard
        self._pools: OrderedDict[bytes, list[AnchorEntry]] = OrderedDict()  # In LRU order.

    def get_entries(self, slot: bytes) -> list[AnchorEntry]:
        """Return the anchors of `slot`, oldest first."""
        if slot in self._pools:
            self._pools.move_to_end(slot)
        return list(self._pools.get(slot, ()))

    def add(self, slot: bytes, entry: AnchorEntry, max_blocks: int) -> None:
        """Add `entry`, and evict from the least recently used pools until all fit in `max_blocks`."""
        if len(pool := self.get_entries(slot)) >= MAX_ANCHORS_PER_POOL:
            self.remove(slot, _select_victim(pool))
        self._pools.setdefault(slot, []).append(entry)
        self.num_blocks += len(entry.block_hashes)
        while self.num_blocks > max_blocks:
            lru_slot, pool = next(iter(self._pools.items()))
            self.remove(lru_slot, _select_victim(pool))

    def remove(self, slot: bytes, entry: AnchorEntry) -> None:
        if entry in (pool := self._pools.get(slot, [])):
            pool.remove(entry)
            self.num_blocks -= len(entry.block_hashes)
            self._discard(entry.block_hashes)
            if not pool:
                del self._pools[slot]


def _select_victim(pool: list[AnchorEntry]) -> AnchorEntry:
    """Return the least used of the oldest anchors. Newer ones have not had time to collect uses."""
    return min(pool[:_PRUNING_WINDOW], key=lambda entry: entry.anchor.uses)
