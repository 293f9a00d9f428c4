import json

import pytest
from msgspec.structs import replace
from pytest import approx
from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.core.errors import StartupError
from kvferry.core.receipts import TransferReceipt
from kvferry.core.telemetry import EngineRecord, IntervalRecord
from kvferry.receipts import cost_report
from kvferry.receipts.evidence import EVIDENCE_CATEGORIES
from kvferry.receipts.facility import FacilityConfig, read_facility_config
from kvferry.receipts.ledger import encode_line
from kvferry.receipts.reader import LedgerReader
from kvferry.receipts.records import OffloadRecord, ResponseRecord, RunRecord, Span, TaskOutcome
from tests.support.telemetry import FACILITY_CONFIG, FACILITY_FILE, make_engine_record, make_interval_record

TOTAL_FIELDS = (
    "run_id",
    "hbm_bytes",
    "fabric_bytes",
    "device_energy_j",
    "facility_energy_kwh",
    "cooling_energy_kwh",
    "water_liters_consumed",
    "cost_per_accepted_patch_usd",
)


def make_transfer(size, **fields):
    defaults = {name: 0 if kind is int else "" for name, kind in TransferReceipt.__annotations__.items()}
    link = {"source_tier": "gpu", "destination_tier": "gpu", "direction": "peer", "status": "ok"}
    return TransferReceipt(
        **defaults | link | {"run_id": "run", "bytes": size, "completion_us": 1_500_000} | fields
    )


def make_response(name, second, task_id, tenant="t", **fields):
    end_us = second * 1_000_000 - 1
    span = Span(name="decode", request_id=f"{name}-0", worker="w", start_us=end_us - 400_000, end_us=end_us)
    return ResponseRecord(
        run_id="run",
        response_id=name,
        tenant=tenant,
        task_id=task_id,
        workers=["w"],
        output_tokens=1,
        received_us=end_us - 900_000,
        ended_us=end_us,
        spans=[span],
        **fields,
    )


def make_outcome(second, task_id, accepted, tenant="t"):
    return TaskOutcome(
        run_id="run",
        tenant=tenant,
        task_id=task_id,
        accepted=accepted,
        verifier="v",
        reported_us=second * 10**6,
    )


def make_records():
    """A task is accepted on its second attempt. Another tenant's task with the same id is rejected."""
    return [
        RunRecord(run_id="run", kvferry="0", model="m", tokenizer_sha256="0", site=FACILITY_CONFIG),
        make_engine_record("w"),
        make_interval_record("w", 0, 1, (1000, 1100)),
        OffloadRecord(run_id="run", transfers=[make_transfer(2000, direction="spill")]),
        make_response(
            "first",
            2,
            "[/fix]",
            outcome="failed",
            transfers=[make_transfer(1000), make_transfer(7, status="failed")],
        ),
        make_interval_record("w", 1, 2, (1100, 1700), {"first-0": 1}, bytes_read=90, bytes_written=10),
        make_outcome(2, "[/fix]", False),
        make_response("retry", 3, "[/fix]"),
        make_response("other", 3, "[/fix]", tenant="u"),
        make_response("loose", 3, None),
        make_interval_record(
            "w", 2, 3, (1700, 2500), dict.fromkeys(("retry-0", "other-0", "loose-0", "lost-0"), 0.25)
        ),
        make_outcome(3, "[/fix]", True),
        make_outcome(3, "[/fix]", False, tenant="u"),
        make_outcome(3, "never ran", True),
    ]


@pytest.fixture
def write_ledger(tmp_path):
    def write_ledger(records):
        (tmp_path / "ledger/run").mkdir(parents=True, exist_ok=True)
        (tmp_path / "ledger/run/1-a.jsonl").write_bytes(b"".join(map(encode_line, records)))
        return LedgerReader([tmp_path])

    return write_ledger


def assert_no_totals(result, status):
    assert result.status == status and result.problems and not result.tasks
    assert [getattr(result, name) for name in TOTAL_FIELDS] == [None] * len(TOTAL_FIELDS)


def test_cost_per_accepted_task_includes_failures_retries_and_idle_time(write_ledger):
    result = cost_report.build_cost_report(write_ledger(make_records()))
    assert (result.status, result.run_id, result.missing_receipts) == (cost_report.STATUS_JOINED, "run", [])
    assert [kind.name for kind in result.kinds] == list(EVIDENCE_CATEGORIES)
    it_kwh = 1500 / 3.6e6 * 1.5
    cost = it_kwh * (1.3 * 0.12 + 1.2 * 0.003) + 3 / 3600 * 2.0
    expected = {
        "device_energy_j": (1500, "measured"),
        "fabric_bytes": (3000, "measured"),
        "hbm_bytes": (100, "modelled"),
        "facility_energy_kwh": (it_kwh * 1.3, "modelled"),
        "cooling_energy_kwh": (it_kwh * 0.2, "modelled"),
        "water_liters_consumed": (it_kwh * 1.2, "modelled"),
        "energy_per_accepted_task_j": (1500, "allocated"),
        "cost_per_accepted_patch_usd": (cost, "modelled"),
    }
    for name, (value, basis) in expected.items():
        assert (getattr(result, name).value, getattr(result, name).basis) == (approx(value), basis), name
    joules = {name: measurements["device_energy_j"].value for name, measurements in result.shares.items()}
    assert joules == approx({"tasks": 1000, "untagged": 200, "idle": 100, "unattributed": 200})
    assert sum(measurements["cost_usd"].value for measurements in result.shares.values()) == approx(cost)
    tasks = [(t.tenant, t.accepted, t.responses, t.figures["device_energy_j"].value) for t in result.tasks]
    assert tasks == [("t", True, 2, approx(800)), ("u", False, 1, approx(200))]


def test_time_windows_sum_to_the_run_total(write_ledger):
    parts = [
        cost_report.build_cost_report(write_ledger(make_records()), *window)
        for window in ((0, 2_000_000), (2_000_000, 9_000_000))
    ]
    assert [part.device_energy_j.value for part in parts] == [700, 800]
    assert [part.energy_per_accepted_task_j.value for part in parts] == [None, 800]


def make_record_remover(kind):
    return lambda record: None if isinstance(record, kind) else record


def make_record_modifier(kind, **fields):
    return lambda record: replace(record, **fields) if isinstance(record, kind) else record


@pytest.mark.parametrize(
    ("transform", "missing"),
    [
        (make_record_remover(ResponseRecord), "request fabric cost"),
        (make_record_remover(EngineRecord), "software kernel"),
        (make_record_modifier(EngineRecord, run_id=""), "software kernel"),
        (make_record_modifier(EngineRecord, self_check_error=None), "kernel"),
        (make_record_modifier(EngineRecord, kernels=[]), "kernel"),
        (make_record_remover(IntervalRecord), "hbm power cooling water cost"),
        (
            make_record_modifier(EngineRecord, devices=["gpu-0", "gpu-elsewhere"]),
            "hbm power cooling water cost",
        ),
        (make_record_modifier(IntervalRecord, energy_mj={"gpu-0": (None, None)}), "power cooling water cost"),
        (make_record_modifier(RunRecord, site=FacilityConfig()), "cooling water cost"),
        (make_record_modifier(RunRecord, site=replace(FACILITY_CONFIG, cooling=None)), "cooling"),
        (make_record_remover(TaskOutcome), "cost"),
        (lambda record: replace(record, run_id=""), " ".join(EVIDENCE_CATEGORIES)),
    ],
)
def test_missing_evidence_category_leaves_every_total_null(write_ledger, transform, missing):
    result = cost_report.build_cost_report(write_ledger(filter(None, map(transform, make_records()))))
    assert_no_totals(result, cost_report.STATUS_NOT_CAPTURED)
    assert result.missing_receipts == missing.split()


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        (replace(make_outcome(3, "x", True), run_id="another"), cost_report.STATUS_MIXED_RUNS),
        (
            make_response("new", 3, None, transfers=[make_transfer(1, run_id="another")]),
            cost_report.STATUS_MIXED_RUNS,
        ),
        (make_response("retry", 3, "another task"), cost_report.STATUS_CONFLICTING),
        (make_interval_record("w", 2, 3, (1700, 9999)), cost_report.STATUS_CONFLICTING),
        (replace(make_records()[0], site=FacilityConfig()), cost_report.STATUS_CONFLICTING),
    ],
)
def test_foreign_or_conflicting_records_invalidate_the_report(write_ledger, extra, status):
    assert_no_totals(cost_report.build_cost_report(write_ledger([*make_records(), extra])), status)


def test_conflict_is_reported_with_the_ledger_tag(write_ledger):
    records = [*make_records(), make_response("retry", 3, "another task")]
    assert cost_report.build_cost_report(write_ledger(records)).problems == [
        "two different records of served retry"
    ]


def test_duplicates_count_once_and_corruption_invalidates_the_report(write_ledger, tmp_path):
    original = cost_report.build_cost_report(write_ledger(make_records()))
    data = (tmp_path / "ledger/run/1-a.jsonl").read_bytes()
    (tmp_path / "copy.jsonl").write_bytes(data)
    assert cost_report.build_cost_report(LedgerReader([tmp_path])) == replace(original, duplicates=12)
    (tmp_path / "copy.jsonl").write_bytes(data.replace(b"2500000", b"1800000"))
    assert_no_totals(cost_report.build_cost_report(LedgerReader([tmp_path])), cost_report.STATUS_DAMAGED)


def test_receipts_command_lists_shows_and_joins(write_ledger, tmp_path):
    def run_command(*arguments, status=0):
        result = CliRunner().invoke(app, ["receipts", *arguments, "--data-dir", str(tmp_path)])
        assert result.exit_code == status, result.output
        return result.output

    assert "no ledger" in run_command("join", status=2)
    write_ledger(make_records())
    assert "run" in run_command("list") and "[/fix]" in run_command("list", "run")
    assert "device_energy_j 600 (allocated)" in run_command("show", "first") and "loose" in run_command(
        "show"
    )
    assert (
        json.loads(run_command("show", "retry", "--json"))["phases"][11]["figures"]["accepted"]["value"] == 1
    )
    assert "no response 'nope'" in run_command("show", "nope", status=2)
    assert "1,500 (measured)" in run_command("join", "run")
    assert (
        json.loads(run_command("join", "--json", "--since", "1970-01-01T00:00:02Z"))["device_energy_j"][
            "value"
        ]
        == 800
    )
    assert "ISO 8601" in run_command("join", "--until", "noon", status=2)
    write_ledger(map(make_record_modifier(RunRecord, site=FacilityConfig()), make_records()))
    assert "missing_receipts: cooling, water, cost" in run_command("join", status=1)
    assert cost_report.STATUS_JOINED in run_command("join", "--site", str(FACILITY_FILE))


@pytest.mark.parametrize(("working_directory", "path"), [("copy", "."), ("copy/below", "..")])
def test_a_relative_path_is_not_looked_up_in_the_ledger(
    write_ledger, tmp_path, monkeypatch, working_directory, path
):
    write_ledger(make_records())
    (tmp_path / "ledger/run").rename(tmp_path / "copy")
    (tmp_path / "copy/below").mkdir()
    write_ledger(map(make_record_modifier(RunRecord, site=FacilityConfig()), make_records()))
    monkeypatch.chdir(tmp_path / working_directory)
    result = CliRunner().invoke(app, ["receipts", "join", path, "--json", "--data-dir", str(tmp_path)])
    assert json.loads(result.output)["status"] == cost_report.STATUS_JOINED


def test_site_file_with_bom_and_crlf_is_read(tmp_path):
    (tmp_path / "site").write_bytes(b"\xef\xbb\xbf" + FACILITY_FILE.read_bytes().replace(b"\n", b"\r\n"))
    assert read_facility_config(tmp_path / "site") == FACILITY_CONFIG


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "none of the tables"),
        ("[power]\npue = 0.9", "pue"),
        ("[power]\npue = nan", "pue"),
        ("[power]\npue = 1.1\nPUE = 2", "PUE"),
        ("[tariff]", "no price"),
        ("[tariff]\nusd_per_kwh = 1", "power"),
        ("[tariff]\nusd_per_liter = 1", "water"),
        ('[power]\npue = 1.1\n[cooling]\nboundary = "a"\nmode = "b"\nkwh_per_it_kwh = 0.2', "cannot exceed"),
    ],
)
def test_invalid_site_file_is_rejected_with_the_cause(tmp_path, text, cause):
    (tmp_path / "site").write_text(text)
    with pytest.raises(StartupError, match=cause):
        read_facility_config(tmp_path / "site")
