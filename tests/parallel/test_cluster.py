"""Ranks as Ray actors in placement groups. With three GPUs they communicate over NCCL."""

import os
import signal

import psutil
import pytest
import torch

from tests.chaos.faults import SERVE_FLAGS, find_processes, wait_until_recovered
from tests.chaos.model import save_plain_model
from tests.chaos.traffic import make_requests, stream_reply
from tests.support.engines import generate_reference_tokens
from tests.support.server import ServerProcess, filter_running
from tests.support.tiny_models import load_reference_model

GPUS = torch.cuda.device_count()
# Without GPUs, Ray is given fake GPU resources, and the actors that it places on them use the CPU.
FAKE_GPU_ENV = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 3}', "KVFERRY_ALLOW_CPU_FALLBACK": "1"}
ENV = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if GPUS else FAKE_GPU_ENV)


@pytest.mark.skipif(0 < GPUS < 3, reason="each rank needs a GPU")
def test_stream_completes_after_a_rank_hangs(tmp_path):
    model = save_plain_model(tmp_path / "model")
    flags = "--decode-tensor-parallel-size", 2, "--worker-timeout", 6, "--api-server-count", 1
    with ServerProcess(tmp_path, model, *SERVE_FLAGS, *flags, env=ENV) as server:
        server.wait_until_ready()
        prompt = list(range(5, 105))
        body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        reply = server.request_json("/v1/completions", body | {"return_token_ids": True})
        assert reply["choices"][0]["token_ids"] == generate_reference_tokens(
            load_reference_model(model), prompt
        )
        (receipt,) = server.request_json(f"/v1/receipts/{reply['id']}")["transfers"]
        assert (receipt["direction"], receipt["status"]) == ("prefill_to_decode", "ok")
        addresses = {
            c.laddr.ip
            for p in find_processes(server, "ray::")
            for c in p.net_connections()
            if c.status == "LISTEN"
        }
        assert all(address.endswith("127.0.0.1") for address in addresses)

        pids = {name: worker["pid"] for name, worker in server.get_workers().items()}
        memory_servers = find_processes(server, "ray::MemoryServer")
        (second_rank,) = (
            process for process in find_processes(server, "ray::Worker") if process.pid not in pids.values()
        )
        ranks = [psutil.Process(pids["decode-0"]), second_rank]

        def stop_second_rank(count):
            if count == 3:
                second_rank.send_signal(signal.SIGSTOP)

        request = make_requests(0, 1)[0] | {"max_tokens": 300}
        _, interrupted = stream_reply(server, request, stop_second_rank)
        wait_until_recovered(server, [pids["decode-0"]])
        assert interrupted == stream_reply(server, request)[1]
        assert (
            not filter_running(ranks)
            and len(memory_servers) == 3
            and find_processes(server, "ray::MemoryServer") == memory_servers
        )
        assert server.stop() == 0 and not filter_running(server.list_processes())
