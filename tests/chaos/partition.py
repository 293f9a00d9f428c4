"""A cluster on two Ray nodes in two network namespaces, and a partition between them.

`python -m tests.chaos.partition [--lose-node]` makes both namespaces, and nothing leaves them.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

from kvferry.cluster import host
from tests.chaos.faults import (
    RECOVERY_TIMEOUT_S,
    assert_no_leaks,
    list_members,
    run_chaos_cluster,
    wait_until_recovered,
)
from tests.chaos.model import save_plain_model
from tests.chaos.traffic import TrafficGenerator
from tests.support.server import filter_running, wait_until

NEAR, FAR = "192.0.2.1", "192.0.2.2"
RAY, REDIS = f"{NEAR}:6380", f"redis://{NEAR}:6379"


# UCX finds its devices under /sys, which shows the network namespace that mounted it.
ISOLATE_COMMAND = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "sh",
    "-c",
    'mount -t sysfs sysfs /sys && exec "$@"',
    "sh",
]


class IsolatedNetwork:
    """This namespace and a second one, joined by a link and to nothing else."""

    def __init__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        command = [ISOLATE_COMMAND[0], *ISOLATE_COMMAND[2:], "sh", "-c", "echo; exec cat"]
        self._namespace_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._namespace_process.stdout.readline()
        self.enter_commands = {
            NEAR: [],
            FAR: ["nsenter", "--net", "--mount", "--wd", "--target", str(self._namespace_process.pid)],
        }
        self._run_ip_command(
            NEAR, f"link add wire type veth peer name wire netns {self._namespace_process.pid}"
        )
        for side in NEAR, FAR:
            for command in f"address add {side}/24 dev wire", "link set wire up", "link set lo up":
                self._run_ip_command(side, command)

    def partition(self):
        """Packets go to a hardware address that nobody has, so they vanish without an error."""
        for side, other in (NEAR, FAR), (FAR, NEAR):
            self._run_ip_command(
                side, f"neighbour replace {other} dev wire lladdr 02:00:00:00:00:01 nud permanent"
            )

    def reconnect(self):
        for side, other in (NEAR, FAR), (FAR, NEAR):
            self._run_ip_command(side, f"neighbour delete {other} dev wire")

    def count_transferred_bytes(self):
        [link] = json.loads(self._run_ip_command(NEAR, "-json -statistics link show wire"))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]

    def _run_ip_command(self, side, command):
        return subprocess.check_output([*self.enter_commands[side], "ip", *command.split()])


def main(stack, lose_node):
    def make_directory():
        stack.callback(shutil.rmtree, directory := host.make_run_directory(), ignore_errors=True)
        stack.callback(host.kill_descendants)
        return directory

    def start_node(side, *arguments):
        command = [sys.executable, "-m", "tests.chaos.ray_node", make_directory(), side, token, *arguments]
        subprocess.run([*network.enter_commands[side], *command], check=True, stdout=subprocess.DEVNULL)

    def wait_for_progress(count):
        enough = traffic.counts["finished"] + count
        wait_until(lambda: traffic.failures or traffic.counts["finished"] >= enough, RECOVERY_TIMEOUT_S)

    host.set_child_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Lets the clean-up run.
    network, directory = IsolatedNetwork(), make_directory()
    (token := directory / "token").write_text(secrets.token_hex(32))
    # The namespaces share one kernel: without this, UCX would find its way through shared memory.
    os.environ.pop("UCX_NET_DEVICES", None)  # an earlier test in the parent process may have set it to "lo"
    os.environ.update(UCX_TLS="tcp,self", RAY_AUTH_TOKEN_PATH=str(token), OMP_NUM_THREADS="1")
    options = ["--bind", NEAR, "--protected-mode", "no", "--save", ""]
    subprocess.Popen(["redis-server", *options], cwd=directory, stdout=subprocess.DEVNULL)
    start_node(NEAR, "--head", "--port", RAY.split(":")[1], "--include-dashboard", "false")
    start_node(FAR, "--address", RAY)

    flags = "--ray-address", RAY, "--redis-url", REDIS, "--prefill", 1, "--decode", 2
    server = stack.enter_context(run_chaos_cluster(directory, save_plain_model(directory / "model"), *flags))
    before, sent = list_members(server), network.count_transferred_bytes()
    here = os.readlink("/proc/self/ns/net")
    far = {name for name, each in before.items() if os.readlink(f"/proc/{each['pid']}/ns/net") != here}
    assert [before[name]["role"] for name in far].count("decode") == 1
    with TrafficGenerator(server, 0, distinct=10) as traffic:
        wait_for_progress(30)
        crossed = [
            t for t in traffic.transfers if (t["source_worker"] in far) != (t["destination_worker"] in far)
        ]
        assert crossed and {(each["status"], each["transport"]) for each in crossed} == {("ok", "UCX")}
        assert sum(each["bytes"] for each in crossed) < network.count_transferred_bytes() - sent

        network.partition()
        cut_at = time.monotonic()
        wait_until(lambda: not any(list_members(server)[name]["alive"] for name in far))
        noticed_s = time.monotonic() - cut_at
        wait_for_progress(16)
        assert server.get_status("/ready") == 200
        wait_until(lambda: "The memory server of" in server.log)
        if lose_node:
            wait_until(lambda: "no other node is free" in server.log, RECOVERY_TIMEOUT_S)
        network.reconnect()
        mended_at = time.monotonic()
        if lose_node:
            start_node(FAR, "--address", RAY)
        wait_until_recovered(server, {before[name]["pid"] for name in far})
        whole_s = time.monotonic() - mended_at
        wait_for_progress(30)
    assert_no_leaks(server, REDIS)
    assert any(name.startswith("migrated") for name in traffic.counts)
    assert all(
        each["epoch"] == before[name]["epoch"]
        for name, each in list_members(server).items()
        if name not in far
    )
    old = {before[name]["pid"] for name in far}
    wait_until(
        lambda: not [process for process in filter_running(host.get_descendants()) if process.pid in old]
    )
    print(
        f"Noticed after {noticed_s:.1f} s; whole {whole_s:.1f} s after the link was back",
        dict(traffic.counts),
    )


if __name__ == "__main__":
    if "--inside" not in sys.argv:
        os.execvp(
            "unshare", [*ISOLATE_COMMAND, sys.executable, "-m", __spec__.name, "--inside", *sys.argv[1:]]
        )
    with ExitStack() as stack:
        main(stack, "--lose-node" in sys.argv)
