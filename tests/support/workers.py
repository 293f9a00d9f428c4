"""Runs memory servers and workers in the test process, with real NIXL, and acts as their router."""

import asyncio
import threading
from array import array
from collections import defaultdict
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

from kvferry.core import rpc
from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig
from kvferry.core.hashing import compute_block_hashes
from kvferry.core.messages import GenerateRequest, SamplingParams, SubscribeRequest, WorkerToRouterMessage
from kvferry.device.shared_memory import attach_shared_memory
from kvferry.memory_server.server import DeviceMemoryHandles, MemoryServer
from kvferry.worker.startup import start_worker
from kvferry.worker.tensor_parallel_driver import TensorParallelDriver
from kvferry.worker.tensor_parallel_worker import TensorParallelWorker
from tests.support.engines import ROOT_HASH

SECRET, HOST = b"secret", "127.0.0.1"
_PINNED = []  # A worker never unpins its host tier, so the mapping must outlive the test.


def patch_cuda_ipc(memory_servers):
    """CUDA IPC cannot open memory in the process that owns it, so workers get the tensors directly."""

    def attach(handle):
        for server in memory_servers if handle.cuda_ipc else ():
            memory = msgpack.decode(server.info.memory, type=DeviceMemoryHandles)
            for shared, data in (
                (memory.weights, server._weights.data),
                (memory.kv_cache, server._kv_cache_memory.data),
            ):
                if shared == handle:
                    return data
        return attach_shared_memory(handle)

    return patch("kvferry.memory_server.server.attach_shared_memory", attach)


@asynccontextmanager
async def run_node(directory, roles=("prefill", "decode"), tiers=None, ranks=None, model=None, **cache):
    """Yield a `NodeHarness`, and check on exit that every block has been freed.

    `ranks` is each worker's tensor-parallel size, and `model` holds further fields of `ModelConfig`.
    """
    node = NodeHarness()
    model = ModelConfig(**{"path": str(directory), "dtype": "float32"} | (model or {}))
    cache.setdefault("block_size", 16)  # `send_request` hashes with this size.
    if torch.cuda.is_available():
        if max(ranks or [1]) > 1:
            pytest.skip("NCCL needs a GPU for each rank")
        cache.setdefault("kv_cache_gb", 0.25)
    try:
        with patch_cuda_ipc(node.memory_servers):
            await node.start(model, roles, ranks or [1] * len(roles), tiers, CacheConfig(**cache))
        if tiers and torch.cuda.is_available():
            await asyncio.sleep(0.3)  # Idle workers pin the host tier.
        yield node
        await asyncio.wait_for(node.wait_until_idle(), 20)
    finally:
        for task in node.tasks:
            task.cancel()
        for tp_driver in node.tp_drivers:
            tp_driver.close()


class NodeHarness:
    """Single-rank workers share a memory server. Ranks other than 0 run in threads and use gloo."""

    def __init__(self):
        self.tasks, self.tp_drivers, self.memory_servers = [], [], []
        self.outputs = defaultdict(asyncio.Queue)
        self.workers, self.channels, self.offloads, self.num_blocks = [], [], [], 0

    async def start(self, model, roles, ranks, tiers, cache):
        shared = await self._start_memory_servers(model, cache, 1, ranks.count(1)) if 1 in ranks else None
        groups = [
            shared if size == 1 else await self._start_memory_servers(model, cache, size, 1) for size in ranks
        ]
        self.memory_server = self.memory_servers[0]
        store = (
            await self.memory_server.start_store("store", tiers, "run", SECRET, None, ranks[-1])
            if tiers
            else None
        )
        self.store = self.memory_server.store_server.store if store else None
        for index, (role, (info, *others)) in enumerate(zip(roles, groups, strict=True)):
            batch = BatchConfig(max_num_batched_tokens=128)
            tp_driver = self._start_tp_ranks(role, others, batch) if others else None
            worker = await start_worker(
                f"{role}-{index}", role, info, batch, "run", SECRET, HOST, None, store, tp_driver
            )
            self.workers.append(worker)
            if worker.offload_manager and torch.cuda.is_available():
                _PINNED.append(worker.offload_manager.backend.host_buffer.slots)
            self.tasks.append(asyncio.create_task(worker.run()))
            self.channels.append(await self._subscribe(worker.info))
        if store:
            await self._subscribe(store)
        self.prefill = self.workers[0].info if roles[0] == "prefill" else None
        self.pools = [worker.engine.scheduler.block_pool for worker in self.workers]

    async def _start_memory_servers(self, model, cache, ranks, num_workers):
        self.memory_servers += (group := [MemoryServer() for _ in range(ranks)])
        first, *others = [
            await server.start(replace(model, rank=rank, ranks=ranks), cache, num_workers, SECRET, HOST)
            for rank, server in enumerate(group)
        ]
        first = group[0].reconcile_ranks(others) if others else first
        self.num_blocks += first.num_blocks
        return [first, *others]

    def _start_tp_ranks(self, role, server_infos, batch):
        rank_workers = [TensorParallelWorker(role, server, batch, SECRET, HOST) for server in server_infos]
        for rank_worker in rank_workers:
            threading.Thread(target=rank_worker.run, args=(lambda rank: None,), daemon=True).start()
        self.tp_drivers.append(
            TensorParallelDriver(
                [rank_worker.info for rank_worker in rank_workers], SECRET, lambda rank: None
            )
        )
        return self.tp_drivers[-1]

    async def _subscribe(self, info):
        async def read():
            async for message in channel.iter_messages(WorkerToRouterMessage):
                self.offloads += message.moves
                for output in message.outputs:
                    self.outputs[output.request_id].put_nowait(output)

        channel = await rpc.connect(info.address, SECRET)
        channel.send(SubscribeRequest())
        self.tasks.append(asyncio.create_task(read()))
        return channel

    def send_request(self, prompt, remote=True, max_tokens=12, worker=-1, peer=None, tenant="", **params):
        request_id, tokens = str(len(self.outputs)), array("i", prompt)
        self.outputs[request_id] = asyncio.Queue()
        self.channels[worker].send(
            GenerateRequest(
                request_id=request_id,
                tokens=tokens.tobytes(),
                root=ROOT_HASH,
                hashes=b"".join(compute_block_hashes(ROOT_HASH, tokens, 16)),
                params=SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | params),
                prefill=self.prefill if remote else None,
                peer=peer,
                tenant=tenant,
            )
        )
        return request_id

    async def generate(self, prompt, **options):
        """Return the generated token ids, and the `PrefillReport` or the error message."""
        outputs = await self.collect_outputs(self.send_request(prompt, **options))
        token_ids = [token_id for output in outputs for token_id in output.token_ids]
        return token_ids, outputs[0].prefill or outputs[0].error

    async def collect_outputs(self, request_id):
        """Return the remaining outputs of `request_id`."""
        outputs = [await self.outputs[request_id].get()]
        while not outputs[-1].finish:
            outputs.append(await self.outputs[request_id].get())
        return outputs

    async def wait_until_idle(self):
        await self.generate([1], remote=False, max_tokens=1)
        store_pools = [self.store.pool] if self.store else []
        num_idle_checks = 0
        while num_idle_checks < 3:
            await asyncio.sleep(0.01)
            is_fully_granted = sum(pool.num_total_blocks for pool in self.pools) == self.num_blocks
            num_idle_checks = (
                num_idle_checks + 1
                if is_fully_granted and not any(pool.num_used_blocks for pool in self.pools + store_pools)
                else 0
            )
