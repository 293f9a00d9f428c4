"""Ray's own processes being slow, dead or hung. `python -m tests.chaos exits` covers each process."""

import signal
import subprocess
import sys
import time

import pytest

from kvferry.cluster import running_cluster
from kvferry.cluster.child_process import ChildProcess
from kvferry.core.errors import StartupError
from kvferry.gateway.config import GatewayConfig
from tests.chaos.faults import find_processes, run_chaos_cluster
from tests.chaos.model import save_plain_model
from tests.chaos.process_faults import DECODE_ONLY, FATAL_FAULTS
from tests.support.server import wait_until


def test_ray_starts_while_its_agents_are_delayed_and_the_loss_of_one_ends_the_server(tmp_path):
    (tmp_path / "triggers").mkdir()
    (delay_trigger := tmp_path / "triggers" / "delay-agents").touch()
    with run_chaos_cluster(tmp_path, save_plain_model(tmp_path / "model"), *DECODE_ONLY) as server:
        assert server.get_status("/ready") == 200 and not find_processes(server, "ray::RuntimeEnvAgent")
        delay_trigger.unlink()
        wait_until(lambda: find_processes(server, "ray::RuntimeEnvAgent"))
        FATAL_FAULTS["kill_runtime_env_agent"](server)


def test_a_drain_ends_although_the_driver_does_not_answer(monkeypatch, caplog):
    monkeypatch.setattr(running_cluster, "_DRIVER_GRACE_S", 0.1)
    driver = ChildProcess("Ray driver", "kvferry.cluster.driver_process")
    try:
        driver.send_signal(signal.SIGSTOP)
        config = GatewayConfig(model_name="", model_path="", drain_timeout_s=0.2)
        started = time.monotonic()
        running_cluster.RunningCluster(config, None, None, driver, [], None).supervise(
            should_drain=lambda: True
        )
        assert time.monotonic() - started >= 0.2 and "has not answered" in caplog.text
        with pytest.raises(StartupError, match="status -9"):
            driver.receive()
    finally:
        driver.send_signal(signal.SIGKILL)
        driver.stop()


_RENAMED_ATTRIBUTE_PROGRAM = """
import pathlib, sys
from kvferry.cluster import private_ray, ray_node
from kvferry.core.errors import StartupError

directory = pathlib.Path(sys.argv[1])
private_ray.configure_private_ray(directory)
import ray, ray.scripts.scripts
from ray._private import node, ray_constants, services

ray.init = ray.scripts.scripts.cli = lambda *_, **__: sys.exit("Ray was started")
start_local = lambda: private_ray.start_ray(directory)
start_pod = lambda: ray_node.start_node(directory, "127.0.0.1", directory / "ray_token", [])
for start, owner, name in [
    (start_local, node.Node, "start_api_server"),
    (start_local, node.Node, "start_monitor"),
    (start_pod, node.Node, "start_api_server"),
    (start_pod, node.Node, "start_ray_client_server"),
    (start_pod, services, "node_ip_address_from_perspective"),
    (start_pod, ray_constants, "ENABLE_RAY_CLUSTER"),
]:
    original = getattr(owner, name)
    delattr(owner, name)
    try:
        start()
    except StartupError as error:
        print(f".{name}, which kvferry overrides" in str(error))
    setattr(owner, name, original)
"""


def test_a_ray_without_an_overridden_attribute_is_not_started(tmp_path):
    command = [sys.executable, "-c", _RENAMED_ATTRIBUTE_PROGRAM, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["True"] * 6
