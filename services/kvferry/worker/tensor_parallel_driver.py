"""Rank 0's connections to the other ranks of its worker.

Executor commands and transfer commands share one connection per rank, so all ranks queue them in one order.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import count

from msgspec.msgpack import decode, encode

from kvferry.core.actor_info import RankInfo
from kvferry.core.config import WorkerInfo
from kvferry.distributed.process_group import ProcessGroup, RendezvousEntry, RendezvousStore
from kvferry.executor.tensor_parallel import ExecutorCommand, RankGroup
from kvferry.kv_cache.sharding import count_unique_shards
from kvferry.kv_transfer.nixl_agent import MemoryRegion
from kvferry.kv_transfer.rank_worker import TransferJob, TransferJobResult
from kvferry.memory_server.server import MappedDeviceMemory
from kvferry.worker.rank_channel import RankChannel, RankToDriverMessage, TransferCommand, TransferResult


class TensorParallelDriver:
    """`rank_infos` describes ranks 1 and up. A worker needs all of them, so `on_rank_failure` must end it."""

    def __init__(
        self, rank_infos: Sequence[RankInfo], secret: bytes, on_rank_failure: Callable[[int], None]
    ) -> None:
        self.rank_infos = rank_infos
        self.regions = [decode(info.region, type=MemoryRegion) for info in rank_infos]
        self._channels = [RankChannel.connect(info.address, secret) for info in rank_infos]
        self._on_rank_failure = on_rank_failure
        self._rendezvous_store = RendezvousStore(self.broadcast)
        self._call_ids = count()
        self._pending_results: dict[tuple[int, int], Future[TransferJobResult]] = {}
        for rank, channel in enumerate(self._channels, 1):
            threading.Thread(
                target=self._receive_loop, args=(rank, channel), name=f"rank-{rank}", daemon=True
            ).start()

    def connect_ranks(self, memory: MappedDeviceMemory, host: str) -> RankGroup:
        """Block until every rank has joined the process group. The others then build their executors."""
        world_size, device = memory.spec.config.ranks, memory.kv_cache_buffer.device
        return RankGroup(ProcessGroup(0, world_size, self._rendezvous_store, device, host), self.broadcast)

    def broadcast(self, message: ExecutorCommand | RendezvousEntry) -> None:
        body = encode(message)
        for channel in self._channels:
            channel.send(body)

    def submit(self, job: TransferJob, ranks: Iterable[int]) -> list[Future[TransferJobResult]]:
        """Run `job` on each of `ranks`, after the steps that have already been sent."""
        call_id, futures = next(self._call_ids), []
        body = encode(TransferCommand(call_id, job))
        for rank in ranks:
            future = self._pending_results.setdefault((rank, call_id), Future())
            future.set_running_or_notify_cancel()
            futures.append(future)
            self._channels[rank - 1].send(body)
        return futures

    def close(self) -> None:
        """Disconnect the other ranks, which then exit as they do if this process dies."""
        for channel in self._channels:
            channel.close()

    def _receive_loop(self, rank: int, channel: RankChannel) -> None:
        try:
            for message in channel.iter_messages(RankToDriverMessage):
                if isinstance(message, TransferResult):
                    self._pending_results.pop((rank, message.call_id)).set_result(message.result)
                else:
                    self._rendezvous_store.add_entry(message)
                    self.broadcast(message)
        finally:
            self._on_rank_failure(rank)


def is_store_compatible(
    store: WorkerInfo, memory: MappedDeviceMemory, driver: TensorParallelDriver | None
) -> bool:
    """Return whether `store` is sharded like this worker, and is on the node of each rank that offloads."""
    world_size = memory.spec.config.ranks
    num_replicas = world_size // count_unique_shards(memory.layout)
    offloading_ranks = driver.rank_infos[num_replicas - 1 :: num_replicas] if driver else ()
    return store.ranks == world_size and all(info.address[0] == store.address[0] for info in offloading_ranks)
