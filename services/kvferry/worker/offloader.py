"""Offloads a worker's blocks to its node's store before they are evicted."""

import asyncio
from collections.abc import Callable

from kvferry.core.messages import WorkerStats
from kvferry.core.receipts import TransferReceipt
from kvferry.kv_offload.client import OffloadStoreClient
from kvferry.kv_offload.server import WriteComplete
from kvferry.kv_transfer.manager import KVTransferManager
from kvferry.scheduler.scheduler import Scheduler
from kvferry.worker.kv_loaders.offload import StoreOffloadBackend

_PIN_AHEAD_BYTES = 1 << 34
_IDLE_POLL_INTERVAL_S = 0.1


class KVOffloadManager:
    """With `has_disk`, every newly cached block is also written through, so that it survives a restart."""

    def __init__(
        self,
        backend: StoreOffloadBackend,
        scheduler: Scheduler,
        stats: WorkerStats,
        transfer_manager: KVTransferManager,
        has_disk: bool,
    ) -> None:
        self.backend = backend
        self.num_host_slots = len(backend.host_buffer.slots)
        self._store = backend.store
        self._scheduler = scheduler
        self._pool = scheduler.block_pool
        self._stats = stats
        self._transfer_manager = transfer_manager
        self._has_disk = has_disk
        self._transfer_receipts: list[TransferReceipt] = []
        self._unsaved_hashes: dict[bytes, None] = {}
        self._offload_needed = asyncio.Event()

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._store.cached_hashes

    def on_blocks_stored(self, block_hashes: list[bytes]) -> None:
        """Call this after each step, with the hashes that were added to the prefix cache."""
        if self._has_disk:
            self._unsaved_hashes.update(dict.fromkeys(block_hashes))
        if self._unsaved_hashes or (
            self.backend.can_offload
            and self.backend.policy.get_deficit(self._pool, self._scheduler.num_blocks_awaiting_offload) > 0
        ):
            self._offload_needed.set()

    def take_transfer_receipts(self) -> list[TransferReceipt]:
        """Return the receipts of the offloads since the previous call."""
        receipts, self._transfer_receipts = self._transfer_receipts, []
        return receipts

    async def run(self, on_change: Callable[[], None]) -> None:
        """Offload until cancelled. Call `on_change` when a waiting admission may be able to proceed."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run()).add_done_callback(lambda _: on_change())
            tasks.create_task(self._pin_host_memory())
            while True:
                await self._offload_needed.wait()
                self._offload_needed.clear()
                while await self._offload_eviction_candidates() or await self._write_through():
                    on_change()

    async def flush_to_host(self) -> None:
        """Copy every unreferenced cached block to the host tier, up to that tier's capacity."""
        block_ids = self._pool.acquire_eviction_candidates(self._pool.num_total_blocks)
        try:
            await self._offload_blocks(block_ids, is_redundant=False)
        finally:
            self._pool.release(block_ids)

    async def store_blocks(
        self, store: OffloadStoreClient, blocks_by_hash: dict[bytes, int], is_redundant: bool
    ) -> None:
        """Copy the blocks that `store` lacks, up to its capacity. The caller must hold references to them."""
        retained_hashes = {
            block_hash
            for block_hash, block_id in blocks_by_hash.items()
            if self._pool.has_retention_priority(block_id)
        }
        is_retained = [block_hash in retained_hashes for block_hash in blocks_by_hash]
        if lease := await store.begin_write(list(blocks_by_hash), is_retained):
            completion = WriteComplete(
                lease.call_id, retained_keys=retained_hashes, is_redundant=is_redundant
            )
            if lease.slots:
                block_ids = [blocks_by_hash[block_hash] for block_hash in lease.keys]
                checksums = await self._transfer_manager.compute_checksums(block_ids)
                receipt = await self._transfer_manager.offload_blocks(
                    block_ids, checksums, lease.keys[0], store.info, lease.slots
                )
                self._transfer_receipts.append(receipt)
                if receipt.status == "ok":
                    completion.checksums = checksums
                    store.cached_hashes.update(lease.keys)
            store.end_lease(completion)

    async def _pin_host_memory(self) -> None:
        """Pin the host tier while the worker is idle.

        Pinning delays steps, so under load it runs only if blocks are being reused and the pool is half full.
        """
        buffer, pool, scheduler = self.backend.host_buffer, self._pool, self._scheduler
        num_slots_ahead, last_num_steps = _PIN_AHEAD_BYTES // buffer.slots.shape[1], -1
        while buffer.num_pinned_slots < len(buffer.slots):
            is_filling = scheduler.has_seen_reuse and pool.num_reclaimable_blocks < pool.num_total_blocks // 2
            is_idle = self._stats.steps == last_num_steps and not scheduler.unfinished_sequences
            if is_idle or (is_filling and not self.backend.has_pinned_slots(num_slots_ahead)):
                await asyncio.to_thread(buffer.pin_slots, buffer.num_pinned_slots + 1)
            else:
                last_num_steps = self._stats.steps
                await asyncio.sleep(_IDLE_POLL_INTERVAL_S)

    async def _offload_eviction_candidates(self) -> bool:
        """Offload one batch if the policy requires it, and return whether it did."""
        if not self.backend.can_offload:
            return False
        num_blocks = self.backend.policy.get_num_blocks_to_offload(
            self._pool, self._scheduler.num_blocks_awaiting_offload, self._scheduler.num_reserved_blocks
        )
        if not num_blocks or not (block_ids := self._acquire_eviction_candidates(num_blocks)):
            return False
        await self._offload_blocks(block_ids, is_redundant=False)
        # Blocks that did not fit in the store also become reclaimable, as they were next to be evicted.
        self._pool.release(block_ids, is_offloaded=True)
        return True

    def _acquire_eviction_candidates(self, num_blocks: int) -> list[int]:
        """Acquire up to one batch. Each offload waits for a step, so blocks in the store do not count."""
        block_ids: list[int] = []
        capacity = self.backend.batch_size
        while acquired := self._pool.acquire_eviction_candidates(min(num_blocks - len(block_ids), capacity)):
            block_ids += acquired
            capacity -= sum(self._pool.get_block_hash(block_id) not in self for block_id in acquired)
        return block_ids

    async def _write_through(self) -> bool:
        """Offload one batch of newly cached blocks, and return whether there were any."""
        block_hashes = list(self._unsaved_hashes)[: self.backend.batch_size]
        for block_hash in block_hashes:
            del self._unsaved_hashes[block_hash]
        block_ids = [
            block_id
            for block_hash in reversed(block_hashes)
            if block_hash not in self._store.cached_hashes
            for block_id in self._pool.get_cached_blocks([block_hash])
        ]
        if block_ids and self._store.is_responsive:
            self._pool.acquire(block_ids)
            await self._offload_blocks(block_ids, is_redundant=True)
            self._pool.release(block_ids)
        return bool(block_hashes)

    async def _offload_blocks(self, block_ids: list[int], is_redundant: bool) -> None:
        blocks_by_hash = {self._pool.get_block_hash(block_id): block_id for block_id in block_ids}
        await self.store_blocks(self._store, blocks_by_hash, is_redundant)
