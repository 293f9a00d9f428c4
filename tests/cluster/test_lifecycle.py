"""Other ways to start and end a cluster. Each start is slow, so each test shows several things."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import redis

from kvferry.cluster.host import make_run_directory
from tests.chaos.faults import list_members, wait_until_recovered
from tests.cluster.reference import (
    generate_and_verify,
    generate_and_verify_batch,
    get_cached_tokens,
    make_prompt_text,
)
from tests.support.server import MODEL_NAME, ServerProcess, filter_running, wait_until
from tests.support.tiny_models import edit_config, save_tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@contextmanager
def run_external_ray(num_gpus):
    """A Ray that kvferry did not start. Its GPUs are only labels, so the workers compute on the CPU."""
    directory = make_run_directory()
    program = (
        "import pathlib, sys; from kvferry.cluster.private_ray import start_ray;"
        f"print(start_ray(pathlib.Path(sys.argv[1]), {num_gpus}), flush=True); input()"
    )
    command = [sys.executable, "-c", program, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        try:
            address = head.stdout.readline().strip()
            yield address, directory / "ray_token", psutil.Process(head.pid)
        finally:
            head.communicate("\n")
            shutil.rmtree(directory)


def test_little_memory_no_redis_and_a_killed_parent(tmp_path):
    directories = [name for name in os.get_exec_path() if not list(Path(name).glob("[rv]*-server"))]
    env = os.environ | {"PATH": os.pathsep.join(directories)}
    flags = "--dtype", "float32", "--kv-cache-gb", 0.011, "--max-model-len", 128  # room for 256 tokens
    with ServerProcess(tmp_path, MODEL_NAME, *flags, env=env) as server:
        server.wait_until_ready()
        [notice] = [
            line for line in server.log.splitlines() if "redis" in line.lower().replace(str(tmp_path), "")
        ]
        assert "apt install redis-server" in notice

        replies = generate_and_verify_batch(server, [make_prompt_text(seed, 12) for seed in range(5)], 60)
        assert server.get_workers()["decode-0"]["preemptions"]
        assert {reply["receipt"]["remote_tokens"] for reply in replies} == {0}  # auto, on one device
        server.wait_until_idle()
        assert server.get_workers()["decode-0"]["blocks_indexed"]

        server.stop(signal.SIGKILL)
        wait_until(lambda: not filter_running(server.list_processes()))


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="its made-up GPUs would be taken for real ones")
def test_four_workers_on_an_external_ray_survive_a_memory_server_failure(tmp_path, tiny_model, redis_url):
    with run_external_ray(num_gpus=2) as (address, token, head):
        flags = ["--ray-address", address, "--redis-url", redis_url, "--api-server-count", 2]
        flags += ["--prefill", 2, "--decode", 2, "--prefill-at", "remote", "--kv-cache-gb", 0.004]
        env = os.environ | {"RAY_AUTH_TOKEN_PATH": str(token), "OMP_NUM_THREADS": "1"}
        with ServerProcess(tmp_path, tiny_model, "--ray-address", address, "--prefill", 0, env=env) as server:
            assert server.process.wait() == 1
            assert re.search(
                r"^Error: .*was assigned a GPU \(CUDA_VISIBLE_DEVICES=\d\)", server.log, re.MULTILINE
            )
            assert "Loaded the model" not in server.log

        env["KVFERRY_ALLOW_CPU_FALLBACK"] = "1"
        with ServerProcess(tmp_path, tiny_model, *flags, env=env) as server:
            server.wait_until_ready()
            workers = {name: psutil.Process(worker["pid"]) for name, worker in server.get_workers().items()}
            actors = [
                process for process in head.children(recursive=True) if "ray::MemoryServer" in process.name()
            ]
            assert len(actors) == 2
            actors += workers.values()

            contents = [make_prompt_text(seed, 40) for seed in range(8)]
            replies = generate_and_verify_batch(server, contents, 64)
            transfers = [transfer for reply in replies for transfer in reply["receipt"]["transfers"]]
            assert {each[end] for each in transfers for end in ("source_worker", "destination_worker")} == {
                *workers
            }
            for content, reply in zip(contents, replies, strict=True):
                again = generate_and_verify(server, content)
                assert get_cached_tokens(again) >= reply["usage"]["prompt_tokens"] - 16
            assert len(redis.Redis.from_url(redis_url).keys("kvferry:*:index:blocks:*")) == 4

            generate_and_verify_batch(server, [make_prompt_text(seed, 5) for seed in range(100, 124)], 400)
            assert sum(worker["preemptions"] for worker in server.get_workers().values())

            actors += kill_store_host(server)

            assert server.stop(signal.SIGINT) == 0
            assert not filter_running(server.list_processes())
            wait_until(lambda: not filter_running(actors))
            assert head.is_running()


def kill_store_host(server):
    """Its device restarts in the same bundle, and the other device's workers get the new store."""
    before = {member["pid"] for member in list_members(server).values()}
    psutil.Process(list_members(server)["store-0"]["pid"]).kill()
    wait_until_recovered(server, replaced=before)
    assert generate_and_verify(server, make_prompt_text(201, 100))["receipt"]["remote_tokens"]
    assert server.log.count("has a new store") == 2
    return [psutil.Process(member["pid"]) for member in list_members(server).values()]


def test_start_up_and_serving_reach_only_loopback(tmp_path, tiny_model):
    isolate = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or subprocess.call([*isolate, "true"]):
        pytest.skip("needs strace, iproute2 and network namespaces")
    # The namespace has no way out, but it has a second address and a default route, as real machines do.
    network = (
        "ip link set lo up && ip link add in type veth peer name out && "
        "ip address add 192.0.2.2/24 dev in && ip link set in up && ip link set out up && "
        'ip route add default dev in && exec "$@"'
    )
    trace = tmp_path / "strace.log"
    strace = [
        "strace",
        "--seccomp-bpf",
        "-fqq",
        "-e",
        "connect,bind,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        trace,
    ]
    program = [sys.executable, "-m", "tests.cluster.one_request", tmp_path, tiny_model]
    command = [*isolate, "sh", "-c", network, "sh", *strace, *program]
    receipt = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert [transfer["status"] for transfer in receipt["transfers"]] == ["ok"]

    calls = trace.read_text()
    hosts = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def test_a_model_that_workers_refuse_ends_the_start_cleanly(tmp_path, tiny_model):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(directory, hidden_act="relu")
    with ServerProcess(tmp_path, directory, "--prefill", 0) as server:
        wait_until(
            lambda: server.list_processes() is None or server.process.poll() is not None, timeout_s=200
        )
        assert server.process.returncode == 1
        assert re.search("^Error: .*hidden_act", server.log, re.MULTILINE) and "Traceback" not in server.log
        assert server.list_processes() and not filter_running(server.list_processes())


def test_invalid_arguments_are_reported_before_any_process_starts(tmp_path, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for model, flags, message in [
            (tiny_model, ["--grpc-port", port], f"127.0.0.1:{port}: the port is in use"),
            (tmp_path / "nowhere", [], "Unknown model"),
            (tmp_path, [], "has no config.json"),
            (tiny_model, ["--prefill", 0, "--prefill-at", "remote"], "needs a prefill worker"),
            (tiny_model, ["--host-cache-gb", "inf"], "finite"),
        ]:
            with ServerProcess(tmp_path, model, *flags) as server:
                assert server.process.wait() != 0
                assert message in server.log and "Started" not in server.log
