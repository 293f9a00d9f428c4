"""A Ray with its real autoscaler, whose nodes are processes on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from kvferry.cluster import host
from kvferry.cluster.ray_node import start_node

_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "00000"  # as that provider expects
_STORE_BYTES = 100 << 20


class AutoscaledRay:
    def __init__(self, address, token, head):
        self.address, self.token, self._head = address, token, head

    def nodes(self):
        """The head's process among them."""
        return set(filter(_is_raylet, self._head.children(recursive=True)))


def _is_raylet(process):
    try:
        return process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def run_autoscaled_ray():
    """Starts with only the head. Each further node fits one decode worker, and has a fake GPU."""
    directory = host.make_run_directory()
    (directory / "token").write_text(secrets.token_hex(32))
    command = [sys.executable, "-m", __name__, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        try:
            address = next(line for line in head.stdout if line.startswith("127.")).strip()
            yield AutoscaledRay(address, directory / "token", psutil.Process(head.pid))
        finally:
            head.communicate("\n")
            shutil.rmtree(directory)


def main(directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    provider = {"type": "external", "module": _PROVIDER, "gcs_address": f"127.0.0.1:{port}"}
    provider |= dict.fromkeys(
        ("disable_node_updaters", "disable_launch_config_check", "launch_multiple"), True
    )
    resources = {"CPU": 1, "GPU": 1, "decode": 1, "object_store_memory": _STORE_BYTES}
    config = {
        "cluster_name": "test",
        "provider": provider,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "max_workers": 5,
        "idle_timeout_minutes": 0.05,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "decode": {"resources": resources, "node_config": {}, "max_workers": 5},
        },
    }
    for commands in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{commands}_commands"] = []
    (directory / "config.json").write_text(json.dumps(config))
    os.environ.update(RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1")
    os.environ.update(RAY_CLOUD_INSTANCE_ID=_HEAD_ID, RAY_OVERRIDE_NODE_ID_FOR_TESTING=_HEAD_ID)
    flags = f"--head --port {port} --num-cpus 0 --num-gpus 0 --object-store-memory {_STORE_BYTES}"
    flags += (
        " --include-dashboard false --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0"
    )
    flags += f" --temp-dir {directory}/r --autoscaling-config {directory}/config.json"
    host.set_child_subreaper()
    try:
        start_node(directory, "127.0.0.1", directory / "token", flags.split())
        print(provider["gcs_address"], flush=True)
        sys.stdin.readline()
    finally:
        host.kill_descendants()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
