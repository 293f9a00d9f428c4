"""Faults for a running cluster. They affect only processes that its own `kvferry serve` started."""

import os
import random
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import redis

from tests.chaos.model import save_plain_model
from tests.chaos.traffic import make_requests
from tests.support.server import ServerProcess, filter_running, wait_until

LEASE_S, TIMEOUT_S = 2, 8
RECOVERY_TIMEOUT_S = 240
# Small enough that blocks are soon evicted, offloaded to host and disk, and loaded again.
SMALL = ["--max-model-len", 1024, "--kv-cache-gb", 0.008, "--host-cache-gb", 0.008, "--disk-cache-gb", 0.03]
SERVE_FLAGS = ["--dtype", "float32", "--prefill-at", "remote", "--max-num-batched-tokens", 128, *SMALL]


@contextmanager
def run_chaos_cluster(directory, model, *flags):
    (triggers := directory / "triggers").mkdir(exist_ok=True)
    paths = [str(Path(__file__).parent / "hooks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CHAOS_TRIGGERS": str(triggers)}
    timing = "--kv-lease", LEASE_S, "--worker-timeout", TIMEOUT_S
    with ServerProcess(
        directory, model, *SERVE_FLAGS, *timing, *flags, env=env | {"OMP_NUM_THREADS": "1"}
    ) as server:
        server.triggers = triggers
        try:
            yield server.wait_until_ready()
        except BaseException:
            print(server.log[-6000:])
            raise


def list_members(server):
    """Return the workers and stores; empty while no gateway answers."""
    with suppress(OSError):
        status = server.request_json("/v1/cluster")
        return {each["id"]: each for each in status["workers"] + status["stores"]}
    return {}


def wait_until_recovered(server, replaced=()):
    """Wait until every member is serving, and none of them is one of the processes `replaced`."""

    def is_recovered():
        time.sleep(0.2)
        now = list_members(server).values()
        return now and all(each["alive"] and each["pid"] not in replaced for each in now)

    wait_until(is_recovered, RECOVERY_TIMEOUT_S)


def assert_no_leaks(server, redis_url=None):
    """No block is in use or has lost its owner, and the index names only living workers."""
    wait_until_recovered(server)
    keys = "blocks_in_use", "running", "waiting"
    wait_until(lambda: not any(each[key] for each in list_members(server).values() for key in keys))
    living = {f"{name}:{each['epoch']}" for name, each in list_members(server).items()}
    with redis.Redis.from_url(redis_url or f"unix://{_get_redis_socket(server)}") as client:
        wait_until(
            lambda: {key.decode().split(":version:")[1] for key in client.keys("*:version:*")} == living
        )
    workers = [each for each in list_members(server).values() if each["role"] != "store"]
    wait_until(lambda: all(w["blocks_indexed"] == w["blocks_cached"] for w in server.get_workers().values()))
    return sum(worker["blocks_total"] for worker in workers)


def find_processes(server, text):
    """Return the server's running processes whose command line contains `text`."""
    found = []
    for process in filter_running(server.list_processes()):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (text in " ".join(process.cmdline()))
    return sorted(found, key=lambda process: process.pid)


def _get_redis_socket(server):
    [process] = find_processes(server, "redis.sock")
    return next(each.laddr for each in process.net_connections("unix") if each.laddr)


class FaultInjector:
    """Each public method is one fault, and returns when the cluster has noticed it."""

    def __init__(self, traffic, seed):
        self._traffic = traffic
        self._server = traffic.server
        self._rng = random.Random(seed)
        self._killed = set()

    def wait_for_recovery(self):
        wait_until_recovered(self._server, self._killed)

    def kill_prefill_worker(self):
        self._kill_process(self._pick_member("prefill"))

    def kill_decode_worker(self):
        self._kill_process(self._pick_member("decode"))

    def kill_memory_server(self):
        self._killed.update(each["pid"] for each in list_members(self._server).values())
        self._kill_process(self._pick_member("store"))

    def kill_memory_server_after_its_weights_changed(self):
        """The new memory server is refused until the original weights are restored."""
        directory, before = Path(self._server.model), self._server.log.count("different weights")
        save_plain_model(directory, seed=1)
        self.kill_memory_server()
        wait_until(lambda: self._server.log.count("different weights") > before, RECOVERY_TIMEOUT_S)
        assert self._server.get_status("/ready") == 503
        save_plain_model(directory)

    def kill_in_prefill(self):
        self._trigger_fault("prefill.kill")

    def kill_in_transfer(self):
        self._trigger_fault("pull.kill")

    def kill_in_decode(self):
        self._trigger_fault("decode.kill")

    def kill_under_grammar(self):
        self._trigger_fault("grammar.kill")

    def kill_in_offload(self):
        self._trigger_fault("spill.kill")

    def kill_in_restore(self):
        self._trigger_fault("restore.kill")

    def kill_redis(self):
        [process] = find_processes(self._server, "redis.sock")
        process.kill()
        wait_until(lambda: set(find_processes(self._server, "redis.sock")) - {process})

    def kill_gateway(self):
        before = find_processes(self._server, "gateway_process")
        self._traffic.gateways_killed_at.append(time.monotonic())
        self._rng.choice(before).kill()
        wait_until(lambda: set(find_processes(self._server, "gateway_process")) - set(before))

    def pause_redis(self):
        self._pause_process(*find_processes(self._server, "redis.sock"), 6)

    def pause_memory_server(self):
        self._pause_process(self._pick_member("store"), LEASE_S + 1)

    def pause_prefill_past_lease(self):
        self._trigger_fault("prefill.stop")
        self._pause_process(self._wait_for_stopped_process(), LEASE_S + 1)

    def pause_transfer_past_lease(self):
        """The reader pauses after receiving the transfer metadata, and reads once the blocks are reused."""
        self._trigger_fault("pull.stop")
        process = self._wait_for_stopped_process()
        time.sleep(LEASE_S)
        filler = threading.Thread(
            target=self._traffic.abort_many_requests, args=[random.Random(self._rng.random()), 16]
        )
        filler.start()
        self._pause_process(process, 3)
        filler.join()

    def stop_worker_permanently(self):
        self._stop_process(self._pick_member(self._rng.choice(["prefill", "decode"])))

    def stop_memory_server_permanently(self):
        self._killed.update(each["pid"] for each in list_members(self._server).values())
        self._stop_process(self._pick_member("store"))

    def hang_step_loop(self):
        before = self._server.log.count("neither finished a step")
        self._trigger_fault("decode.wedge")
        wait_until(lambda: self._server.log.count("neither finished a step") > before, RECOVERY_TIMEOUT_S)

    def damage_transfer(self):
        self._trigger_fault("pull.damage")

    def damage_restore(self):
        self._trigger_fault("restore.damage")

    def abort_storm(self):
        self._traffic.abort_many_requests(self._rng)

    def poison(self):
        request = make_requests(0, 1)[0] | {"priority": 13}
        try:
            self._traffic.send_with_retries(request)
        except AssertionError as error:
            assert "given up" in str(error), error
        else:
            raise AssertionError("a request that kills every worker has finished")

    def _pick_member(self, role):
        def pick():
            pids = [each["pid"] for each in list_members(self._server).values() if each["role"] == role]
            return [
                process for process in filter_running(self._server.list_processes()) if process.pid in pids
            ]

        return self._rng.choice(sorted(wait_until(pick, RECOVERY_TIMEOUT_S), key=lambda process: process.pid))

    def _wait_for_stopped_process(self):
        def stopped():
            return [
                each for each in find_processes(self._server, "ray::Worker") if each.status() == "stopped"
            ]

        return wait_until(stopped)[0]

    def _trigger_fault(self, name):
        (trigger := self._server.triggers / name).touch()
        wait_until(lambda: not trigger.exists(), RECOVERY_TIMEOUT_S)

    def _kill_process(self, process):
        self._killed.add(process.pid)
        process.kill()

    def _stop_process(self, process):
        self._killed.add(process.pid)
        process.suspend()
        wait_until(lambda: not filter_running([process]), RECOVERY_TIMEOUT_S)

    def _pause_process(self, process, seconds):
        process.suspend()
        time.sleep(seconds)
        with suppress(psutil.NoSuchProcess):
            process.resume()
