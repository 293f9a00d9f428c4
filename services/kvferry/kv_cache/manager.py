"""Prefix cache lookup and block allocation for all KV cache groups, which share one block pool."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvferry.core.math_utils import ceil_div
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.block_table import NULL_BLOCK, BlockIndex, BlockTables, KVRetention, make_group_hash

_HEADROOM_BLOCKS = 2  # For each full-attention group of a decoding sequence. A windowed group gets one.


class PrefixCacheHit(NamedTuple):
    num_blocks: int  # The length of the longest prefix from which every group can continue.
    num_full_attention_blocks: int  # The length of the prefix that the full-attention groups have cached.
    block_ids: list[list[int]]  # For each group, the blocks that it keeps of those `num_blocks`.


@dataclass(eq=False, slots=True)
class BlockLease:
    """Blocks that are held without a sequence: a cached prefix that a peer reads, or scratch memory."""

    request_id: str  # The request on whose behalf the blocks are held.
    block_tables: BlockTables
    block_size: int
    root_hash: bytes
    block_hashes: list[bytes]  # Empty for scratch memory.

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the blocks hold. It is 0 while the lease waits for admission."""
        return len(self.block_tables) * self.block_size

    def get_prefix_hash(self, num_tokens: int) -> bytes:
        """Return the hash of the first `num_tokens`, which must be a multiple of `block_size`."""
        return self.block_hashes[num_tokens // self.block_size - 1] if num_tokens else self.root_hash


class KVCacheManager:
    """Owns the block pool. Lengths and indices count blocks, and positions count tokens.

    A windowed group allocates blocks as steps reach them, and frees those that leave its window.
    """

    def __init__(self, block_pool: BlockPool, retentions: Sequence[KVRetention], block_size: int) -> None:
        self.block_pool = block_pool
        self.block_size = block_size
        self.has_recurrent_state = any(retention.is_recurrent for retention in retentions)
        self.windowed_groups = [
            group for group, retention in enumerate(retentions) if retention.lookback_tokens is not None
        ]
        self._full_attention_groups = [
            group for group, retention in enumerate(retentions) if retention.lookback_tokens is None
        ]
        self._retentions = retentions

    def create_block_tables(self) -> BlockTables:
        num_headroom_blocks = _HEADROOM_BLOCKS * len(self._full_attention_groups) + len(self.windowed_groups)
        return BlockTables(self._retentions, self.block_size, num_headroom_blocks)

    def create_lease(self, request_id: str) -> BlockLease:
        """Return an empty lease, for `Scheduler.add_lease`."""
        return BlockLease(request_id, self.create_block_tables(), self.block_size, b"", [])

    def lease_cached_prefix(self, request_id: str, root_hash: bytes, block_hashes: list[bytes]) -> BlockLease:
        """Hold the longest cached prefix of `block_hashes` until `free(lease.block_tables)` is called."""
        tables = self.create_block_tables()
        self.acquire_cache_hit(tables, self.find_longest_cache_hit(block_hashes))
        return BlockLease(request_id, tables, self.block_size, root_hash, block_hashes)

    def get_min_num_blocks(self, num_tokens: int) -> int:
        """Return the minimum number of blocks with which a sequence can reach `num_tokens`."""
        return sum(retention.get_num_blocks(num_tokens, self.block_size) for retention in self._retentions)

    def find_longest_cache_hit(self, block_hashes: list[bytes]) -> PrefixCacheHit:
        """Return the longest cached prefix of `block_hashes` from which every group can continue."""
        pool = self.block_pool
        cached = {
            group: pool.get_cached_blocks(_get_group_hashes(block_hashes, group))
            for group in self._full_attention_groups
        }
        length = full_attention_length = min(map(len, cached.values()), default=len(block_hashes))
        if self.windowed_groups:
            length = self._find_window_match_end(block_hashes, 0, length, pool.__contains__)
        for group in self.windowed_groups:
            window = block_hashes[self._get_first_block_index(group, length * self.block_size) : length]
            cached[group] = pool.get_cached_blocks(_get_group_hashes(window, group))
        block_ids = [cached[group][:length] for group in range(len(self._retentions))]
        return PrefixCacheHit(length, full_attention_length, block_ids)

    def find_match_end(
        self, block_hashes: list[bytes], start: int, end: int, is_cached: Callable[[bytes], bool]
    ) -> int:
        """Return the greatest length in [start, end] that blocks for which `is_cached` holds can reach."""
        for group in self._full_attention_groups:
            misses = (i for i in range(start, end) if not is_cached(make_group_hash(block_hashes[i], group)))
            end = next(misses, end)
        return self._find_window_match_end(block_hashes, start, end, is_cached)

    def get_num_blocks_to_allocate(self, hit: PrefixCacheHit, num_tokens: int) -> int:
        """Return the number of available blocks that are needed to start from `hit` and reach `num_tokens`.

        The hit's windows and the final windows are both counted, unless the pool is too small for both.
        """
        pool = self.block_pool
        num_evictable = sum(map(pool.count_evictable, hit.block_ids))
        num_blocks = num_evictable + self.get_min_num_blocks(num_tokens - hit.num_blocks * self.block_size)
        if num_blocks <= pool.num_total_blocks:
            return num_blocks
        return max(self.get_min_num_blocks(num_tokens), pool.num_total_blocks)

    def acquire_cache_hit(
        self, tables: BlockTables, hit: PrefixCacheHit, checkpoints: Iterable[int] = ()
    ) -> None:
        """Fill the empty `tables` from `hit`. The windows that end at `checkpoints` will stay cached."""
        for table, block_ids in zip(tables.block_ids, hit.block_ids, strict=True):
            self.block_pool.acquire(block_ids)
            table.extend([NULL_BLOCK] * (hit.num_blocks - len(block_ids)) + block_ids)
        tables.num_cached_blocks = hit.num_blocks
        tables.trimmed_position = hit.num_blocks * self.block_size
        tables.checkpoints = {hit.num_blocks, hit.num_full_attention_blocks, *checkpoints}

    def reserve_blocks(self, tables: BlockTables, num_tokens: int) -> None:
        """Allocate the full-attention blocks for `num_tokens`, and reserve those of the windowed groups.

        The caller must have checked that `get_num_blocks_to_allocate` blocks are available.
        """
        num_new_tokens = num_tokens - len(tables) * self.block_size
        tables.num_reserved_blocks = sum(
            self._retentions[group].get_num_blocks(num_new_tokens, self.block_size)
            for group in self.windowed_groups
        )
        self.allocate_slots(tables, num_tokens)

    def allocate_slots(self, tables: BlockTables, num_tokens: int) -> bool:
        """Extend `tables` to cover `num_tokens`. If too few blocks are available, return False instead."""
        num_missing_tokens = num_tokens - len(tables.block_ids[0]) * self.block_size
        if num_missing_tokens <= 0:
            return True
        pool, num_blocks = self.block_pool, ceil_div(num_missing_tokens, self.block_size)
        if num_blocks * len(self._full_attention_groups) > pool.num_available_blocks:
            return False
        for table, retention in zip(tables.block_ids, self._retentions, strict=True):
            is_windowed = retention.lookback_tokens is not None
            table.extend([NULL_BLOCK] * num_blocks if is_windowed else pool.allocate(num_blocks))
        return True

    def allocate_window_blocks(
        self,
        tables: BlockTables,
        start: int,
        end: int,
        num_draft_tokens: int = 0,
        min_available_blocks: int = 0,
    ) -> bool:
        """Advance the windows for a step over tokens [start, end), unless `min_available_blocks` forbids it.

        The blocks that leave a window are freed, so `cache_full_blocks` must be called first.
        """
        self._remove_skipped_blocks(tables, start)
        block_size, block_indices = self.block_size, []
        first_index, end_index = start // block_size, ceil_div(end, block_size)
        for group in self.windowed_groups:
            if self._retentions[group].is_recurrent:
                lengths = {end_index, end // block_size, *tables.checkpoints}
                block_indices += [(group, n - 1) for n in lengths if first_index < n <= end_index]
            else:
                indices = range(first_index, ceil_div(end + num_draft_tokens, block_size))
                block_indices += [(group, index) for index in indices]
        return self._allocate_missing_blocks(tables, block_indices, min_available_blocks)

    def allocate_receive_blocks(self, tables: BlockTables, start: int, end: int) -> bool:
        """Allocate the blocks in which the windowed groups receive the KV of tokens [start, end)."""
        self._remove_skipped_blocks(tables, start)
        # Free the blocks of any failed transfer, which would otherwise be cached as if they held valid KV.
        for group in self.windowed_groups:
            self._free_window_blocks(tables, group, range(start // self.block_size, len(tables)))
        return self._allocate_missing_blocks(tables, tables.get_block_indices(start, end))

    def replace_blocks(
        self, tables: BlockTables, block_indices: list[BlockIndex], block_ids: list[int]
    ) -> None:
        """Replace the unfilled blocks at `block_indices` with the cached blocks `block_ids`."""
        self.block_pool.acquire(block_ids)
        self.block_pool.release(tables.get_block_ids(block_indices))
        for (group, index), block_id in zip(block_indices, block_ids, strict=True):
            tables.block_ids[group][index] = block_id

    def cache_full_blocks(self, tables: BlockTables, block_hashes: list[bytes], num_blocks: int) -> None:
        """Add the first `num_blocks` blocks of each table to the prefix cache."""
        for group, table in enumerate(tables.block_ids):
            for index in range(tables.num_cached_blocks, num_blocks):
                if table[index] != NULL_BLOCK:
                    self.block_pool.cache_block(table[index], make_group_hash(block_hashes[index], group))
        tables.num_cached_blocks = max(tables.num_cached_blocks, num_blocks)

    def raise_retention_priority(self, block_hashes: list[bytes]) -> None:
        """Delay the eviction of the longest cached prefix of `block_hashes`."""
        for block_ids in self.find_longest_cache_hit(block_hashes).block_ids:
            self.block_pool.raise_retention_priority(reversed(block_ids))

    def free(self, tables: BlockTables) -> None:
        """Release all blocks in reverse order, so that a block is evicted before the blocks of its prefix."""
        for table in reversed(tables.block_ids):
            self.block_pool.release(block_id for block_id in reversed(table) if block_id != NULL_BLOCK)
        tables.clear()

    def _get_first_block_index(self, group: int, position: int) -> int:
        return self._retentions[group].get_first_block_index(position, self.block_size)

    def _find_window_match_end(
        self, block_hashes: list[bytes], start: int, end: int, is_cached: Callable[[bytes], bool]
    ) -> int:
        """Apply `find_match_end` to the windowed groups only."""
        while end > start:
            misses = (
                index
                for group in self.windowed_groups
                for index in range(max(self._get_first_block_index(group, end * self.block_size), start), end)
                if not is_cached(make_group_hash(block_hashes[index], group))
            )
            if (miss_index := next(misses, None)) is None:
                return end
            end = miss_index  # Every window that ends between the two indices contains the same miss.
        return start

    def _allocate_missing_blocks(
        self, tables: BlockTables, block_indices: list[BlockIndex], min_available_blocks: int = 0
    ) -> bool:
        missing = [(group, i) for group, i in block_indices if tables.block_ids[group][i] == NULL_BLOCK]
        if len(missing) > max(self.block_pool.num_available_blocks - min_available_blocks, 0):
            return False
        tables.num_reserved_blocks = max(tables.num_reserved_blocks - len(missing), 0)
        for (group, index), block_id in zip(missing, self.block_pool.allocate(len(missing)), strict=True):
            tables.block_ids[group][index] = block_id
        return True

    def _remove_skipped_blocks(self, tables: BlockTables, position: int) -> None:
        """Free the blocks that are outside their windows at `position`."""
        if position // self.block_size > tables.trimmed_position // self.block_size:
            for group in self.windowed_groups:
                start = self._get_first_block_index(group, tables.trimmed_position)
                end = self._get_first_block_index(group, position)
                self._free_window_blocks(tables, group, range(start, end))
            tables.trimmed_position = position

    def _free_window_blocks(self, tables: BlockTables, group: int, indices: range) -> None:
        """Free blocks of `group`. They are evicted first, unless they are in the window of a checkpoint."""
        table = tables.block_ids[group]
        for index in indices:
            if table[index] != NULL_BLOCK:
                is_checkpointed = any(
                    self._get_first_block_index(group, length * self.block_size) <= index < length
                    for length in tables.checkpoints
                )
                self.block_pool.release([table[index]], is_offloaded=not is_checkpointed)
                table[index] = NULL_BLOCK


def _get_group_hashes(block_hashes: list[bytes], group: int) -> Iterable[bytes]:
    return (make_group_hash(block_hash, group) for block_hash in block_hashes) if group else block_hashes
