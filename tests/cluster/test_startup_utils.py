"""The parts of start-up that need no Ray."""

import os
import socket
from pathlib import Path

import huggingface_hub.constants
import pytest

from kvferry.cluster.host import reserve_port
from kvferry.cluster.hub import ModelSource, fetch_model, resolve_model
from kvferry.cluster.layout import assign_workers_to_devices, count_active_workers
from kvferry.cluster.private_redis import check_redis
from kvferry.core.errors import StartupError
from kvferry.gateway.config import GatewayConfig
from tests.support.server import MODEL_NAME


@pytest.mark.parametrize(
    ("prefill", "decode", "devices", "names", "active"),
    [
        (1, 1, 1, ["decode-0 prefill-0"], {"auto": [1], "remote": [2], "local": [1]}),
        (1, 1, 8, ["decode-0", "prefill-0"], {"auto": [1, 1], "remote": [1, 1]}),
        (2, 1, 2, ["decode-0 prefill-1", "prefill-0"], {"auto": [1, 1], "remote": [2, 1]}),
        (2, 2, 2, ["decode-0 prefill-0", "decode-1 prefill-1"], {"auto": [2, 2], "local": [1, 1]}),
    ],
)
def test_devices_are_shared_only_when_they_run_out(prefill, decode, devices, names, active):
    layout = assign_workers_to_devices(prefill, decode, devices)
    assert [" ".join(name for name, _ in seats) for seats in layout] == names
    assert {
        mode: [count_active_workers(seats, decode, mode) for seats in layout] for mode in active
    } == active


def test_a_redis_that_does_not_answer_is_named_without_its_password(tmp_path):
    with pytest.raises(StartupError, match="--redis-url") as error:
        check_redis(f"unix://:hunter2@{tmp_path}/none")
    assert "hunter2" not in str(error.value)


def test_a_reserved_port_admits_gateways_but_no_second_server():
    with reserve_port(socket.create_server(("127.0.0.1", 0))) as reservation:
        config = GatewayConfig(
            model_name="", model_path="", port=reservation.getsockname()[1], grpc_port=None
        )
        with pytest.raises(StartupError, match="in use"):
            config.validate()
        with (
            config.bind_socket(config.port, "", shared=True),
            config.bind_socket(config.port, "", shared=True),
        ):
            socket.create_connection(reservation.getsockname()).close()


def test_random_weights_need_only_the_small_files(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    directory = Path(fetch_model(resolve_model(ModelSource(MODEL_NAME)), weights=False))
    assert directory.is_relative_to(tmp_path)
    assert {Path(name).suffix for name in os.listdir(directory)} == {".json"}


def test_a_name_that_cannot_be_on_the_hub_is_an_unknown_model():
    with pytest.raises(StartupError, match="Unknown model"):
        resolve_model(ModelSource("no/such/model"))
