"""The full blocks of a long-context sequence, pinned in the offload tiers while it runs.

The first blocks are in the host tier. Those beyond its reservation are on disk, and are staged through a few
host slots at a time.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile

import numpy as np

from kvferry.core.receipts import TransferReceipt
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_offload.client import OffloadStoreClient
from kvferry.kv_offload.server import (
    DiscardRequest,
    PinOnDiskRequest,
    ReadComplete,
    ReadRequest,
    ReserveRequest,
    StageRequest,
    get_num_reservable_slots,
)
from kvferry.kv_offload.store import expand_to_slices
from kvferry.kv_transfer.manager import KVTransferManager
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.long_context.staging_cache import IntArray
from kvferry.worker.offloader import KVOffloadManager

_CAPACITY_TIMEOUT_S = 30.0  # For other workers' transfers to release the reserved slots.
_CAPACITY_POLL_INTERVAL_S = 0.05


class KVCorruptionError(Exception):
    """Offloaded KV failed verification and must be recomputed."""


class TransferAggregate:
    """Sums a request's transfers by direction, tier and status, which bounds the number of receipts."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._receipts: dict[tuple[str, ...], TransferReceipt] = {}

    def add(self, receipt: TransferReceipt) -> None:
        receipt.request_id, receipt.hash_root = self._sequence.request_id, self._sequence.root_hash.hex()
        if previous := self._receipts.get(route := (receipt.direction, receipt.source_tier, receipt.status)):
            receipt.submit_us = previous.submit_us
            receipt.blocks += previous.blocks
            receipt.bytes += previous.bytes
            receipt.descriptors += previous.descriptors
        self._receipts[route] = receipt

    def take_receipts(self) -> list[TransferReceipt]:
        receipts, self._receipts = list(self._receipts.values()), {}
        return receipts


class OffloadedBlockList:
    """`store` must be a dedicated connection, because closing it is what ends the leases."""

    def __init__(
        self,
        sequence: Sequence,
        store: OffloadStoreClient,
        offload_manager: KVOffloadManager,
        transfer_manager: KVTransferManager,
        num_layers: int,
        transfer_aggregate: TransferAggregate,
    ) -> None:
        self._sequence = sequence
        self._store = store
        self._offload_manager = offload_manager
        self._transfer_manager = transfer_manager
        self._num_layers = num_layers
        self._transfer_aggregate = transfer_aggregate
        self._max_host_blocks = get_num_reservable_slots(offload_manager.num_host_slots)
        self._batch_size = max(offload_manager.num_host_slots // 8, 1)
        self._slots = np.zeros(0, np.int64)
        self._checksums = np.zeros(0, np.int64)
        self._unverified_receipts: list[TransferReceipt] = []
        self._corrupted_hashes: list[bytes] = []

    def __len__(self) -> int:
        return len(self._slots)

    async def reserve_capacity(self, num_blocks: int) -> None:
        """Reserve host slots. A sequence that needs the disk reserves them all, so it is alone on disk."""
        await self._store.call(ReserveRequest, min(num_blocks, self._max_host_blocks))

    async def acquire_cached_prefix(self, pool: BlockPool, stride: int) -> None:
        """Pin the longest prefix whose blocks are each cached on the device or in an offload tier."""
        reusable = self._sequence.num_reusable_blocks
        while keys := list(
            takewhile(
                lambda key: key in pool or key in self._offload_manager,
                self._get_next_hashes(min(stride, reusable - len(self))),
            )
        ):
            blocks_by_hash = {key: block for key in reversed(keys) for block in pool.get_cached_blocks([key])}
            pool.acquire(blocks_by_hash.values())
            is_pinned = False
            try:
                is_pinned = await self._pin_blocks(keys, blocks_by_hash)
            finally:
                pool.release(blocks_by_hash.values(), is_offloaded=is_pinned)
            if not is_pinned:
                return

    async def offload_blocks(self, blocks: list[int]) -> None:
        """Offload and pin `blocks`, which are the sequence's next full blocks."""
        while blocks:
            keys = self._get_next_hashes(len(blocks))
            await _retry_until_capacity(
                partial(self._pin_blocks, keys, dict(zip(keys[::-1], blocks[: len(keys)][::-1], strict=True)))
            )
            blocks = blocks[len(keys) :]

    async def load_slices(self, slices: IntArray, slots: IntArray) -> None:
        """Load the ascending slice ids `slices` into the device slots `slots`."""
        blocks, layers = np.divmod(slices, self._num_layers)
        sources = self._slots[blocks] * self._num_layers + layers
        if num_host_slices := int(np.searchsorted(blocks, self._max_host_blocks)):
            await self._read_from_host(
                blocks[:num_host_slices], sources[:num_host_slices].tolist(), slots[:num_host_slices]
            )
        for first in range(num_host_slices, len(slices), self._batch_size * self._num_layers):
            part = slice(first, first + self._batch_size * self._num_layers)
            await _retry_until_capacity(
                partial(self._read_from_disk, blocks[part], sources[part].tolist(), slots[part])
            )

    def verify_checksums(self, checksums: IntArray) -> None:
        if len(mismatches := np.flatnonzero(checksums != self._checksums)):
            # Later blocks may also be corrupted, hidden by intact copies in the staging cache.
            self._corrupted_hashes = self._sequence.block_hashes[mismatches[0] : len(self)]
        for receipt in self._unverified_receipts:
            receipt.status = "bad_checksum" if self._corrupted_hashes else "ok"
            self._transfer_aggregate.add(receipt)
        self._unverified_receipts.clear()
        if self._corrupted_hashes:
            raise KVCorruptionError

    async def discard_corrupted(self) -> None:
        await self._store.call(DiscardRequest, self._corrupted_hashes)

    def _get_next_hashes(self, max_blocks: int) -> list[bytes]:
        """Return the hashes of up to `max_blocks` next blocks that one transfer sends to one tier."""
        end = len(self) + min(max_blocks, self._batch_size)
        return self._sequence.block_hashes[
            len(self) : min(end, self._max_host_blocks) if len(self) < self._max_host_blocks else end
        ]

    async def _pin_blocks(self, keys: list[bytes], blocks_by_hash: dict[bytes, int]) -> bool:
        """Offload the blocks in `blocks_by_hash`, then pin `keys` and append them to this list."""
        if blocks_by_hash:
            await self._offload_manager.store_blocks(self._store, blocks_by_hash, is_redundant=False)
        if len(self) >= self._max_host_blocks:
            lease = await self._store.call(PinOnDiskRequest, keys)
        else:
            lease = await self._store.call(ReadRequest, keys)
        for receipt in lease.transfers:
            self._transfer_aggregate.add(receipt)
        self._slots = np.append(self._slots, np.array(lease.slots, np.int64))
        self._checksums = np.append(self._checksums, np.array(lease.checksums, np.int64))
        return bool(lease.slots)

    async def _read_from_disk(self, blocks: IntArray, sources: list[int], slots: IntArray) -> bool:
        lease = await self._store.call(StageRequest, sources, self._num_layers)
        for receipt in lease.transfers:
            self._record_receipt(receipt, blocks)
        if lease.slots:
            await self._read_from_host(
                blocks, expand_to_slices(lease.slots, self._num_layers)[: len(blocks)], slots
            )
        self._store.end_lease(ReadComplete(lease.call_id))
        return bool(lease.slots)

    async def _read_from_host(self, blocks: IntArray, sources: list[int], slots: IntArray) -> None:
        checksums, last_hash = self._checksums[blocks].tolist(), self._sequence.block_hashes[blocks[-1]]
        receipt = await self._transfer_manager.read_slices(
            self._store.info, sources, slots.tolist(), self._num_layers, checksums, last_hash
        )
        self._record_receipt(receipt, blocks)

    def _record_receipt(self, receipt: TransferReceipt, blocks: IntArray) -> None:
        if receipt.status != "ok":
            self._transfer_aggregate.add(receipt)
            self._corrupted_hashes = self._sequence.block_hashes[blocks[0] : len(self)]
            raise KVCorruptionError
        self._unverified_receipts.append(receipt)


async def _retry_until_capacity(attempt: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + _CAPACITY_TIMEOUT_S
    while not await attempt():
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"the offload tiers had no capacity for this context's KV for {_CAPACITY_TIMEOUT_S:g} s; "
                "the disk may be full"
            )
        await asyncio.sleep(_CAPACITY_POLL_INTERVAL_S)
