import re
import socket

import grpc
import pytest

from kvferry.core.errors import StartupError
from kvferry.gateway.auth.tenants import read_tenants
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.http.app import OPERATIONS
from kvferry.v1.models_pb2 import ListModelsRequest
from kvferry.v1.models_pb2_grpc import ModelServiceStub
from tests.support.gateway import run_scripted_gateway
from tests.support.grpc_api import run_scripted_grpc_gateway

ALICE, BOB = {"Authorization": "Bearer key-a"}, {"x-api-key": "key-b"}
KEYS = ("key-a", "key-b")


def make_config(**settings):
    return GatewayConfig(**{"model_name": "m", "model_path": "", "port": 0, "grpc_port": 0} | settings)


async def test_api_key_is_required_except_for_probes_and_static_files():
    async with run_scripted_gateway(api_keys=KEYS) as api:
        for operation in OPERATIONS:
            open_paths = ("/health", "/ready", "/", "/docs", "/openapi.json")
            is_open = operation.path in open_paths or operation.path.startswith("/console/")
            status = 200 if is_open else 401
            for headers in ({}, {"Authorization": "Bearer key-c"}, {"x-api-key": ""}, {"x-api-key": "港"}):
                path = re.sub("{.*?}", "x", operation.path)
                await api.request(operation.method, path, headers=headers, status=status)
        await api.chat(headers=ALICE | {"Host": "ferry.example"})
        await api.chat(headers=BOB)


async def test_tenants_are_isolated(redis_url):
    async with run_scripted_gateway(api_keys=KEYS, cluster={"redis_url": redis_url}) as api:

        async def get_cached_tokens(headers, **fields):
            reply = await api.chat("keel " * 99, headers=headers, **fields)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [await get_cached_tokens(ALICE), await get_cached_tokens(BOB)] == [0, 0]
        assert await get_cached_tokens({"x-api-key": "key-a"}) > 0
        await api.chat(headers=BOB, tenant="other", status=400)

        conversation = (await api.post("/v1/conversations", {}, headers=ALICE))["id"]
        response = await api.post("/v1/responses", {"input": "Ahoy"}, headers=ALICE)
        for path in (
            f"conversations/{conversation}",
            f"responses/{response['id']}",
            f"receipts/{response['id']}",
        ):
            await api.get(f"/v1/{path}", headers=BOB, status=404)
            await api.get(f"/v1/{path}", headers=ALICE)
        await api.request("DELETE", f"/v1/conversations/{conversation}", headers=BOB, status=404)
        for fields in (
            {"conversation": conversation},
            {"previous_response_id": response["id"]},
            {"input": [{"type": "item_reference", "id": response["output"][0]["id"]}]},
        ):
            await api.post("/v1/responses", {"input": "Ahoy"} | fields, headers=BOB, status=404)
        assert response["id"] not in str(await api.get("/v1/cluster", headers=BOB))


async def test_host_and_origin_are_checked_without_api_keys():
    async with run_scripted_gateway(
        allowed_hosts=("Ferry.test",), allowed_origins=("https://ui.test",)
    ) as api:
        for host in ("localhost:1", "127.0.0.1", "[::1]:8000", "ferry.test:80"):
            await api.chat(headers={"Host": host})
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:8000"):
            await api.chat(headers={"Host": host}, status=403)
            await api.get("/health", headers={"Host": host})
        for origin in ("https://other.test", "null", "http://localhost:3000"):
            await api.chat(headers={"Origin": origin}, status=403)
        await api.chat(headers={"Origin": api.url})
        await api.chat(headers={"Origin": "https://ui.test"})
        preflight = {"Origin": "https://ui.test", "Access-Control-Request-Method": "POST"}
        async with api.http.options("/v1/chat/completions", headers=preflight) as response:
            assert response.headers["Access-Control-Allow-Origin"] == "https://ui.test"


async def test_grpc_origin_is_checked_without_api_keys():
    async with (
        run_scripted_grpc_gateway(allowed_origins=("https://ui.test",)) as api,
        grpc.aio.insecure_channel(api.address) as channel,
    ):

        async def get_status_code(origin):
            call = ModelServiceStub(channel).ListModels(ListModelsRequest(), metadata=[("origin", origin)])
            return await call.code()

        for origin in ("https://other.test", "null"):
            assert await get_status_code(origin) == grpc.StatusCode.PERMISSION_DENIED
        assert await get_status_code("https://ui.test") == grpc.StatusCode.OK


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_non_loopback_host_requires_keys_or_allow_unauthenticated(host):
    with pytest.raises(StartupError, match="--api-key"):
        make_config(host=host).check_access()
    make_config(host=host, tenants=read_tenants(KEYS)).check_access()
    make_config(host=host, allow_unauthenticated=True).check_access()


def test_empty_api_key_is_rejected():
    with pytest.raises(StartupError, match="not empty"):
        read_tenants([""])


@pytest.mark.parametrize(("field", "flag"), [("port", "--port"), ("grpc_port", "--grpc-port")])
def test_port_bound_with_reuseport_is_reported_as_in_use(field, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        config = make_config(**{field: other.getsockname()[1]})
        with pytest.raises(StartupError, match=f"in use.*{flag}"):
            config.validate()
    config.validate()
