"""The Ray actors that host memory servers and workers.

This module imports no torch: each actor's constructor does the slow imports. An actor serves from an event
loop in a dedicated thread, and Ray calls only start it.
"""

import asyncio
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
import uvloop

from kvferry.cluster.host import count_usable_cores, get_process_start_time
from kvferry.cluster.hub import ModelSource, fetch_model
from kvferry.core.actor_info import MemoryServerInfo, RankInfo
from kvferry.core.config import (
    BatchConfig,
    CacheConfig,
    ModelConfig,
    OffloadConfig,
    WorkerInfo,
    WorkerRole,
)
from kvferry.core.environment import CPU_FALLBACK_VARIABLE
from kvferry.core.imports import suspend_garbage_collection
from kvferry.core.logs import configure_logging, flush_and_exit
from kvferry.device.process_tuning import configure_cuda_allocator, tune_process

if TYPE_CHECKING:
    from kvferry.worker.worker import Worker

logger = logging.getLogger(__name__)


_NUM_GPU_WORKER_THREADS = 4


class ProcessInfo(NamedTuple):
    host: str
    node_id: str
    pid: int
    started_at: int


class _EventLoopActor:
    def __init__(self, environment: dict[str, str]) -> None:
        # Ray sets OMP_NUM_THREADS=1. CPU workers share the cores in time, so each may use all of them.
        num_threads = count_usable_cores()
        if ray.get_gpu_ids():
            num_threads = min(num_threads, _NUM_GPU_WORKER_THREADS)
        os.environ.update({"OMP_NUM_THREADS": str(num_threads)} | environment)
        configure_logging()
        configure_cuda_allocator()
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="serve", daemon=True)
        thread.start()
        assert thread.ident is not None
        self._cpu_clock_id = time.pthread_getcpuclockid(thread.ident)
        self._num_loop_iterations = 0

    def get_process_info(self) -> ProcessInfo:
        host, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        return ProcessInfo(host, node_id, os.getpid(), get_process_start_time(os.getpid()))

    def check_gpu(self) -> None:
        """Raise `StartupError` if Ray assigned a GPU that this process cannot use."""
        from kvferry.device.runtime import require_gpu

        if ray.get_gpu_ids() and os.environ.get(CPU_FALLBACK_VARIABLE) != "1":
            require_gpu()

    def fetch_model(self, source: ModelSource, weights: bool) -> str:
        return fetch_model(source, weights=weights)

    def heartbeat(self) -> tuple[int, float]:
        """Return a counter that increases between calls unless the loop is blocked, and its CPU seconds."""
        self._loop.call_soon_threadsafe(self._probe_event_loop)
        return self._num_loop_iterations, time.clock_gettime(self._cpu_clock_id)

    def _probe_event_loop(self) -> None:
        self._num_loop_iterations += 1

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


class MemoryServerActor(_EventLoopActor):
    """Owns one device's weights and KV memory, and runs no requests."""

    def __init__(self, environment: dict[str, str]) -> None:
        super().__init__(environment)
        with suspend_garbage_collection():
            from kvferry.memory_server.server import MemoryServer

        self._memory_server = MemoryServer()

    def start(
        self,
        model: ModelConfig,
        cache: CacheConfig,
        *,
        num_workers: int,
        secret: bytes,
        host: str,
        max_num_batched_tokens: int | None = None,
    ) -> MemoryServerInfo:
        return self._run_coroutine(
            self._memory_server.start(model, cache, num_workers, secret, host, max_num_batched_tokens)
        )

    def reconcile_ranks(self, other_ranks: list[MemoryServerInfo]) -> MemoryServerInfo:
        """Call this on rank 0 of a tensor-parallel group, after `start`."""
        return self._memory_server.reconcile_ranks(other_ranks)

    def start_store(
        self,
        store_id: str,
        offload_config: OffloadConfig,
        *,
        run_id: str,
        secret: bytes,
        redis_url: str | None,
        ranks: int = 1,
    ) -> WorkerInfo | None:
        """Call this on one memory server of each node, after `start`."""
        return self._run_coroutine(
            self._memory_server.start_store(store_id, offload_config, run_id, secret, redis_url, ranks)
        )


class WorkerActor(_EventLoopActor):
    """Hosts a prefill or decode worker, or one tensor-parallel rank of it."""

    def __init__(self, environment: dict[str, str]) -> None:
        super().__init__(environment)
        tune_process()
        with suspend_garbage_collection():
            from kvferry.worker.startup import preload_kernels, start_worker

            preload_kernels()
        self._start_worker = start_worker
        self._worker: Worker | None = None

    def start_rank(
        self,
        role: WorkerRole,
        memory_server: MemoryServerInfo,
        batch: BatchConfig,
        *,
        secret: bytes,
        host: str,
    ) -> RankInfo:
        """Start a rank other than 0. Call this instead of `start`."""
        from kvferry.worker.tensor_parallel_worker import TensorParallelWorker

        _divide_cpu_threads(memory_server)
        rank_worker = TensorParallelWorker(role, memory_server, batch, secret, host)
        _tune_interpreter()
        asyncio.run_coroutine_threadsafe(
            _run_or_exit(asyncio.to_thread(rank_worker.run, _exit_on_rank_failure)), self._loop
        )
        return rank_worker.info

    def start(
        self,
        worker_id: str,
        role: WorkerRole,
        memory_server: MemoryServerInfo,
        batch: BatchConfig,
        *,
        run_id: str,
        secret: bytes,
        host: str,
        redis_url: str | None,
        store: WorkerInfo | None,
        other_ranks: Sequence[RankInfo] = (),
    ) -> WorkerInfo:
        from kvferry.worker.tensor_parallel_driver import TensorParallelDriver

        _divide_cpu_threads(memory_server)
        tp_driver = TensorParallelDriver(other_ranks, secret, _exit_on_rank_failure) if other_ranks else None
        worker = self._worker = self._run_coroutine(
            self._start_worker(
                worker_id, role, memory_server, batch, run_id, secret, host, redis_url, store, tp_driver
            )
        )
        _tune_interpreter()
        asyncio.run_coroutine_threadsafe(_run_or_exit(worker.run()), self._loop)
        return worker.info

    def set_role(self, role: WorkerRole) -> None:
        assert self._worker is not None
        self._loop.call_soon_threadsafe(self._worker.set_role, role)

    def has_read_from(self, memory_servers: list[MemoryServerInfo]) -> bool:
        """Return whether this process has ever read from the KV cache buffer of one of `memory_servers`."""
        from kvferry.kv_transfer.nixl_agent import has_connected_to
        from kvferry.memory_server.server import decode_memory

        return any(has_connected_to(decode_memory(memory_server).region) for memory_server in memory_servers)

    def _probe_event_loop(self) -> None:
        if self._worker is None:  # If this rank hangs in a step, the heartbeat of rank 0 stops.
            return super()._probe_event_loop()
        self._num_loop_iterations = self._worker.num_loop_iterations
        self._worker.wake_up()


def _tune_interpreter() -> None:
    sys.setswitchinterval(0.0005)  # The threads that wait for the GPU and NIXL need the GIL quickly.
    gc.freeze()  # A full collection over torch's objects would stall every request.


def _divide_cpu_threads(memory_server: MemoryServerInfo) -> None:
    """Divide the CPU threads among a worker's ranks, which run concurrently."""
    import torch

    if memory_server.model.ranks > 1 and not torch.cuda.is_available():
        torch.set_num_threads(max(torch.get_num_threads() // memory_server.model.ranks, 1))


def _exit_on_rank_failure(rank: int) -> None:
    """Exit, because a collective operation that waits for `rank` would never return."""
    logger.error("rank %d of this worker has ended", rank)
    flush_and_exit(1)


async def _run_or_exit(coroutine: Coroutine[Any, Any, None]) -> None:
    """Exit when `coroutine` ends, which closes every connection to the stopped worker."""
    try:
        await coroutine
    except Exception:
        logger.exception("the worker failed")
    flush_and_exit(1)
