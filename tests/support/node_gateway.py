"""Runs a real gateway with a `NodeHarness`, which checks that no block leaks."""

from contextlib import asynccontextmanager

from kvferry.core.config import ClusterInfo
from kvferry.gateway.auth.tenants import read_tenants
from tests.support.real_gateway import run_real_gateway
from tests.support.workers import SECRET, run_node


@asynccontextmanager
async def run_node_gateway(
    directory, roles=("decode",), *, api_keys=(), tiers=None, prefill_at="auto", **cache
):
    """Yield a `GatewayHarness` that has the `NodeHarness` as `node`."""
    async with run_node(directory, roles, tiers, **{"kv_cache_gb": 0.03, "block_size": 16} | cache) as node:
        workers = tuple(worker.info for worker in node.workers)
        info = ClusterInfo(run_id="run", secret=SECRET, workers=workers, prefill_at=prefill_at)
        async with run_real_gateway(directory, info, tenants=read_tenants(api_keys)) as api:
            api.node = node
            yield api
