"""The reference-counted blocks of one worker or tier, with a cache from block hash to block."""

from collections.abc import Iterable
from itertools import takewhile

from kvferry.kv_cache.eviction import EvictionQueue


class BlockPool:
    """Every block is free, in use (referenced), or evictable (cached and unreferenced)."""

    def __init__(self, blocks: Iterable[int] = ()) -> None:
        self._free_blocks: list[int] = []
        self._ref_counts: dict[int, int] = {}
        self._eviction_queue = EvictionQueue()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._changed_hashes: dict[bytes, None] = {}
        self.add_blocks(blocks)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_by_hash

    @property
    def num_used_blocks(self) -> int:
        return len(self._ref_counts)

    @property
    def num_evictable_blocks(self) -> int:
        return len(self._eviction_queue)

    @property
    def num_available_blocks(self) -> int:
        return len(self._free_blocks) + len(self._eviction_queue)

    @property
    def num_reclaimable_blocks(self) -> int:
        """The number of available blocks that can be reused without losing the only copy of any KV."""
        return len(self._free_blocks) + self._eviction_queue.num_offloaded

    @property
    def num_total_blocks(self) -> int:
        return self.num_available_blocks + self.num_used_blocks

    def add_blocks(self, blocks: Iterable[int]) -> None:
        self._free_blocks += sorted(blocks, reverse=True)

    def remove_blocks(self, num_blocks: int) -> list[int]:
        """Remove `num_blocks` available blocks. They are sorted, so that adjacent ones share a descriptor."""
        while len(self._free_blocks) < num_blocks:
            self.evict(self._hash_by_block[self._eviction_queue.peek_victim()])
        num_remaining = len(self._free_blocks) - num_blocks
        blocks = sorted(self._free_blocks[num_remaining:])
        del self._free_blocks[num_remaining:]
        return blocks

    def allocate(self, num_blocks: int) -> list[int]:
        blocks = self.remove_blocks(num_blocks)
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def get_cached_blocks(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix of `keys`."""
        return [self._block_by_hash[key] for key in takewhile(self._block_by_hash.__contains__, keys)]

    def get_block_hash(self, block: int) -> bytes:
        return self._hash_by_block[block]

    def count_evictable(self, blocks: Iterable[int]) -> int:
        return self._eviction_queue.count_members(blocks)

    def acquire(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            ref_count = self._ref_counts.get(block, 0)
            self._ref_counts[block] = ref_count + 1
            if not ref_count:
                self._eviction_queue.remove(block)

    def acquire_eviction_candidates(self, num_blocks: int) -> list[int]:
        """Acquire up to `num_blocks` of the blocks that are next in eviction order and not offloaded."""
        blocks = []
        for _ in range(min(num_blocks, self.num_available_blocks - self.num_reclaimable_blocks)):
            blocks.append(self._eviction_queue.peek_victim(skip_offloaded=True))
            self.acquire(blocks[-1:])
        return blocks

    def release(self, blocks: Iterable[int], is_offloaded: bool = False) -> None:
        """Release `blocks`, which are evicted in this order. `is_offloaded` moves them before all others."""
        for block in blocks:
            if (ref_count := self._ref_counts[block]) > 1:
                self._ref_counts[block] = ref_count - 1
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                self._eviction_queue.add(block, is_offloaded)
            else:
                self._free_blocks.append(block)

    def touch(self, blocks: Iterable[int]) -> None:
        """Update the eviction order as if `blocks` were acquired and then released."""
        self._eviction_queue.touch(blocks)

    def raise_retention_priority(self, blocks: Iterable[int]) -> None:
        """Delay the eviction of the cached `blocks`, which are likely to be reused."""
        for block in blocks:
            self._eviction_queue.raise_retention_priority(block)

    def has_retention_priority(self, block: int) -> bool:
        return self._eviction_queue.has_retention_priority(block)

    def cache_block(self, block: int, key: bytes) -> None:
        """Cache a full, referenced `block` under `key`, unless another block is cached under it."""
        if key not in self._block_by_hash:
            self._block_by_hash[key] = block
            self._hash_by_block[block] = key
            self._changed_hashes[key] = None

    def evict(self, key: bytes) -> None:
        """Remove `key` from the cache. References to its block remain valid."""
        if (block := self._block_by_hash.pop(key, None)) is not None:
            del self._hash_by_block[block]
            self._changed_hashes[key] = None
            self._eviction_queue.reset_priority(block)
            if block not in self._ref_counts:
                self._eviction_queue.remove(block)
                self._free_blocks.append(block)

    def get_cached_hashes(self) -> list[bytes]:
        return list(self._block_by_hash)

    def take_changed_hashes(self) -> list[bytes]:
        """Return the keys that were stored or removed since the previous call."""
        changed, self._changed_hashes = self._changed_hashes, {}
        return list(changed)
