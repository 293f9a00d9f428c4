"""Tests receipts of real workers that share a device with a mocked energy counter."""

import asyncio
import re
import time

import aiohttp
import pynvml
import torch
from pytest import approx

from kvferry.core.config import ClusterInfo
from kvferry.core.telemetry import EngineRecord
from kvferry.device import energy
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.server import Gateway
from kvferry.receipts.cost_report import STATUS_JOINED, build_cost_report
from kvferry.receipts.ledger import LedgerConfig
from kvferry.receipts.lookup import find_receipt
from kvferry.receipts.reader import LedgerReader
from tests.support.telemetry import FACILITY_CONFIG
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import SECRET, run_node

WATTS = 300


async def test_cost_report_is_complete_and_counts_the_shared_device_once(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "_read_energy_mj", lambda _: round(time.time() * WATTS * 1000))
    model, ledger = save_tiny_model(tmp_path / "model", dtype=torch.bfloat16), tmp_path / "ledger"
    config = GatewayConfig(
        model_name="m",
        model_path=str(model),
        port=0,
        grpc_port=None,
        site=FACILITY_CONFIG,
        ledger=LedgerConfig(directory=str(ledger)),
    )
    async with run_node(model, kv_cache_gb=0.01) as node:
        workers = tuple(worker.info for worker in node.workers)
        info = ClusterInfo(run_id="run", secret=SECRET, workers=workers, prefill_at="remote")
        async with (
            Gateway(config, info) as gateway,
            aiohttp.ClientSession(f"http://127.0.0.1:{gateway.port}") as http,
        ):
            ids = []
            for task, length in (("short", 1), ("long", 60)):
                body = {"prompt": [9 + length] * 40, "max_tokens": length, "ignore_eos": True}
                reply = await http.post("/v1/completions", json=body, headers={"X-Task-Id": task})
                ids.append((await reply.json())["id"])
                await http.post("/v1/outcomes", json={"task_id": task, "accepted": True, "verifier": "v"})
            while not (live := await gateway.service.observer.get_receipt(ids[-1], "")).settled:
                await asyncio.sleep(0.05)
            metrics = await (await http.get("/metrics")).text()
            itl_count = re.search(r'inter_token_latency_seconds_count{worker="decode-1"} (.*)', metrics)
            assert 0 < float(itl_count[1]) < 60  # Accepted draft tokens arrive in one output.

    result = build_cost_report(LedgerReader([ledger]))
    assert result.status == STATUS_JOINED, result.problems
    (device,) = result.kinds[5].facts["devices"].values()
    joules = {name: figures["device_energy_j"].value for name, figures in result.shares.items()}
    assert joules["tasks"] + joules["idle"] == approx((device["last_mj"] - device["first_mj"]) / 1000)
    assert result.device_energy_j.value == approx(
        WATTS * (device["end_us"] - device["start_us"]) / 1e6, rel=0.4
    )
    long, short = (task.figures for task in result.tasks)
    assert long["bytes_read"].value > short["bytes_read"].value > 0 < short["device_energy_j"].value
    assert result.fabric_bytes.value > 0
    assert find_receipt(ledger / "run", ids[-1]).phases == live.phases

    engines = [record for record in LedgerReader([ledger]) if isinstance(record, EngineRecord)]
    assert {engine.worker for engine in engines} == {"prefill-0", "decode-1"}
    for engine in engines:
        precision = engine.precision
        assert (precision.checkpoint, precision.activations, precision.kv_cache) == (
            ["bfloat16"],
            ["float32"],
            ["float32"],
        )
        assert engine.self_check_error < 0.01
        assert engine.kernels and engine.profile is None


def test_nvml_is_queried_by_uuid_and_failures_are_reported_as_none(monkeypatch, caplog):
    counters = {"GPU-a": 7}

    def read(handle):
        if handle not in counters:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return counters[handle]

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", read)
    energy_counters = energy.EnergyCounters(["gpu-a", "gpu-b", "cpu-a"])
    assert energy_counters.read() == {"gpu-a": 7, "gpu-b": None, "cpu-a": None} and "gpu-b" in caplog.text
    counters.clear()
    assert energy_counters.read()["gpu-a"] is None
