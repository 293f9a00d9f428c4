"""Builds a worker on the device memory that its memory server owns."""

import os
from functools import partial

import torch

from kvferry.core import rpc
from kvferry.core.actor_info import MemoryServerInfo
from kvferry.core.config import BatchConfig, WorkerInfo, WorkerRole
from kvferry.core.kv_events import KVEventPublisher
from kvferry.core.messages import SamplingParams, WorkerStats
from kvferry.core.trace import now_us
from kvferry.device.runtime import get_local_device
from kvferry.engine.build import build_engine
from kvferry.engine.engine import Engine
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.kv_offload.client import OffloadStoreClient
from kvferry.kv_transfer.manager import KVTransferManager, create_host_buffer
from kvferry.memory_server.server import map_device_memory
from kvferry.memory_server.sizing import compute_max_model_len
from kvferry.worker.block_quota import BlockQuotaClient
from kvferry.worker.crash_isolation import CrashIsolation
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import KVLoader
from kvferry.worker.kv_loaders.offload import OffloadLoader, StoreOffloadBackend
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.kv_provider import KVProvider
from kvferry.worker.long_context.manager import LongContextManager
from kvferry.worker.lora_slots import LoraSlotManager
from kvferry.worker.offloader import KVOffloadManager
from kvferry.worker.peers import PeerConnections
from kvferry.worker.prefill_runner import PrefillRunner
from kvferry.worker.reporter import OutputReporter
from kvferry.worker.request_handler import RequestHandler
from kvferry.worker.segments.compatibility import get_unsupported_reason
from kvferry.worker.segments.manager import SegmentReuseManager
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry.worker.segments.run_loader import SegmentRunLoader
from kvferry.worker.self_check import build_engine_record, run_probe
from kvferry.worker.telemetry_collector import TelemetryCollector
from kvferry.worker.tensor_parallel_driver import TensorParallelDriver, is_store_compatible
from kvferry.worker.worker import Worker
from kvferry_kernels import numba_utils


def preload_kernels() -> None:
    """Run the part of the warm-up that needs no weights, while the memory server loads them."""
    if get_local_device().type == "cpu":
        numba_utils.preload_numba()


async def start_worker(
    worker_id: str,
    role: WorkerRole,
    memory_server: MemoryServerInfo,
    batch_config: BatchConfig,
    run_id: str,
    secret: bytes,
    host: str,
    redis_url: str | None,
    store: WorkerInfo | None = None,
    tp_driver: TensorParallelDriver | None = None,
) -> Worker:
    """Return a worker that is warmed up and listening. The caller must call its `run` method."""
    torch.set_grad_enabled(False)
    spec, layout, weights, kv_cache_buffer, region = memory = map_device_memory(memory_server)
    block_pool, stats, offload_backend = BlockPool(), WorkerStats(), None
    tier_slots: tuple[int, ...] = ()
    if store and is_store_compatible(store, memory, tp_driver):
        store_client = await _connect_to_store(store, secret)
        handshake = await store_client.handshake()
        host_buffer = create_host_buffer(handshake.memory, kv_cache_buffer, layout, tp_driver)
        tier_slots = len(host_buffer.slots), handshake.num_disk_slots
        if role == "prefill":
            store_client.close()  # Decode workers receive, and offload, all KV that it computes.
        else:
            kv_cache_manager = KVCacheManager(block_pool, layout.groups, layout.block_size)
            offload_backend = StoreOffloadBackend(store_client, host_buffer, kv_cache_manager, stats)
    max_model_len = compute_max_model_len(
        spec, layout, memory_server.cache, memory_server.max_model_len, tier_slots
    )
    engine = build_engine(
        spec,
        weights,
        layout,
        kv_cache_buffer,
        batch_config,
        packed=memory_server.can_pack_weights and role == "decode",
        block_pool=block_pool,
        stats=stats,
        offload_backend=offload_backend,
        rank_group=tp_driver.connect_ranks(memory, host) if tp_driver else None,
    )

    # No process knows `address` until this function has returned, so `worker` is bound before its first use.
    _, address = await rpc.listen(host, secret, lambda channel: worker.handle_connection(channel))
    info = WorkerInfo(
        id=worker_id,
        role=role,
        epoch=now_us(),
        pid=os.getpid(),
        address=address,
        device=memory_server.device,
        identity=memory_server.identity,
        block_size=layout.block_size,
        max_model_len=max_model_len,
        resident_len=memory_server.max_model_len,
        vocab_size=spec.vocab_size,
        has_head=spec.has_lm_head,
        ranks=memory_server.model.ranks,
        devices=(memory_server.device, *(rank.device for rank in tp_driver.rank_infos)) if tp_driver else (),
        store=offload_backend.store.info.id if offload_backend else None,
        segments_refusal=get_unsupported_reason(engine.model_runner),
    )
    transfer_manager = KVTransferManager(
        info,
        run_id,
        kv_cache_buffer,
        region,
        layout,
        tp_driver,
        host_buffer=offload_backend.host_buffer if offload_backend else None,
    )
    channel = await rpc.connect(memory_server.address, secret)
    quota_client = BlockQuotaClient(
        channel, role, engine.scheduler, memory_server.num_blocks, kv_cache_buffer.device
    )
    await quota_client.wait_for_initial_blocks(len(layout.groups))  # The shortest sequence needs this many.
    await _warm_up(engine, transfer_manager)
    engine_record = await build_engine_record(
        engine, info, run_id, spec, weights, batch_config.profile_kernels
    )
    reporter = OutputReporter(
        engine.scheduler,
        stats,
        KVEventPublisher(info, block_pool, run_id, redis_url),
        TelemetryCollector(engine, engine_record, sum(tensor.nbytes for tensor in weights.values())),
    )
    offload_manager = None
    if offload_backend:
        offload_manager = KVOffloadManager(
            offload_backend, engine.scheduler, stats, transfer_manager, has_disk=tier_slots[1] > 0
        )
    engine_client = EngineClient(engine)
    handler = _build_request_handler(
        info, engine, engine_client, transfer_manager, offload_manager, secret, memory_server.cache.lease_s
    )
    worker = Worker(info, engine, engine_client, handler, quota_client, reporter, offload_manager)
    if role == "decode":
        engine.structured_output_manager.warm_up()
    return worker


def _build_request_handler(
    info: WorkerInfo,
    engine: Engine,
    engine_client: EngineClient,
    transfer_manager: KVTransferManager,
    offload_manager: KVOffloadManager | None,
    secret: bytes,
    lease_s: float,
) -> RequestHandler:
    """Build the KV sources and the optional features that this worker's model and offload tiers support."""
    runner, peers = engine.model_runner, PeerConnections(secret)
    puller = KVPuller(engine_client, transfer_manager)
    local_loaders: list[KVLoader] = []
    long_context_manager, segment_manager = None, None
    if offload_manager:
        local_loaders.append(OffloadLoader(engine_client, offload_manager.backend, transfer_manager))
        if info.max_model_len > info.resident_len:
            connect_to_store = partial(_connect_to_store, offload_manager.backend.store.info, secret)
            long_context_manager = LongContextManager(
                engine, engine_client, transfer_manager, offload_manager, connect_to_store, info.resident_len
            )
    prefill_runner = PrefillRunner(engine_client, local_loaders)
    if info.segments_refusal is None:
        runs = SegmentRunCache(engine)
        run_loader = SegmentRunLoader(runs, prefill_runner, puller, peers, offload_manager, info.resident_len)
        segment_manager = SegmentReuseManager(engine_client, runs, run_loader, runner.layout.block_bytes)
    lora_weight_pool = runner.lora_manager.weight_pool if runner.lora_manager else None
    return RequestHandler(
        worker_id=info.id,
        engine=engine,
        puller=puller,
        peers=peers,
        local_loaders=local_loaders,
        kv_provider=KVProvider(prefill_runner, puller, lease_s),
        lora_slots=LoraSlotManager(engine.executor, lora_weight_pool, runner.device),
        crash_isolation=CrashIsolation(),
        segment_manager=segment_manager,
        long_context_manager=long_context_manager,
        lease_s=lease_s,
    )


async def _connect_to_store(store: WorkerInfo, secret: bytes) -> OffloadStoreClient:
    return OffloadStoreClient(store, await rpc.connect(store.address, secret))


async def _warm_up(engine: Engine, transfer_manager: KVTransferManager) -> None:
    """Compile the kernels that are outside the CUDA graphs. The sequences are too short to be cached."""
    for params in SamplingParams(max_tokens=1), SamplingParams(max_tokens=1, top_k=2):
        await run_probe(engine, [0], params)
    pool = engine.scheduler.block_pool
    block_ids = pool.allocate(1)
    await transfer_manager.warm_up(block_ids[0])
    pool.release(block_ids)
