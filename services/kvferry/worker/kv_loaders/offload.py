"""Loads a prefix from the host and disk tiers of the worker's node."""

from kvferry.core.messages import WorkerStats
from kvferry.core.receipts import TransferReceipt
from kvferry.device.runtime import DeviceEvent
from kvferry.engine.stats import update_moving_average
from kvferry.kv_cache.block_table import BlockIndex
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.kv_offload.client import OffloadStoreClient
from kvferry.kv_offload.server import ReadComplete
from kvferry.kv_transfer.host_buffer import HostBuffer
from kvferry.kv_transfer.manager import KVTransferManager, KVTransferMetadata
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.kv_loaders.offload_policy import OffloadPolicy

_MIN_TIMED_TOKENS = 512  # The duration of a shorter load is dominated by fixed costs.
_BATCH_BYTES = 1 << 29
# Each rejected load multiplies the estimated load rate by this, so that it is eventually measured again.
_LOAD_RATE_RECOVERY_FACTOR = 1.05


class StoreOffloadBackend:
    """Implements the scheduler's `OffloadBackend` for the store of the worker's node."""

    def __init__(
        self,
        store: OffloadStoreClient,
        host_buffer: HostBuffer,
        kv_cache_manager: KVCacheManager,
        stats: WorkerStats,
    ) -> None:
        self.store = store
        self.host_buffer = host_buffer
        self.policy = OffloadPolicy()
        num_slots, slot_bytes = host_buffer.slots.shape
        self.batch_size = max(min(_BATCH_BYTES // slot_bytes, num_slots // 4), 1)  # In blocks per offload.
        self._kv_cache_manager = kv_cache_manager
        self._stats = stats

    @property
    def can_offload(self) -> bool:
        """Admissions wait for offloads, so those use only slots that are already pinned: pinning is slow."""
        return self.store.is_responsive and self.has_pinned_slots(self.batch_size)

    def find_match_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Return the block index in [start, end] up to which loading is faster than computing."""
        match_end = self._kv_cache_manager.find_match_end(sequence.block_hashes, start, end, self._is_cached)
        stats = self._stats
        if match_end > start and not self.policy.should_load(
            stats.restore_tokens_per_s, stats.prefill_tokens_per_s
        ):
            stats.restore_tokens_per_s *= _LOAD_RATE_RECOVERY_FACTOR
            return start
        return match_end if self.store.is_responsive else start

    def has_pinned_slots(self, num_extra_slots: int) -> bool:
        """Return whether the host slots that any worker uses, and `num_extra_slots` more, are pinned."""
        buffer = self.host_buffer
        num_used_slots = max(buffer.num_registered_slots, self.store.num_used_slots)
        return buffer.num_pinned_slots >= min(num_used_slots + num_extra_slots, len(buffer.slots))

    def _is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self.store.cached_hashes or block_hash in self._kv_cache_manager.block_pool


class OffloadLoader:
    def __init__(
        self, engine_client: EngineClient, backend: StoreOffloadBackend, transfer_manager: KVTransferManager
    ) -> None:
        self._engine_client = engine_client
        self._kv_cache_manager = engine_client.scheduler.kv_cache_manager
        self._backend = backend
        self._transfer_manager = transfer_manager

    def can_load(self, sequence: Sequence) -> bool:
        return sequence.num_computed_tokens < sequence.num_reusable_blocks * sequence.block_size

    async def load(self, sequence: Sequence) -> LoadResult:
        result, manager = LoadResult(KVSource.OFFLOAD), self._kv_cache_manager
        pool, tables, block_size = manager.block_pool, sequence.block_tables, sequence.block_size
        start = sequence.num_computed_tokens
        end = block_size * self._backend.find_match_end(
            sequence, start // block_size, sequence.num_reusable_blocks
        )
        if end <= start or not manager.allocate_receive_blocks(tables, start, end):
            return result
        allocation_event = self._engine_client.record_device_event()
        indices = sorted(tables.get_block_indices(start, end), key=lambda index: index[1])
        # The device may have cached blocks beyond its prefix hit, for example if only a window is missing.
        resident = {
            index: block_id
            for index, block_hash in zip(indices, sequence.get_group_hashes(indices), strict=True)
            for block_id in pool.get_cached_blocks([block_hash])
        }
        missing = [index for index in indices if index not in resident]
        pool.acquire(resident.values())
        try:
            # Blocks from disk are staged in host slots, so a batch must leave most of those to others.
            batch_size = max(len(self._backend.host_buffer.slots) // 4, 1)
            for offset in range(0, len(missing), batch_size):
                batch = missing[offset : offset + batch_size]
                if not await self._load_batch(sequence, batch, allocation_event, result.transfers):
                    end = start if manager.windowed_groups else batch[0][1] * block_size
                    result.error = f"the offload tiers did not return the KV after token {end} intact"
                    break
            reused = [index for index in resident if index[1] * block_size < end]
            manager.replace_blocks(tables, reused, [resident[index] for index in reused])
        finally:
            pool.release(reversed(resident.values()))
        self._engine_client.advance_to(sequence, end)
        result.num_loaded_tokens = end - start
        if result.transfers and result.num_loaded_tokens >= _MIN_TIMED_TOKENS:
            stats, duration_s = self._engine_client.stats, sum(each.duration_s for each in result.transfers)
            stats.restore_tokens_per_s = update_moving_average(
                stats.restore_tokens_per_s, result.num_loaded_tokens / duration_s
            )
        return result

    async def _load_batch(
        self,
        sequence: Sequence,
        indices: list[BlockIndex],
        allocation_event: DeviceEvent,
        receipts: list[TransferReceipt],
    ) -> bool:
        """Load the blocks at `indices`, append to `receipts`, and return whether all were verified."""
        store = self._backend.store
        if (lease := await store.begin_read(sequence.get_group_hashes(indices))) is None:
            return False
        completion, last_index = ReadComplete(lease.call_id), indices[-1][1]
        try:
            for receipt in lease.transfers:
                receipt.request_id, receipt.hash_root = sequence.request_id, sequence.root_hash.hex()
            receipts += lease.transfers
            if lease.slots:
                metadata = KVTransferMetadata(
                    request_id=sequence.request_id,
                    start=indices[0][1] * sequence.block_size,
                    end=(last_index + 1) * sequence.block_size,
                    source=store.info,
                    region=self._backend.host_buffer.region,
                    root=sequence.root_hash,
                    last_hash=sequence.block_hashes[last_index],
                    blocks=lease.slots,
                    checksums=lease.checksums,
                )
                block_ids = sequence.block_tables.get_block_ids(indices)
                receipt = await self._transfer_manager.pull_blocks(
                    metadata, sequence, block_ids, allocation_event, "restore"
                )
                completion.copied = receipt.status == "ok"
                completion.corrupted = receipt.status == "bad_checksum"
                receipts.append(receipt)
        finally:
            store.end_lease(completion)
        return completion.copied
