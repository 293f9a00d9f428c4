import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import redis

from kvferry.doctor import gpus
from kvferry.doctor.gpus import check_gpus
from kvferry.doctor.probe import TransferBandwidth
from kvferry.doctor.services import check_redis
from kvferry.doctor.transfers import check_bandwidth, check_transfers, judge_direct_path

HEALTHY = {
    "nvmlInit": None,
    "nvmlShutdown": None,
    "nvmlSystemGetCudaDriverVersion": 13000,
    "nvmlSystemGetDriverVersion": "580.1",
    "nvmlDeviceGetCount": 2,
    "nvmlDeviceGetHandleByIndex": object(),
    "nvmlDeviceGetName": "A GPU",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(free=79 << 30, total=80 << 30),
    "nvmlDeviceGetCudaComputeCapability": (9, 0),
    "nvmlDeviceGetComputeMode": 0,
    "nvmlDeviceGetMigMode": [0, 0],
    "nvmlDeviceGetP2PStatus": 0,
}


def test_the_command_starts_the_services_and_measures_a_transfer():
    command = [sys.executable, "-m", "kvferry.cli", "doctor", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    findings = {each["topic"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert "ran a task" in findings["Ray"]["text"] and "round trip" in findings["Redis"]["text"]
    assert "GB/s over UCX, checksums equal" in findings["NIXL"]["text"]


@pytest.mark.parametrize(
    ("answers", "problem"),
    [
        ({}, None),
        ({"nvmlSystemGetCudaDriverVersion": 12040}, ("Driver", "fail", "580")),
        ({"nvmlDeviceGetComputeMode": 3}, ("GPU 0", "fail", "compute-mode")),
        ({"nvmlDeviceGetCudaComputeCapability": (7, 5)}, ("GPU 0", "fail", "8.0")),
        ({"nvmlDeviceGetMigMode": [1, 1]}, ("GPU 0", "warn", "whole GPUs")),
        ({"nvmlDeviceGetP2PStatus": 5}, ("Topology", "warn", "CUDA_VISIBLE_DEVICES")),
    ],
)
def test_each_gpu_problem_is_reported_with_a_fix(monkeypatch, answers, problem):
    for name, answer in (HEALTHY | answers).items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    found = next((finding for finding in check_gpus() if finding.status != "ok"), None)
    if problem:
        assert (found.topic, found.status) == problem[:2] and problem[2] in found.fix
    else:
        assert found is None


def test_a_redis_that_evicts_or_is_absent_is_named_without_its_password(redis_url, tmp_path):
    redis.Redis.from_url(redis_url).config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    (finding,) = check_redis(redis_url, tmp_path)
    assert finding.status == "warn" and "noeviction" in finding.fix
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        (finding,) = check_redis(f"redis://:hunter2@127.0.0.1:{silent.getsockname()[1]}", tmp_path)
    assert finding.status == "fail" and "hunter2" not in repr(finding)


def test_a_broken_or_slow_transport_is_found(monkeypatch):
    monkeypatch.setitem(os.environ, "UCX_TLS", "none-such")
    *_, finding = check_transfers(has_gpu=False)
    assert (finding.topic, finding.status) == ("NIXL", "fail") and "UCX_" in finding.fix
    assert [
        check_bandwidth(TransferBandwidth("", "gpu", "UCX", rate)).status for rate in (260, 0.6, None)
    ] == ["ok", "warn", "fail"]


def test_a_failed_direct_path_is_only_a_warning_if_staging_works():
    failed, working = TransferBandwidth("", "gpu", "none", None), TransferBandwidth("", "gpu", "UCX", 200)
    finding = judge_direct_path(failed, working)
    assert finding.status == "warn" and "KVFERRY_STAGE_TRANSFERS=1" in finding.fix
    assert judge_direct_path(failed, failed).status == "fail"
    assert judge_direct_path(working, working).status == "ok"


def test_transfers_are_tried_with_the_active_rdma_ports(tmp_path, monkeypatch):
    for port, state in {"mlx5_0/ports/1": "4: ACTIVE\n", "mlx5_1/ports/1": "1: DOWN\n"}.items():
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(state)
    monkeypatch.setattr(gpus, "_RDMA_DEVICES", tmp_path)
    assert gpus.list_active_rdma_ports() == ["mlx5_0:1"]
