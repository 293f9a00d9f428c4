"""Runs a real gateway and real workers in the test process."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from kvferry.client import AsyncClient
from kvferry.core.config import BatchConfig, CacheConfig, ClusterInfo, ModelConfig
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.server import Gateway
from kvferry.memory_server.server import MemoryServer
from kvferry.worker.startup import start_worker
from tests.support.gateway import MODEL_NAME, GatewayHarness, find_free_port
from tests.support.workers import HOST, SECRET, patch_cuda_ipc


@asynccontextmanager
async def run_real_workers(directory, roles=("prefill", "decode"), lora=None, redis_url=None):
    """Yield the `ClusterInfo` and the workers. Prompts are prefilled remotely where possible."""
    memory_server, model = MemoryServer(), ModelConfig(path=str(directory), dtype="float32", lora=lora)
    memory_info = await memory_server.start(
        model, CacheConfig(kv_cache_gb=0.05, block_size=16), len(roles), SECRET, HOST
    )
    batch = BatchConfig(max_num_batched_tokens=64)
    workers, tasks = [], []
    for index, role in enumerate(roles):
        with patch_cuda_ipc([memory_server]):
            workers.append(
                await start_worker(f"{role}-{index}", role, memory_info, batch, "run", SECRET, HOST, None)
            )
        tasks.append(asyncio.create_task(workers[-1].run()))
    infos = tuple(worker.info for worker in workers)
    try:
        yield (
            ClusterInfo(run_id="run", secret=SECRET, workers=infos, prefill_at="remote", redis_url=redis_url),
            workers,
        )
    finally:
        for task in tasks:
            if not task.cancel():
                task.result()  # Raises the exception that stopped the worker.


@asynccontextmanager
async def run_real_gateway(directory, info, key=None, **settings):
    """Yield a `GatewayHarness` that has a gRPC client as `grpc`."""
    api = GatewayHarness()
    config = GatewayConfig(
        model_name=MODEL_NAME, model_path=str(directory), port=0, grpc_port=find_free_port(), **settings
    )
    async with AsyncExitStack() as stack:
        api.gateway = await stack.enter_async_context(Gateway(config, info))
        api.url, headers = (
            f"http://{HOST}:{api.gateway.port}",
            {"authorization": f"Bearer {key}"} if key else {},
        )
        api.http = await stack.enter_async_context(aiohttp.ClientSession(api.url, headers=headers))
        api.grpc = await stack.enter_async_context(AsyncClient(f"{HOST}:{config.grpc_port}", api_key=key))
        yield api
