"""The autoscaler on a real cluster."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.cluster.reference import generate_and_verify, make_greedy_request, make_prompt_text
from tests.support.server import ServerProcess, wait_until
from tests.support.tiny_models import save_tiny_model

_seeds = count()


def get_roles(server):
    return sorted(worker["role"] for worker in server.get_workers().values())


@contextmanager
def run_background_load(server, *, words, max_tokens, clients=6):
    """Clients that send one request after another. Each must get its whole reply, from one worker."""
    ending = threading.Event()

    def client():
        while not ending.is_set():
            reply = server.request_json(
                "/v1/chat/completions", make_greedy_request(make_prompt_text(next(_seeds), words), max_tokens)
            )
            assert reply["usage"]["completion_tokens"] == max_tokens
            receipt = server.request_json(f"/v1/receipts/{reply['id']}")
            assert not receipt["migrations"] and not receipt["fallbacks"]

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            ending.set()
        for each in running:
            each.result()


def test_workers_follow_a_load_that_shifts_from_long_prompts_to_long_outputs(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    flags = ["--prefill", 1, "--decode", 2, "--prefill-at", "remote", "--kv-cache-gb", 0.1]
    # No machine meets these goals, so the outcome depends on where the work is, and not on speed.
    flags += ["--first-token-ms", 0.01, "--per-token-ms", 0.01, "--planner-interval", 0.5]
    with ServerProcess(tmp_path, model, *flags, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        server.wait_until_ready()
        processes = {name: (each["pid"], each["epoch"]) for name, each in server.get_workers().items()}
        assert get_roles(server) == ["decode", "decode", "prefill"]

        with run_background_load(server, words=250, max_tokens=1):
            wait_until(lambda: get_roles(server) == ["decode", "prefill", "prefill"], 120)
        with run_background_load(server, words=2, max_tokens=300):
            wait_until(lambda: get_roles(server) == ["decode", "decode", "prefill"], 120)

        assert "to prefill: p90" in server.log and "to decode: p90" in server.log
        assert generate_and_verify(server, make_prompt_text(next(_seeds), 60))["receipt"]["remote_tokens"]
        assert {
            name: (each["pid"], each["epoch"]) for name, each in server.get_workers().items()
        } == processes
        server.wait_until_idle()
        assert server.stop() == 0
