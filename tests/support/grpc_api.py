"""Runs the scripted gateway with gRPC enabled, and external programs as its clients."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import pytest_asyncio

from kvferry.client import AsyncClient
from tests.support.gateway import find_free_port, run_scripted_gateway

ROOT = Path(__file__).parents[2]
MAX_MODEL_LEN = 4096


def skip_without_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@asynccontextmanager
async def run_scripted_grpc_gateway(**settings):
    """Like `run_scripted_gateway`, but also set the gRPC `address` and an asyncio `client`."""
    port = find_free_port()
    cluster = {"prefill": 1, "prefill_at": "remote", "max_model_len": MAX_MODEL_LEN}
    async with run_scripted_gateway(cluster=cluster, grpc_port=port, **settings) as api:
        api.address = f"127.0.0.1:{port}"
        async with AsyncClient(api.address) as api.client:
            yield api


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_api():
    async with run_scripted_grpc_gateway() as api:
        yield api


@pytest.fixture
def api(shared_api):
    """Return the module's shared gateway. Its tests must set `loop_scope="module"`."""
    shared_api.reset()
    return shared_api


async def run_program(*command, **options):
    """Run `command` in a thread, so that this event loop can serve its requests."""
    command = list(map(str, command))
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, **options)


async def run_grpcurl(address, method, request=None):
    """Return the response messages of `method`. grpcurl discovers the API by reflection."""
    result = await run_program(
        "grpcurl", "-plaintext", "-d", "@", address, method, input=json.dumps(request or {})
    )
    assert result.returncode == 0, result.stderr
    return json.loads("[" + result.stdout.replace("}\n{", "},{") + "]")
