"""One worker whose two ranks are on two Ray nodes, under traffic, while its processes are killed in turn.

`python -m tests.parallel.two_nodes` creates two network namespaces, and sends no traffic outside them.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

from kvferry.cluster import host
from tests.chaos.faults import RECOVERY_TIMEOUT_S, assert_no_leaks, run_chaos_cluster, wait_until_recovered
from tests.chaos.partition import FAR, ISOLATE_COMMAND, NEAR, RAY, REDIS, IsolatedNetwork
from tests.chaos.traffic import TrafficGenerator
from tests.support.mla_models import save_mla_model
from tests.support.server import filter_running, wait_until


def find_actors(kind):
    return [p for p in filter_running(host.get_descendants()) if p.name().startswith(f"ray::{kind}")]


def get_network_namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def main(stack):
    def create_directory():
        stack.callback(shutil.rmtree, directory := host.make_run_directory(), ignore_errors=True)
        stack.callback(host.kill_descendants)
        return directory

    def wait_for_requests(count):
        target_count = traffic.counts["finished"] + count
        wait_until(lambda: traffic.failures or traffic.counts["finished"] >= target_count, RECOVERY_TIMEOUT_S)

    host.set_child_subreaper()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Run the cleanup on SIGTERM too.
    network, directory = IsolatedNetwork(), create_directory()
    (token := directory / "token").write_text(secrets.token_hex(32))
    os.environ.pop("UCX_NET_DEVICES", None)  # an earlier test in the parent process may have set it to "lo"
    os.environ.update(UCX_TLS="tcp,self", RAY_AUTH_TOKEN_PATH=str(token), OMP_NUM_THREADS="1")
    os.environ["KVFERRY_ALLOW_CPU_FALLBACK"] = "1"
    options = ["--bind", NEAR, "--protected-mode", "no", "--save", ""]
    subprocess.Popen(["redis-server", *options], cwd=directory, stdout=subprocess.DEVNULL)
    head = "--head", "--port", RAY.split(":")[1], "--include-dashboard", "false"
    for side, arguments in (NEAR, head), (FAR, ("--address", RAY)):
        # Each node claims one GPU, so the placement group must span both. The ranks use the CPU.
        command = [sys.executable, "-m", "tests.chaos.ray_node", create_directory(), side, token, *arguments]
        subprocess.run(
            [*network.enter_commands[side], *command, "--num-gpus", "1"],
            check=True,
            stdout=subprocess.DEVNULL,
        )

    model = save_mla_model(directory / "model", "deepseek_v3")
    flags = "--ray-address", RAY, "--redis-url", REDIS, "--prefill-at", "auto", "--kv-cache-gb", 0.002
    server = stack.enter_context(
        run_chaos_cluster(directory, model, *flags, "-tp", 2, "--enable-expert-parallel")
    )
    assert list(server.get_workers()) == ["decode-0"] and "No GPUs are left for prefill-0" in server.log
    with TrafficGenerator(server, 0, distinct=10, clients=4) as traffic:
        wait_for_requests(20)
        for kind, rank in ("Worker", 1), ("Worker", 0), ("MemoryServer", 1):
            driver_pid, old = (
                server.get_workers()["decode-0"]["pid"],
                find_actors("Worker") + find_actors(kind),
            )
            [victim] = [
                p
                for p in find_actors(kind)
                if (get_network_namespace(p.pid) != get_network_namespace(driver_pid)) == rank
            ]
            victim.kill()
            wait_until_recovered(server, [driver_pid])
            wait_for_requests(8)
            assert (
                not filter_running(old)
                and len(find_actors("Worker")) == len(find_actors("MemoryServer")) == 2
            )
    assert_no_leaks(server, REDIS)
    assert any(name.startswith("migrated") for name in traffic.counts)
    assert {each["status"] for each in traffic.transfers if each["direction"] == "restore"} == {"ok"}
    assert server.stop() == 0
    wait_until(lambda: not find_actors("Worker") + find_actors("MemoryServer"))
    print(dict(traffic.counts))


if __name__ == "__main__":
    if "--inside" not in sys.argv:
        os.execvp("unshare", [*ISOLATE_COMMAND, sys.executable, "-m", __spec__.name, "--inside"])
    with ExitStack() as stack:
        main(stack)
