"""Scaling with Ray's real autoscaler."""

import os
import shutil

import pytest

from tests.cluster.autoscaled import run_autoscaled_ray
from tests.cluster.reference import generate_and_verify, make_prompt_text
from tests.cluster.test_autoscaler import run_background_load
from tests.support.server import ServerProcess, wait_until
from tests.support.tiny_models import save_tiny_model


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="its made-up GPUs would be taken for real ones")
@pytest.mark.manual
def test_ray_autoscaler_adds_a_node_and_removes_it_after_the_drain(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    with run_autoscaled_ray() as ray:
        flags = ["--ray-address", ray.address, "--node-groups", "gpu", "--kv-cache-gb", 0.1]
        flags += ["--prefill", 0, "--decode", 1, "--extra-decode", 1]
        flags += ["--per-token-ms", 0.01, "--planner-interval", 0.5, "--scale-down-after", 1]
        env = os.environ | {"RAY_AUTH_TOKEN_PATH": str(ray.token), "OMP_NUM_THREADS": "1"}
        env["KVFERRY_ALLOW_CPU_FALLBACK"] = "1"
        with ServerProcess(tmp_path, model, *flags, env=env) as server:
            server.wait_until_ready()
            nodes = ray.nodes()
            assert len(nodes) == 2

            with run_background_load(server, words=2, max_tokens=300):
                wait_until(lambda: server.get_workers().get("worker-1", {}).get("steps", 0) > 1000, 300)
                assert len(ray.nodes()) == 3
            assert server.log.count("Adding a decode worker") == 1  # the goal is still missed

            wait_until(lambda: list(server.get_workers()) == ["worker-0"] and ray.nodes() == nodes, 120)
            generate_and_verify(server, make_prompt_text(-1, 20))
            assert server.stop() == 0
