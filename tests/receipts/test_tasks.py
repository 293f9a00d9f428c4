"""Tasks, outcomes and receipt finalization, through the HTTP and gRPC APIs."""

import threading
import time
from contextlib import asynccontextmanager

import pytest
from grpc import StatusCode

from kvferry import client
from kvferry.receipts import usage_recorder
from kvferry.receipts.cost_report import STATUS_JOINED, build_cost_report
from kvferry.receipts.ledger import LedgerConfig
from kvferry.receipts.ledger_files import LedgerFileWriter
from kvferry.receipts.reader import LedgerReader
from kvferry.receipts.records import ResponseRecord, RunRecord
from tests.support.gateway import (
    DOCK_FUNCTION,
    find_free_port,
    format_tool_call,
    make_chat_tools,
    run_scripted_gateway,
)
from tests.support.telemetry import FACILITY_CONFIG, make_engine_record, make_interval_record, send_telemetry

PHASES = (
    "request context route prefix_lookup prefill attention_moe operator_and_kernel hbm_traffic kv_placement "
    "fabric_movement decode tool_and_verifier power_cooling_water_cost"
)
RED, GREEN = ({"authorization": f"Bearer {key}"} for key in ("red", "green"))


@asynccontextmanager
async def run_gateway_with_ledger(directory):
    port, ledger = find_free_port(), LedgerConfig(directory=str(directory))
    async with (
        run_scripted_gateway(
            ledger=ledger, site=FACILITY_CONFIG, grpc_port=port, api_keys=("red", "green")
        ) as api,
        client.AsyncClient(f"127.0.0.1:{port}", api_key="red") as api.client,
    ):
        yield api


def get_measurements(receipt):
    return {name: figure for phase in receipt["phases"] for name, figure in phase["figures"].items()}


async def test_task_over_http_and_grpc_is_finalized_and_joined(tmp_path):
    async with run_gateway_with_ledger(tmp_path) as api:
        start_s, run_id = int(time.time()) - 1, api.info.run_id
        api.queue_replies(format_tool_call("dock", berth=3))
        headers = RED | {"X-Task-Id": "fix #7", "User-Agent": "harness/2"}
        first = (await api.chat("a secret", tools=make_chat_tools(DOCK_FUNCTION), headers=headers))["id"]
        second = (await api.client.for_task("fix #7").chat("Again")).id
        receipt = await api.get(f"/v1/receipts/{first}", headers=RED)
        assert " ".join(phase["name"] for phase in receipt["phases"]) == PHASES
        assert (receipt["task_id"], receipt["settled"]) == ("fix #7", False)
        assert get_measurements(receipt)["device_energy_j"] == {"value": None, "basis": None}
        assert get_measurements(receipt)["tool_calls"] == {"value": 1, "basis": "measured"}

        outcome = {"task_id": "fix #7", "accepted": False, "verifier": "pytest"}
        assert await api.post("/v1/outcomes", outcome, headers=RED) == outcome
        await api.client.report_outcome("fix #7", accepted=True, verifier="pytest")
        await api.post("/v1/outcomes", outcome, headers=GREEN)  # another tenant's task
        send_telemetry(api.worker, make_engine_record("decode-0", run_id))
        work = {f"{first}-0": 75, f"{second}-0": 25}
        send_telemetry(
            api.worker, make_interval_record("decode-0", start_s, start_s + 100, (0, 800), work, run_id)
        )
        receipt = await api.get(f"/v1/receipts/{first}?wait=true", headers=RED)
        while not receipt["settled"]:  # `wait` times out 3 s after the response, even on a slow machine.
            receipt = await api.get(f"/v1/receipts/{first}", headers=RED)
        assert get_measurements(receipt)["device_energy_j"] == {"value": 600, "basis": "allocated"}
        assert [kind["missing"] for kind in receipt["kinds"]] == [None] * 9
        assert receipt["kinds"][1]["facts"]["harnesses"] == ["harness/2"]
        phases = (await api.client.receipt(second, wait=True)).phases
        assert (phases[-2].figures["accepted"].value, phases[-1].figures["device_energy_j"].value) == (1, 200)

    result = build_cost_report(LedgerReader([tmp_path]))
    assert (result.status, result.energy_per_accepted_task_j.value) == (STATUS_JOINED, 800)
    assert [(task.task_id, task.responses, task.verdicts) for task in result.tasks] == [("fix #7", 2, 2)]
    text = "".join(file.read_text() for file in tmp_path.rglob("*.jsonl"))
    assert not any(word in text for word in ("secret", "berth", '"red"'))


async def test_invalid_task_ids_and_outcomes_are_rejected_with_the_field_name(tmp_path):
    async with run_gateway_with_ledger(tmp_path) as api:
        for task_id in ("", "x" * 129, "é"):
            error_body = await api.chat(headers=RED | {"X-Task-Id": task_id}, status=400)
            assert "X-Task-Id" in error_body["error"]["message"] and not api.worker.requests
        valid_outcome = {"task_id": "t", "accepted": True, "verifier": "v"}
        for name, value in (("task_id", "a\nb"), ("verifier", ""), ("accepted", "yes"), ("accepted", None)):
            error_body = await api.post(
                "/v1/outcomes", valid_outcome | {name: value}, headers=RED, status=400
            )
            assert name in error_body["error"]["message"]
        await api.post("/v1/outcomes", valid_outcome, status=401)
        await api.get("/v1/receipts/x?wait=soon", headers=RED, status=400)
        with pytest.raises(client.CallError, match="accepted") as failure:
            await api.client.report_outcome("t", accepted=None, verifier="v")
        assert failure.value.status == StatusCode.INVALID_ARGUMENT


async def test_hung_disk_blocks_no_stream_and_acknowledges_no_outcome(tmp_path, monkeypatch):
    hung, recovered, write = threading.Event(), threading.Event(), LedgerFileWriter.write
    monkeypatch.setattr(
        LedgerFileWriter, "write", lambda *arguments: (hung.set(), recovered.wait(30), write(*arguments))
    )
    monkeypatch.setattr(usage_recorder, "_COMMIT_TIMEOUT_S", 0.05)
    async with run_gateway_with_ledger(tmp_path) as api:
        await api.chat(headers=RED)
        assert hung.wait(30)
        assert (await api.chat(headers=RED, stream=True))[-1] == "[DONE]"
        outcome = {"task_id": "t", "accepted": True, "verifier": "v"}
        await api.post("/v1/outcomes", outcome, headers=RED, status=503)
        assert [*map(type, LedgerReader([tmp_path]))] == [RunRecord]
        recovered.set()
    assert [*map(type, LedgerReader([tmp_path]))] == [RunRecord, ResponseRecord, ResponseRecord]
