"""The real model, through gateway, router, prefill worker, NIXL and decode worker."""

import http.client
import json
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.cluster.reference import (
    generate_and_verify,
    generate_and_verify_batch,
    get_cached_tokens,
    make_greedy_request,
    make_prompt_text,
)
from tests.support.server import wait_until

BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # tokens, layers, keys and values, heads, head size, float32


def test_cold_then_cached(cluster):
    cold, warm, salted = (
        generate_and_verify(cluster, make_prompt_text(1, 60), cache_salt=salt) for salt in ("a", "a", "b")
    )
    length = cold["usage"]["prompt_tokens"]
    assert [get_cached_tokens(reply) for reply in (cold, warm, salted)] == [0, (length - 1) // 16 * 16, 0]
    assert (cold["receipt"]["remote_tokens"], cold["receipt"]["local_tokens"]) == (length - 1, 1)


def test_a_long_prompt_is_transferred_in_chunks_with_receipts(cluster):
    before = cluster.request_json("/v1/cluster")["totals"]
    reply = generate_and_verify(cluster, make_prompt_text(2, 400), cache_salt="chunked")
    receipt, status = reply["receipt"], cluster.request_json("/v1/cluster")
    transfers, blocks = receipt["transfers"], -(-(reply["usage"]["prompt_tokens"] - 1) // 16)
    assert len(transfers) > 1
    assert sum(transfer["blocks"] for transfer in transfers) == blocks
    expected = {
        "run_id": status["run_id"],
        "source_worker": "prefill-0",
        "destination_worker": "decode-0",
        "direction": "prefill_to_decode",
        "transport": "UCX",
        "status": "ok",
    }
    for transfer in transfers:
        assert transfer.items() >= expected.items()
        assert transfer["bytes"] == transfer["blocks"] * BLOCK_BYTES
        assert transfer["submit_us"] < transfer["completion_us"]
    assert [phase["worker"] for phase in receipt["spans"]] == ["decode-0", "prefill-0", "decode-0"]
    assert status["totals"]["transfer_blocks"] - before["transfer_blocks"] == blocks
    assert status["recent_receipts"][0]["transfers"] == transfers


def test_the_next_turn_reuses_what_was_decoded(cluster):
    question = [{"role": "user", "content": "Tell me a long story about a ferry."}]
    first = generate_and_verify(cluster, question, 40)
    answer = {"role": "assistant", "content": first["choices"][0]["message"]["content"]}
    second = generate_and_verify(
        cluster, [*question, answer, {"role": "user", "content": make_prompt_text(3, 30)}]
    )
    assert get_cached_tokens(second) == (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert second["receipt"]["transfers"][0]["direction"] == "decode_to_prefill"


def test_a_batch_computes_its_shared_prefix_once(cluster):
    contents = [f"{make_prompt_text(4, 100)} {make_prompt_text(10 + i, 3 + 5 * i)}" for i in range(6)]
    replies = generate_and_verify_batch(cluster, contents, 16, cache_salt="batch")
    assert sorted(get_cached_tokens(reply) >= 128 for reply in replies) == [False] + [True] * 5
    decodes = [reply["receipt"]["spans"][-1] for reply in replies]
    assert sum(a["start_us"] <= b["start_us"] < a["end_us"] for a in decodes for b in decodes) > len(decodes)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["waiting", "prefill", "decode"])
def test_a_client_disconnect_frees_its_blocks(cluster, phase, stream):
    reached = {
        "waiting": lambda workers: workers["decode-0"]["blocks_in_use"],
        "prefill": lambda workers: workers["prefill-0"]["blocks_in_use"],
        "decode": lambda workers: workers["decode-0"]["running"],
    }[phase]
    cluster.wait_until_idle()
    prefiller = psutil.Process(cluster.get_workers()["prefill-0"]["pid"])
    content = make_prompt_text(f"{phase} {stream}", 10 if phase == "decode" else 3000)
    body = make_greedy_request(content, 4000, stream=stream, model=cluster.model)
    steps = sum(worker["steps"] for worker in cluster.get_workers().values())
    try:
        if phase == "waiting":
            prefiller.suspend()
        with closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"))) as client:
            client.request(
                "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            wait_until(lambda: reached(cluster.get_workers()))
        wait_until(lambda: not cluster.get_workers()["decode-0"]["blocks_in_use"])
    finally:
        prefiller.resume()
    cluster.wait_until_idle()
    assert sum(worker["steps"] for worker in cluster.get_workers().values()) - steps < 1000


def test_the_printed_request_works(cluster):
    command = cluster.log[cluster.log.index("curl ") :].split("\n\n")[0]
    reply = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]


def test_every_socket_is_on_loopback(cluster):
    processes = [process for process in cluster.list_processes() if process.is_running()]
    sockets = [each for process in processes for each in process.net_connections()]
    hosts = {address.ip for each in sockets for address in (each.laddr, each.raddr) if address}
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
