"""Every family's kernels compile for each supported GPU, and stay within its launch limits."""

import json
import os
import subprocess
import sys

import pytest

from kvferry.models.registry import MODEL_REGISTRY
from tests.kernels.architectures.deployments import DEPLOYMENTS
from tests.kernels.architectures.limits import ARCHITECTURES, MAX_GRID, MAX_TENSOR_MEMORY_COLUMNS, MAX_THREADS


def compile_kernels(architecture_name, repository_directory, cache_directory):
    """Compile in a subprocess, because this process uses Triton's interpreter instead of its compiler."""
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(cache_directory),
        "TRITON_DISABLE_LINE_INFO": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "tests.kernels.architectures", architecture_name]
    process = subprocess.run(
        command, cwd=repository_directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def list_unused_kernels(capability):
    unused = set()
    if capability != (9, 0):
        unused.add("attention.triton_hopper.paged_attention_hopper_kernel")
    if capability < (8, 9):  # Except on Hopper, this kernel only multiplies FP8 weights.
        unused.add("linear.triton_matmul.matmul_kernel")
    return unused


@pytest.mark.long_running
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_kernels_are_within_launch_limits(name, pytestconfig, tmp_path):
    architecture = ARCHITECTURES[name]
    report = compile_kernels(name, pytestconfig.rootpath, tmp_path)

    never_launched = {kernel for kernel, result in report.items() if not result["variants"]}
    assert never_launched == list_unused_kernels(architecture.capability), "add a deployment for a new kernel"

    limits = {
        "shared_memory_bytes": architecture.shared_memory_bytes,
        "tensor_memory_columns": MAX_TENSOR_MEMORY_COLUMNS,
        "thread_count": MAX_THREADS,
    }
    violations = [
        f"{resource} = {variant[resource]} exceeds {limit} in {variant['description']}"
        for result in report.values()
        for variant in result["variants"]
        for resource, limit in limits.items()
        if variant[resource] > limit
    ]
    violations += [
        f"grid = {grid} is outside the limits {MAX_GRID} in {kernel}"
        for kernel, result in report.items()
        for grid in result["grids"]
        if not all(0 < size <= limit for size, limit in zip(grid, MAX_GRID, strict=False))
    ]
    assert not violations, "\n".join(violations)


def test_every_family_has_a_deployment():
    deployed = {
        MODEL_REGISTRY[deployment.get_config_json()["architectures"][0]] for deployment in DEPLOYMENTS
    }
    assert deployed == set(MODEL_REGISTRY.values())
