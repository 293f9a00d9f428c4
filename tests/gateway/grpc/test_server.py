import json
import socket
import subprocess

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvferry.client import CallError
from kvferry.core.errors import StartupError
from tests.support.gateway import DOCK_FUNCTION, format_tool_call, run_scripted_gateway
from tests.support.grpc_api import (
    ROOT,
    run_grpcurl,
    run_program,
    run_scripted_grpc_gateway,
    skip_without_program,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


@skip_without_program("buf")
@pytest.mark.parametrize("check", [["lint"], ["format", "--diff", "--exit-code"]])
async def test_buf_accepts_the_proto(check):
    result = subprocess.run(["buf", *check], cwd=ROOT / "proto", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@skip_without_program("grpcurl")
async def test_grpcurl_needs_no_proto_files(api):
    listing = await run_program("grpcurl", "-plaintext", api.address, "list")
    names = {"kvferry.v1.ChatService", "kvferry.v1.ModelService", "kvferry.v1.ReceiptService"}
    assert names < set(listing.stdout.split())
    assert await run_grpcurl(api.address, "grpc.health.v1.Health/Check") == [{"status": "SERVING"}]

    api.queue_replies(format_tool_call("dock", berth=5))
    chat = {
        "messages": [{"role": "ROLE_USER", "content": "Dock at 5"}],
        "tools": [{"name": "dock", "parameters_json": json.dumps(DOCK_FUNCTION["parameters"])}],
    }
    chunks = await run_grpcurl(api.address, "kvferry.v1.ChatService/StreamChat", {"chat": chat})
    calls = [delta["tool_call"] for chunk in chunks for delta in chunk["deltas"] if "tool_call" in delta]
    assert json.loads("".join(call.get("arguments_json", "") for call in calls)) == {"berth": 5}
    assert ["id" in chunk for chunk in chunks] == ["usage" in chunk for chunk in reversed(chunks)]
    assert sum("id" in chunk for chunk in chunks) == 1


async def test_health_needs_no_key_and_reflects_worker_status():
    async with (
        run_scripted_grpc_gateway(api_keys=("red",)) as api,
        grpc.aio.insecure_channel(api.address) as channel,
    ):
        health = HealthStub(channel)
        watch = health.Watch(HealthCheckRequest(service="kvferry.v1.ChatService"))
        assert (await watch.read()).status == HealthCheckResponse.SERVING
        for worker in api.workers:
            await worker.stop()
        assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
        assert (await health.Check(HealthCheckRequest())).status == HealthCheckResponse.NOT_SERVING
        with pytest.raises(grpc.RpcError) as exc_info:
            await health.Check(HealthCheckRequest(service="barge"))
        assert exc_info.value.code() == grpc.StatusCode.NOT_FOUND
        watch.cancel()


async def test_worker_restart_timeout_fails_streams_and_new_calls(monkeypatch):
    monkeypatch.setattr("kvferry.router.router._WORKER_RESTART_TIMEOUT_S", 0.01)
    async with run_scripted_grpc_gateway() as api:
        api.queue_replies("wave " * 4000)
        api.worker.step_s = 0.01
        with pytest.raises(CallError) as exc_info:
            async with api.client.stream("Ahoy") as stream:
                async for _ in stream:
                    await api.worker.stop()
        assert (exc_info.value.status, exc_info.value.code) == (grpc.StatusCode.INTERNAL, "generation_failed")
        with pytest.raises(CallError) as exc_info:
            await api.client.chat("Ahoy")
        assert exc_info.value.status == grpc.StatusCode.UNAVAILABLE


async def test_port_in_use_is_a_startup_error():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(StartupError, match="--grpc-port"):
        async with run_scripted_gateway(grpc_port=listener.getsockname()[1]):
            pass
