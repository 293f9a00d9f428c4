"""The RPC server of a node's offload store. It runs in one of the node's memory servers.

A lease ends when its worker completes it, or when the connection closes because the worker has exited.
A slot is therefore never leased again while a stalled worker could still write to it.
"""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec import Struct, structs

from kvferry.core import rpc
from kvferry.core.config import WorkerInfo
from kvferry.core.kv_events import KVEventPublisher
from kvferry.core.messages import SubscribeRequest, WorkerOutputs, WorkerStats
from kvferry.core.receipts import TransferReceipt
from kvferry.device.shared_memory import SharedDeviceMemory, SharedMemoryHandle
from kvferry.kv_offload.disk import DiskFullError, DiskStore
from kvferry.kv_offload.store import OffloadStore, SlotLease
from kvferry.kv_transfer.manager import TransferRoute
from kvferry.kv_transfer.nixl_agent import TransferStats

logger = logging.getLogger(__name__)


class HandshakeRequest(Struct, tag=True):
    """A worker's first message. The store replies with a `HandshakeResponse`."""


class HandshakeResponse(Struct, tag=True):
    memory: SharedMemoryHandle
    num_disk_slots: int


class ReadRequest(Struct, tag=True):
    call_id: int
    keys: list[bytes]


class WriteRequest(Struct, tag=True):
    call_id: int
    keys: list[bytes]
    retention_flags: list[bool]


class ReserveRequest(Struct, tag=True):
    """Reserves slots until disconnection. Granted in arrival order, within `get_num_reservable_slots`."""

    call_id: int
    num_slots: int


class PinOnDiskRequest(Struct, tag=True):
    """Leases the disk slots of `keys` until the connection closes."""

    call_id: int
    keys: list[bytes]


class StageRequest(Struct, tag=True):
    """Leases host slots that are filled with `slices` from the disk, `slices_per_block` in each slot."""

    call_id: int
    slices: list[int]
    slices_per_block: int


class DiscardRequest(Struct, tag=True):
    call_id: int
    keys: list[bytes]


class LeaseResponse(Struct, tag=True):
    """The response to any request that has a `call_id`."""

    call_id: int
    keys: list[bytes]
    slots: list[int]
    checksums: list[int] = []
    transfers: list[TransferReceipt] = []


class ReadComplete(Struct, tag=True):
    call_id: int
    copied: bool = False
    corrupted: bool = False


class WriteComplete(Struct, tag=True):
    call_id: int
    checksums: list[int] = []  # Empty if the copy failed.
    retained_keys: set[bytes] = set()
    is_redundant: bool = False  # The worker keeps its device copy.


WorkerToStoreMessage = (
    SubscribeRequest
    | HandshakeRequest
    | ReserveRequest
    | ReadRequest
    | WriteRequest
    | PinOnDiskRequest
    | StageRequest
    | DiscardRequest
    | ReadComplete
    | WriteComplete
)


@dataclass(frozen=True)
class OffloadStoreConfig:
    block_bytes: int
    num_host_slots: int
    disk_bytes: int
    disk_directory: Path


def get_num_reservable_slots(num_slots: int) -> int:
    """Return the slots that long contexts may reserve. The others serve ordinary offloads and loads."""
    return num_slots * 3 // 4


async def _open_disk(config: OffloadStoreConfig, host_slots: torch.Tensor) -> DiskStore | None:
    if config.disk_bytes < config.block_bytes:
        return None
    try:
        disk = DiskStore(config.disk_directory, config.disk_bytes, host_slots)
    except DiskFullError as error:
        logger.warning("%s", error)
        return None
    await disk.resize_pool()
    return disk


class OffloadStoreServer:
    async def start(
        self,
        template: WorkerInfo,
        config: OffloadStoreConfig,
        run_id: str,
        secret: bytes,
        redis_url: str | None,
    ) -> WorkerInfo:
        self._memory = SharedDeviceMemory(config.num_host_slots * config.block_bytes, torch.device("cpu"))
        slots = self._memory.data.view(config.num_host_slots, -1)
        disk = await _open_disk(config, slots)
        self._reservations: dict[rpc.RpcChannel, int] = {}
        self._pending_reservations: dict[rpc.RpcChannel, ReserveRequest] = {}
        self._server, address = await rpc.listen(template.address[0], secret, self._handle_connection)
        info = structs.replace(template, address=address, pid=os.getpid())

        def make_receipt(
            to_disk: bool, keys: list[bytes], checksums: list[int], stats: TransferStats
        ) -> TransferReceipt:
            if to_disk:
                route = TransferRoute(run_id, "spill", info, "host", info, "disk")
            else:
                route = TransferRoute(run_id, "restore", info, "disk", info, "host")
            return route.make_receipt(stats, checksums, config.block_bytes, keys[-1])

        self.store = OffloadStore(config.num_host_slots, disk, make_receipt, self._publish_stats)
        self._kv_event_publisher = KVEventPublisher(info, self.store, run_id, redis_url)
        if self._kv_event_publisher.index_publisher:
            self._publish_task = asyncio.create_task(self._kv_event_publisher.index_publisher.run())
        if disk:
            self._disk_resizing = asyncio.create_task(disk.run_resize_loop(self._publish_stats))
        return info

    async def _handle_connection(self, channel: rpc.RpcChannel) -> None:
        leases: dict[int, SlotLease] = {}
        pinned_disk_slots: list[int] = []
        store = self.store

        async def handle_read(message: ReadRequest) -> None:
            lease, checksums, transfers = await store.begin_read(message.keys)
            leases[message.call_id] = lease
            self._publish_stats()
            channel.send(LeaseResponse(message.call_id, lease.keys, lease.slots, checksums, transfers))

        async def handle_pin_on_disk(message: PinOnDiskRequest) -> None:
            assert store.disk is not None
            pinned_disk_slots.extend(slots := await store.pin_on_disk(message.keys))
            self._publish_stats()
            channel.send(
                LeaseResponse(message.call_id, [], slots, [store.disk.checksums[slot] for slot in slots])
            )

        async def handle_stage(message: StageRequest) -> None:
            lease, transfers = await store.stage_from_disk(message.slices, message.slices_per_block)
            leases[message.call_id] = lease
            channel.send(LeaseResponse(message.call_id, [], lease.slots, [], transfers))

        try:
            async with asyncio.TaskGroup() as tasks:
                async for message in channel.iter_messages(WorkerToStoreMessage):
                    match message:
                        case SubscribeRequest():
                            self._kv_event_publisher.subscribe(channel, message)
                        case HandshakeRequest():
                            channel.send(
                                HandshakeResponse(
                                    self._memory.get_handle(),
                                    store.disk.pool.num_total_blocks if store.disk else 0,
                                )
                            )
                        case ReserveRequest():
                            self._pending_reservations[channel] = message
                            self._grant_reservations()
                        case ReadRequest():
                            tasks.create_task(handle_read(message))
                        case PinOnDiskRequest():
                            tasks.create_task(handle_pin_on_disk(message))
                        case StageRequest():
                            tasks.create_task(handle_stage(message))
                        case DiscardRequest():
                            store.discard(message.keys)
                            channel.send(LeaseResponse(message.call_id, [], []))
                        case WriteRequest():
                            lease = leases[message.call_id] = store.begin_write(
                                message.keys, message.retention_flags
                            )
                            channel.send(LeaseResponse(message.call_id, lease.keys, lease.slots))
                        case ReadComplete():
                            store.end_read(leases.pop(message.call_id), message.copied, message.corrupted)
                        case WriteComplete():
                            store.end_write(
                                leases.pop(message.call_id),
                                message.checksums,
                                message.retained_keys,
                                message.is_redundant,
                            )
                    self._publish_stats()
        finally:
            self._kv_event_publisher.subscribers.pop(channel, None)
            for lease in reversed(leases.values()):  # Release each block before the blocks of its prefix.
                store.pool.release(reversed(lease.slots))
            if store.disk:
                store.disk.pool.release(reversed(pinned_disk_slots))
            self._reservations.pop(channel, None)
            self._pending_reservations.pop(channel, None)
            self._grant_reservations()
            self._publish_stats()

    def _grant_reservations(self) -> None:
        for channel, reservation in list(self._pending_reservations.items()):
            if sum(self._reservations.values()) + reservation.num_slots > get_num_reservable_slots(
                self.store.pool.num_total_blocks
            ):
                return
            self._reservations[channel] = self._pending_reservations.pop(channel).num_slots
            channel.send(LeaseResponse(reservation.call_id, [], []))

    def _publish_stats(self) -> None:
        self._kv_event_publisher.publish_changes()
        pool, disk = self.store.pool, self.store.disk
        stats = WorkerStats(
            blocks_total=pool.num_total_blocks,
            blocks_in_use=pool.num_used_blocks,
            blocks_cached=pool.num_evictable_blocks,
        )
        if disk:
            stats.disk_blocks_total = disk.pool.num_total_blocks
            stats.disk_blocks_cached = disk.pool.num_evictable_blocks
        for channel in self._kv_event_publisher.subscribers:
            channel.send(WorkerOutputs([], stats, self.store.transfer_receipts))
        self.store.transfer_receipts.clear()
