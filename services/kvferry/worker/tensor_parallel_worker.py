"""A tensor-parallel rank other than 0. It has no scheduler, and runs rank 0's commands on its own shard."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Listener
from queue import SimpleQueue
from typing import cast

import torch
from msgspec.msgpack import encode

from kvferry.core.actor_info import MemoryServerInfo, RankInfo
from kvferry.core.config import Address, BatchConfig, WorkerRole
from kvferry.device.runtime import DeviceEvent
from kvferry.distributed.process_group import ProcessGroup, RendezvousEntry, RendezvousStore
from kvferry.engine.build import build_local_executor, build_scheduler_config
from kvferry.executor.tensor_parallel import ExecutorCommand, ExecutorCommandHandler
from kvferry.kv_transfer.rank_worker import RankTransferWorker, TransferJobResult
from kvferry.memory_server.server import map_device_memory
from kvferry.worker.rank_channel import DriverToRankMessage, RankChannel, TransferCommand, TransferResult

logger = logging.getLogger(__name__)


class TensorParallelWorker:
    def __init__(
        self, role: WorkerRole, memory_server: MemoryServerInfo, batch: BatchConfig, secret: bytes, host: str
    ) -> None:
        self._memory = memory = map_device_memory(memory_server)
        self._batch_config = batch
        self._packed = memory_server.can_pack_weights and role == "decode"
        self._transfer_worker = RankTransferWorker(
            memory.kv_cache_buffer, host, memory.layout, memory_server.model.rank
        )
        self._listener = Listener((host, 0), authkey=secret)
        self._commands: SimpleQueue[ExecutorCommand | TransferCommand | None] = SimpleQueue()
        self.info = RankInfo(
            cast(Address, self._listener.address), memory_server.device, encode(memory.region)
        )

    def run(self, on_rank_failure: Callable[[int], None]) -> None:
        """Block until rank 0 disconnects. During a collective, only `on_rank_failure` reports that."""
        torch.set_grad_enabled(False)
        channel = RankChannel.accept(self._listener)
        store = RendezvousStore(lambda entry: channel.send(encode(entry)))
        threading.Thread(
            target=self._receive_loop, args=(channel, store, on_rank_failure), name="rank-0", daemon=True
        ).start()
        try:
            handler, device = self._build_command_handler(store), self._memory.kv_cache_buffer.device
            while (command := self._commands.get()) is not None:
                if isinstance(command, TransferCommand):
                    future = self._transfer_worker.submit(command.job, DeviceEvent(device))
                    future.add_done_callback(partial(_send_result, channel, command.call_id))
                else:
                    handler.run_command(command)
        finally:
            channel.close()

    def _build_command_handler(self, store: RendezvousStore) -> ExecutorCommandHandler:
        spec, layout, weights, kv_cache_buffer, _ = self._memory
        process_group = ProcessGroup(
            spec.config.rank, spec.config.ranks, store, kv_cache_buffer.device, self.info.address[0]
        )
        config = build_scheduler_config(spec, weights, layout, self._batch_config, kv_cache_buffer.is_cuda)
        executor = build_local_executor(
            spec, weights, layout, kv_cache_buffer, config, self._packed, process_group
        )
        return ExecutorCommandHandler(executor, process_group)

    def _receive_loop(
        self, channel: RankChannel, store: RendezvousStore, on_rank_failure: Callable[[int], None]
    ) -> None:
        try:
            for message in channel.iter_messages(DriverToRankMessage):
                if isinstance(message, RendezvousEntry):
                    store.add_entry(message)
                else:
                    self._commands.put(message)
        finally:
            self._commands.put(None)
            on_rank_failure(0)


def _send_result(channel: RankChannel, call_id: int, future: Future[TransferJobResult]) -> None:
    if error := future.exception():
        logger.error("KV block transfer %d failed", call_id, exc_info=error)
        channel.close()
    else:
        channel.send(encode(TransferResult(call_id, future.result())))
