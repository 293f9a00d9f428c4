"""Longer runs than the test suite makes. docs/design/testing.md describes them."""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos.faults import SERVE_FLAGS, FaultInjector, assert_no_leaks, list_members, run_chaos_cluster
from tests.chaos.model import save_plain_model
from tests.chaos.process_faults import DECODE_ONLY, FATAL_FAULTS
from tests.chaos.registry import FAULT_CLASSES_BY_NAME
from tests.chaos.tenant_faults import KEY_FLAGS
from tests.chaos.traffic import TrafficGenerator
from tests.support.server import ServerProcess, filter_running, wait_until
from tests.support.small_disk import mount_small_disk

STARTED = time.monotonic()
TWO_AND_TWO = "--prefill", 2, "--decode", 2, "--api-server-count", 2


def print_progress(text):
    print(f"[{time.monotonic() - STARTED:6.1f} s] {text}", flush=True)


def print_report(traffic):
    for name, count in sorted(traffic.counts.items()):
        print_progress(f"{count:7} {name}")


def run(directory, model, options):
    """Every fault in a seeded order, and again until there have been enough requests."""
    with (
        mount_small_disk(256) as disk,
        run_chaos_cluster(directory, model, *TWO_AND_TWO, *KEY_FLAGS, "--data-dir", disk) as server,
    ):
        blocks, rng = assert_no_leaks(server), random.Random(options.seed)
        with TrafficGenerator(server, options.seed, distinct=100) as traffic:
            injectors = {cls: cls(traffic, options.seed) for cls in FAULT_CLASSES_BY_NAME.values()}
            while traffic.counts["finished"] < options.requests and not traffic.failures:
                names = options.only or list(FAULT_CLASSES_BY_NAME)
                for name in rng.sample(names, len(names)):
                    print_progress(f"{name}, after {traffic.counts['finished']} requests")
                    faults = injectors[FAULT_CLASSES_BY_NAME[name]]
                    getattr(faults, name)()
                    faults.wait_for_recovery()
                    traffic.increment_counts("faults")
                    time.sleep(rng.random())
                    if traffic.failures:
                        break
        wait_until(lambda: assert_no_leaks(server) == blocks)
        print_report(traffic)
        print_progress("Every reply equals the baseline's, and no block is in use.")


def kills(directory, model, options):
    """Kill the prefill worker, the decode worker and their memory server, in turn."""
    with ServerProcess(directory, model, *SERVE_FLAGS, "--api-server-count", 1) as server:
        server.wait_until_ready()
        print_progress(f"Ready on {server.get_workers()['decode-0']['device']}")
        try:
            with TrafficGenerator(server, options.seed, distinct=10) as traffic:
                faults = FaultInjector(traffic, options.seed)
                for fault in faults.kill_prefill_worker, faults.kill_decode_worker, faults.kill_memory_server:
                    enough = traffic.counts["finished"] + 12
                    wait_until(lambda: traffic.failures or traffic.counts["finished"] >= enough)  # noqa: B023
                    fault()
                    killed_at = time.monotonic()
                    faults.wait_for_recovery()
                    print_progress(f"{fault.__name__}: recovered after {time.monotonic() - killed_at:.1f} s")
            assert_no_leaks(server)
        except BaseException:
            print(server.log[-6000:])
            raise
        print_report(traffic)
        assert any(name.startswith("migrated") for name in traffic.counts)
        print_progress("Every reply equals the baseline's, and no block is in use.")


def exits(directory, model, options):
    """Each fault after which `kvferry serve` must exit, on a new cluster."""
    for index, (name, inject_fault) in enumerate(FATAL_FAULTS.items()):
        (run_directory := directory / str(index)).mkdir()
        with run_chaos_cluster(run_directory, model, *DECODE_ONLY, "--drain-timeout", 1) as server:
            started = time.monotonic()
            inject_fault(server)
            print_progress(
                f"{name}: status {server.process.returncode} after {time.monotonic() - started:.1f} s"
            )


def soak(directory, model, options):
    """Load with aborts, enough to fill the bounded caches. Prints each process's memory in each tenth."""
    with ServerProcess(directory, model, *SERVE_FLAGS) as server:
        server.wait_until_ready()
        samples, rng = defaultdict(list), random.Random(options.seed)
        names = {
            each["pid"]: name.replace("store", "memory-server") for name, each in list_members(server).items()
        }
        with TrafficGenerator(server, options.seed) as traffic:
            end = time.monotonic() + 60 * options.minutes
            while time.monotonic() < end:
                traffic.abort_many_requests(rng, 8)
                for process in [psutil.Process(server.process.pid), *filter_running(server.list_processes())]:
                    with suppress(psutil.NoSuchProcess):
                        memory = process.memory_info()
                        samples[process].append(((memory.rss - memory.shared) / 2**20, process.num_fds()))
                time.sleep(3)
        assert_no_leaks(server)
        print_report(traffic)
        assert {each["pid"] for each in list_members(server).values()} == set(names), "a worker was restarted"
        print_progress("Anonymous MiB (and open files), median of each tenth of the run:")
        for process in sorted(filter_running(samples), key=lambda process: process.pid):
            size = len(samples[process]) // 10
            tenths = [zip(*samples[process][n * size : (n + 1) * size], strict=True) for n in range(10)]
            cells = ["{:5.1f} ({:2.0f})".format(*map(statistics.median, tenth)) for tenth in tenths]
            command = [word for word in process.cmdline() if "kvferry." in word or word.endswith(".py")]
            name = names.get(process.pid) or Path((command or [process.name()])[0]).name
            print_progress(f"{' '.join(cells)}  {name}")


def main():
    commands = {command.__name__: command for command in (run, kills, exits, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--only", nargs="+", choices=FAULT_CLASSES_BY_NAME, metavar="FAULT")
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        commands[options.command](Path(name), save_plain_model(Path(name) / "model"), options)


main()
