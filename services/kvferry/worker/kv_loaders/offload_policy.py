"""Decides how many blocks to offload, and whether to load them. Workers and the simulator share it."""

from dataclasses import dataclass

from kvferry.core.config import MAX_RESTORE_TIME_RATIO
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.eviction import OFFLOAD_WATERMARK


@dataclass(frozen=True)
class OffloadPolicy:
    watermark: float = OFFLOAD_WATERMARK  # The fraction of the pool to keep reclaimable.
    max_load_time_ratio: float = MAX_RESTORE_TIME_RATIO

    def should_load(self, load_tokens_per_s: float, prefill_tokens_per_s: float) -> bool:
        """Return whether to load offloaded KV instead of recomputing it. A rate of 0 is unmeasured."""
        return not 0 < self.max_load_time_ratio * load_tokens_per_s < prefill_tokens_per_s

    def get_num_blocks_to_offload(
        self, pool: BlockPool, num_awaited_blocks: int, num_reserved_blocks: int = 0
    ) -> int:
        """Return the number of eviction candidates to offload now.

        `num_awaited_blocks` is the number of reclaimable blocks that an admission is waiting for. The
        result exceeds the deficit, so that transfers are few and large, but leaves `num_reserved_blocks`
        available for running sequences.
        """
        if (deficit := self.get_deficit(pool, num_awaited_blocks)) <= 0:
            return 0
        num_extra_blocks = int(self.watermark * pool.num_total_blocks) // 4
        return max(min(deficit + num_extra_blocks, pool.num_available_blocks - num_reserved_blocks), 0)

    def get_deficit(self, pool: BlockPool, num_awaited_blocks: int) -> int:
        """Return by how many blocks `pool.num_reclaimable_blocks` is below its target."""
        target = max(int(self.watermark * pool.num_total_blocks), num_awaited_blocks)
        return min(target, pool.num_available_blocks) - pool.num_reclaimable_blocks
