"""Terminal rendering of ledger records and cost reports."""

from datetime import datetime

from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table

from kvferry.receipts.cost_report import CostReport
from kvferry.receipts.evidence import EvidenceCategory
from kvferry.receipts.lookup import RunSummary
from kvferry.receipts.measurements import Measurement, Measurements
from kvferry.receipts.receipt import Receipt
from kvferry.receipts.records import ResponseRecord

_COST_FIELDS = ("device_seconds", "device_energy_j", "cost_usd")
_MAX_TASKS = 20


def render_runs_table(runs: list[RunSummary]) -> Table:
    table = _create_table("run", "last written", "size", "model")
    for run in runs:
        table.add_row(run.run_id, _format_time(run.written_us), decimal(run.bytes), run.model)
    return table


def render_responses_table(responses: list[ResponseRecord]) -> Table:
    table = _create_table(Column("response", no_wrap=True), "ended", "outcome", "task")
    for response in responses:
        table.add_row(
            response.response_id, _format_time(response.ended_us), response.outcome, response.task_id
        )
    return table


def render_timeline(receipt: Receipt) -> Group:
    start_us, end_us = receipt.phases[0].start_us or 0, receipt.phases[0].end_us or 0
    table = _create_table(
        Column("phase", no_wrap=True), Column("ms", justify="right", no_wrap=True), "", "figures"
    )
    for phase in receipt.phases:
        measurements = "\n".join(
            f"{name} {_format_measurement(measurement)}" for name, measurement in phase.figures.items()
        )
        if phase.start_us is None or phase.end_us is None:
            table.add_row(phase.name, "", "", measurements)
            continue
        length = max(end_us - start_us, 1)
        begin = min(max(phase.start_us - start_us, 0), 0.98 * length)
        bar = Bar(length, begin, max(phase.end_us - start_us, begin + 0.02 * length), width=12, color="cyan")
        table.add_row(phase.name, f"{(phase.end_us - phase.start_us) / 1000:,.1f}", bar, measurements)
    task = f", task {receipt.task_id}" if receipt.task_id else ""
    title = (
        f"{receipt.response_id}: {receipt.outcome}\nrun {receipt.run_id}{task}, {_format_time(start_us)}\n"
    )
    return Group(title, table, "", _render_evidence(receipt.kinds))


def render_cost_report(report: CostReport) -> Group:
    totals = _create_table("total", "")
    for name in CostReport.__struct_fields__:
        if name == "run_id":
            totals.add_row(name, report.run_id or "null")
        elif (value := getattr(report, name)) is None or isinstance(value, Measurement):
            totals.add_row(name, _format_measurement(value))
    parts: list[RenderableType] = [
        report.status,
        *(f"  {problem}" for problem in report.problems[:20]),
        "",
        totals,
    ]
    if report.missing_receipts:
        parts += ["", f"missing_receipts: {', '.join(report.missing_receipts)}"]
    if report.shares:
        shares = _create_table("allocated to", *_COST_FIELDS)
        for name, measurements in report.shares.items():
            shares.add_row(name, *_format_costs(measurements))
        tasks = _create_table("task", "accepted", "responses", *_COST_FIELDS)
        for task in report.tasks[:_MAX_TASKS]:
            name = f"{task.tenant}/{task.task_id}" if task.tenant else task.task_id
            accepted = {True: "yes", False: "no", None: "not judged"}[task.accepted]
            tasks.add_row(name, accepted, str(task.responses), *_format_costs(task.figures))
        parts += ["", shares, "", tasks]
        if len(report.tasks) > _MAX_TASKS:
            parts.append(f"and {len(report.tasks) - _MAX_TASKS:,} more, which --json lists")
    return Group(*parts)


def _render_evidence(kinds: list[EvidenceCategory]) -> Table:
    table = _create_table("kind", "")
    for kind in kinds:
        table.add_row(kind.name, f"missing: {kind.missing}" if kind.missing else "present")
    return table


def _create_table(*columns: str | Column) -> Table:
    wrapping_columns = (
        Column(column, overflow="fold") if isinstance(column, str) else column for column in columns
    )
    return Table(*wrapping_columns, box=None, pad_edge=False)


def _format_costs(measurements: Measurements) -> list[str]:
    return [_format_number(measurements[name].value) for name in _COST_FIELDS]


def _format_measurement(measurement: Measurement | None) -> str:
    return (
        f"{_format_number(measurement.value)} ({measurement.basis})"
        if measurement and measurement.basis
        else "null"
    )


def _format_number(value: float | None) -> str:
    if value is None:
        return "null"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format_time(time_us: int) -> str:
    return datetime.fromtimestamp(time_us / 1e6).astimezone().isoformat(timespec="seconds")
