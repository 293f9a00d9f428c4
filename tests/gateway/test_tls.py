import ssl
import subprocess

import aiohttp
import grpc
import pytest

from kvferry.client import AsyncClient, CallError
from kvferry.core.errors import StartupError
from kvferry.gateway.config import GatewayConfig
from tests.support.grpc_api import run_scripted_grpc_gateway, skip_without_program

pytestmark = skip_without_program("openssl")


def create_certificate(directory, *options):
    files = {"ssl_certfile": str(directory / "chain.pem"), "ssl_keyfile": str(directory / "key.pem")}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=ferry -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    paths = ["-out", files["ssl_certfile"], "-keyout", files["ssl_keyfile"]]
    subprocess.run([*command.split(), *names, *paths, *options], check=True, capture_output=True)
    return files


async def test_both_ports_require_tls(tmp_path, monkeypatch):
    files = create_certificate(tmp_path, "-nodes")
    async with run_scripted_grpc_gateway(**files) as api:
        url = api.url.replace("http", "https")
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=files["ssl_certfile"]))
        async with aiohttp.ClientSession(url, connector=connector) as https:
            response = await https.post("/v1/completions", json={"prompt": "Ahoy", "stream": True})
            assert "[DONE]" in await response.text()
        with pytest.raises(aiohttp.ClientError):
            await api.get("/health")

        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        async with AsyncClient(f"grpcs://{api.address}") as untrusting_client:
            for client in (api.client, untrusting_client):
                with pytest.raises(CallError) as exc_info:
                    await client.models()
                assert exc_info.value.status == grpc.StatusCode.UNAVAILABLE
        monkeypatch.setenv("SSL_CERT_FILE", files["ssl_certfile"])
        async with AsyncClient(f"grpcs://{api.address}") as client:
            assert (await client.chat("Ahoy")).choices[0].message.content == "Aye"


def test_invalid_tls_files_are_rejected_at_start_up(tmp_path):
    files = create_certificate(tmp_path, "-passout", "pass:anchor")
    for settings, expected_text in (
        (files, "must not be encrypted"),
        ({"ssl_keyfile": files["ssl_keyfile"]}, "needs --ssl-certfile"),
        ({"ssl_certfile": files["ssl_certfile"]}, "and its key"),
        ({"ssl_certfile": str(tmp_path / "none")}, "No such file"),
    ):
        with pytest.raises(StartupError, match=expected_text):
            GatewayConfig(model_name="m", model_path="", **settings).validate()
