"""A node's offload tiers: host memory slots that its workers map, backed by an optional disk tier.

The store only leases slots, and workers perform the copies. It does not verify content: a checksum is
computed on the device before a block is offloaded, and is verified on the device after it is loaded.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvferry.core.math_utils import ceil_div
from kvferry.core.receipts import TransferReceipt
from kvferry.kv_cache.block_pool import BlockPool

if TYPE_CHECKING:  # The simulator runs a store without torch.
    from kvferry.kv_offload.disk import DiskStore
    from kvferry.kv_transfer.nixl_agent import TransferStats

# Creates the receipt of a transfer between host and disk from (to_disk, keys, checksums, stats).
ReceiptFactory = Callable[[bool, list[bytes], list[int], "TransferStats"], TransferReceipt]


@dataclass
class SlotLease:
    """Slots that one worker holds for reading or writing."""

    keys: list[bytes]
    slots: list[int]


def expand_to_slices(blocks: list[int], slices_per_block: int) -> list[int]:
    return [block * slices_per_block + index for block in blocks for index in range(slices_per_block)]


class OffloadStore:
    def __init__(
        self,
        num_slots: int,
        disk: "DiskStore | None",
        make_receipt: ReceiptFactory,
        on_change: Callable[[], None],
    ) -> None:
        self.pool = BlockPool(range(num_slots))
        self.disk = disk
        self.transfer_receipts: list[
            TransferReceipt
        ] = []  # Of writes to disk. The server reports and clears them.
        self._checksums = [0] * num_slots
        self._make_receipt = make_receipt
        self._on_change = on_change
        self._write_tasks: set[asyncio.Task[None]] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self.pool or (self.disk is not None and key in self.disk.pool)

    def get_cached_hashes(self) -> list[bytes]:
        return list(
            {*self.pool.get_cached_hashes(), *(self.disk.pool.get_cached_hashes() if self.disk else ())}
        )

    def take_changed_hashes(self) -> list[bytes]:
        return list(
            {*self.pool.take_changed_hashes(), *(self.disk.pool.take_changed_hashes() if self.disk else ())}
        )

    async def begin_read(self, keys: list[bytes]) -> tuple[SlotLease, list[int], list[TransferReceipt]]:
        """Lease host slots for all of `keys` or none. Also return checksums, and receipts of disk reads."""
        missing_keys = [key for key in keys if key not in self.pool]
        slots = {key: self.pool.get_cached_blocks([key])[0] for key in keys if key in self.pool}
        self.pool.acquire(slots.values())
        receipts = []
        if (
            self.disk
            and 0
            < len(self.disk.pool.get_cached_blocks(missing_keys))
            == len(missing_keys)
            <= self.pool.num_available_blocks
        ):
            targets = self.pool.allocate(len(missing_keys))
            stats, checksums = await self.disk.read(missing_keys, targets)
            receipts.append(self._make_receipt(False, missing_keys, checksums, stats))
            if stats.succeeded:
                self._cache_slots(SlotLease(missing_keys, targets), checksums)
                slots.update(zip(missing_keys, targets, strict=True))
            else:
                self.pool.release(targets)
                self.disk.discard(missing_keys)
        if len(slots) < len(keys):
            self.pool.release(slots.values())
            return SlotLease([], []), [], receipts
        lease = SlotLease(keys, [slots[key] for key in keys])
        return lease, [self._checksums[slot] for slot in lease.slots], receipts

    def end_read(self, lease: SlotLease, copied: bool, corrupted: bool) -> None:
        """End `lease`. If the worker has `copied` the blocks to its device, their slots are evicted first."""
        self.pool.release(reversed(lease.slots), is_offloaded=copied)
        if corrupted:
            self.discard(lease.keys)

    def discard(self, keys: list[bytes]) -> None:
        for key in keys:
            self.pool.evict(key)
        if self.disk:
            self.disk.discard(keys)

    async def pin_on_disk(self, keys: list[bytes]) -> list[int]:
        """Acquire disk slots for all of `keys` or none, writing the missing blocks from host memory."""
        disk = self.disk
        assert disk is not None
        cached_slots = [slot for key in keys for slot in disk.pool.get_cached_blocks([key])]
        disk.pool.acquire(cached_slots)
        missing_keys = [key for key in keys if key not in disk.pool]
        if (
            0
            < len(sources := self.pool.get_cached_blocks(missing_keys))
            == len(missing_keys)
            <= disk.pool.num_available_blocks
        ):
            self.pool.acquire(sources)
            await self._write_to_disk(disk, missing_keys, sources)
            self.pool.release(sources, is_offloaded=True)
        slots = found if len(found := disk.pool.get_cached_blocks(keys)) == len(keys) else []
        disk.pool.acquire(slots)
        disk.pool.release(cached_slots)
        return slots

    async def stage_from_disk(
        self, slices: list[int], slices_per_block: int
    ) -> tuple[SlotLease, list[TransferReceipt]]:
        """Read the pinned disk `slices` contiguously into new host slots, if enough are available."""
        assert self.disk is not None
        if (num_slots := ceil_div(len(slices), slices_per_block)) > self.pool.num_available_blocks:
            return SlotLease([], []), []
        slots = self.pool.allocate(num_slots)
        stats = await self.disk.read_slices(
            slices, expand_to_slices(slots, slices_per_block)[: len(slices)], slices_per_block
        )
        receipt = self._make_receipt(
            False, [b""], [self.disk.checksums[i // slices_per_block] for i in slices], stats
        )
        receipt.direction, receipt.bytes = "stream", receipt.bytes // slices_per_block
        return SlotLease([], slots), [receipt]

    def begin_write(self, keys: list[bytes], retention_flags: list[bool]) -> SlotLease:
        """Lease slots for as many uncached `keys` as fit. Mark the cached ones as recently used."""
        cached = [
            (slot, flag)
            for key, flag in zip(keys, retention_flags, strict=True)
            for slot in self.pool.get_cached_blocks([key])
        ]
        self.pool.raise_retention_priority(slot for slot, flag in cached if flag)
        self.pool.acquire(slot for slot, _ in cached)
        missing_keys = [key for key in keys if key not in self.pool][: self.pool.num_available_blocks]
        # `keys` are in reverse sequence order, so reversed slots keep adjacent device blocks adjacent.
        lease = SlotLease(missing_keys, self.pool.allocate(len(missing_keys))[::-1])
        self.pool.release(slot for slot, _ in cached)
        return lease

    def end_write(
        self, lease: SlotLease, checksums: list[int], retained_keys: set[bytes], is_redundant: bool
    ) -> None:
        """End a lease from `begin_write`. Empty `checksums` mean that nothing was written."""
        if checksums:
            self._cache_slots(lease, checksums)
            self.pool.raise_retention_priority(
                slot for key in retained_keys for slot in self.pool.get_cached_blocks([key])
            )
        if self.disk and checksums:
            task = asyncio.create_task(self._write_through(self.disk, lease, is_redundant))
            self._write_tasks.add(task)
            task.add_done_callback(self._write_tasks.discard)
        else:
            self.pool.release(lease.slots, is_redundant)

    def _cache_slots(self, lease: SlotLease, checksums: list[int]) -> None:
        for key, slot, checksum in zip(lease.keys, lease.slots, checksums, strict=True):
            self._checksums[slot] = checksum
            self.pool.cache_block(slot, key)

    async def _write_through(self, disk: "DiskStore", lease: SlotLease, is_redundant: bool) -> None:
        new_slots = {
            key: slot for key, slot in zip(lease.keys, lease.slots, strict=True) if key not in disk.pool
        }
        # Skip the write if the disk is so slow that pending writes hold most of the host slots.
        if (
            0 < len(new_slots) <= disk.pool.num_available_blocks
            and self.pool.num_available_blocks >= self.pool.num_total_blocks // 4
        ):
            await self._write_to_disk(disk, list(new_slots), list(new_slots.values()))
        self.pool.release(lease.slots, is_redundant)
        self._on_change()

    async def _write_to_disk(self, disk: "DiskStore", keys: list[bytes], slots: list[int]) -> None:
        checksums = [self._checksums[slot] for slot in slots]
        stats = await disk.write(keys, slots, checksums)
        self.transfer_receipts.append(self._make_receipt(True, keys, checksums, stats))
