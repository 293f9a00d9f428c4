"""Real clusters under faults. `python -m tests.chaos run` is the long form."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.chaos.faults import FaultInjector, assert_no_leaks, list_members, run_chaos_cluster
from tests.chaos.model import save_plain_model
from tests.chaos.partition import ISOLATE_COMMAND
from tests.chaos.traffic import TrafficGenerator, make_requests, stream_reply
from tests.support.server import filter_running, wait_until


def test_chaos_changes_no_reply_and_sigterm_drains(tmp_path):
    model = save_plain_model(tmp_path / "model")
    with run_chaos_cluster(tmp_path, model, "--prefill", 2, "--decode", 2, "--api-server-count", 2) as server:
        blocks, before = assert_no_leaks(server), list_members(server)
        with TrafficGenerator(server, seed=0, distinct=20) as traffic:
            faults = FaultInjector(traffic, seed=0)
            for fault in faults.damage_transfer, faults.damage_restore, faults.abort_storm:
                fault()
            faults.pause_transfer_past_lease()
            with ThreadPoolExecutor() as pool:  # together, as a restart takes seconds
                together = faults.hang_step_loop, faults.kill_in_prefill, faults.kill_under_grammar
                for running in [
                    pool.submit(each) for each in (*together, faults.kill_gateway, faults.kill_redis)
                ]:
                    running.result()
            faults.wait_for_recovery()
        wait_until(lambda: assert_no_leaks(server) == blocks)
        assert any(name.startswith("migrated mid") for name in traffic.counts)
        assert any(name.endswith("bad_checksum") for name in traffic.counts)
        assert sum(each["epoch"] > before[name]["epoch"] for name, each in list_members(server).items()) >= 2

        def terminate(count):
            if count == 0:
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: server.get_status("/ready") == 503)

        _, reply = stream_reply(server, make_requests(0, 1)[0] | {"max_tokens": 600}, terminate)
        assert len(reply["tokens"]) == 600
        assert server.process.wait(60) == 0 and not filter_running(server.list_processes())


def test_two_nodes_survive_a_partition():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(
        [*ISOLATE_COMMAND, "true"]
    ):
        pytest.skip("needs iproute2 and network namespaces")
    subprocess.run([sys.executable, "-m", "tests.chaos.partition"], cwd=Path(__file__).parents[2], check=True)
