"""A run's energy and cost per accepted task. Incomplete or inconsistent evidence gives no totals."""

from collections import Counter, defaultdict
from dataclasses import asdict
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from kvferry.receipts.energy_allocation import ResourceUsage
from kvferry.receipts.evidence import EvidenceCategory, build_evidence_categories
from kvferry.receipts.facility import FacilityConfig
from kvferry.receipts.measurements import (
    Measurement,
    Measurements,
    compute_cost_measurements,
    get_memory_traffic,
    make_measurements,
)
from kvferry.receipts.reader import LedgerReader
from kvferry.receipts.records import DroppedRecords, RunRecord
from kvferry.receipts.run_aggregate import RunAggregate, TaskKey

STATUS_JOINED = "JOINED"
STATUS_NOT_CAPTURED = "ARCHITECTURE ONLY / RUN NOT CAPTURED"
STATUS_MIXED_RUNS = "INVALID / MIXED RUN IDS"
STATUS_CONFLICTING = "INVALID / CONFLICTING DUPLICATES"
STATUS_DAMAGED = "INVALID / DAMAGED LEDGER"


class TaskCost(Struct, kw_only=True):
    """The cost of a task's responses, including failures and retries and excluding idle time."""

    tenant: str
    task_id: str
    accepted: bool | None  # The task's latest outcome.
    verifier: str | None
    verdicts: int
    responses: int
    figures: Measurements


class CostReport(Struct, kw_only=True):
    """Totals cover whole devices, including idle time. They are null unless `status` is `STATUS_JOINED`."""

    status: str
    missing_receipts: list[str]
    problems: list[str]
    run_id: str | None = None
    hbm_bytes: Measurement | None = None
    fabric_bytes: Measurement | None = None
    device_energy_j: Measurement | None = None
    facility_energy_kwh: Measurement | None = None
    cooling_energy_kwh: Measurement | None = None
    water_liters_consumed: Measurement | None = None
    cost_usd: Measurement | None = None
    energy_per_accepted_task_j: Measurement | None = None
    cost_per_accepted_patch_usd: Measurement | None = None
    duplicates: int = 0  # Identical repeated records, which are counted once.
    shares: dict[str, Measurements] = {}  # Tasks, untagged, idle and unattributed; they sum to the totals.
    tasks: list[TaskCost] = []
    kinds: list[EvidenceCategory] = []


def build_cost_report(
    reader: LedgerReader, since_us: int = 0, until_us: int = 1 << 62, site: FacilityConfig | None = None
) -> CostReport:
    """Build the report. Pruning raises `since_us`; `site` overrides the run's facility configuration."""
    records = (
        replace(record, site=site) if site and isinstance(record, RunRecord) else record for record in reader
    )
    aggregate = RunAggregate(records, max(since_us, reader.complete_since_us), until_us)
    usage_by_task, usage_by_group = _group_usage_by_task(aggregate)
    num_accepted = _complete_evidence(aggregate, usage_by_group)
    categories = build_evidence_categories(aggregate.evidence)
    missing = [category.name for category in categories if category.missing]
    for status, problems in (
        (
            STATUS_MIXED_RUNS,
            [f"run {name}" for name in sorted(aggregate.run_ids)] if len(aggregate.run_ids) > 1 else [],
        ),
        (STATUS_CONFLICTING, [f"two different records of {key}" for key in aggregate.conflicts]),
        (STATUS_DAMAGED, [f"{line} fails its checksum" for line in reader.damaged_lines]),
        (STATUS_DAMAGED, [*map(_describe_dropped_records, aggregate.dropped_records)]),
    ):
        if problems:
            return CostReport(status=status, missing_receipts=missing, problems=problems)
    if missing:
        problems = [f"{category.name}: {category.missing}" for category in categories if category.missing]
        return CostReport(
            status=STATUS_NOT_CAPTURED, missing_receipts=missing, problems=problems, kinds=categories
        )

    run, total = aggregate.evidence.run, aggregate.evidence.usage
    assert run and total
    measurements = compute_cost_measurements(total, run.site, "measured")
    del measurements["device_seconds"]

    def per_accepted_task(name: str) -> float | None:
        return (measurements[name].value or 0) / num_accepted if num_accepted else None

    measurements |= make_measurements(
        "allocated", energy_per_accepted_task_j=per_accepted_task("device_energy_j")
    )
    measurements |= make_measurements(
        "measured", fabric_bytes=sum(link["bytes"] for link in aggregate.evidence.links.get_totals())
    )
    measurements |= make_measurements(
        "modelled",
        hbm_bytes=round(total.bytes_read + total.bytes_written),
        cost_per_accepted_patch_usd=per_accepted_task("cost_usd"),
    )
    return CostReport(
        status=STATUS_JOINED,
        missing_receipts=[],
        problems=[],
        run_id=run.run_id,
        duplicates=aggregate.num_duplicates,
        shares={
            name: compute_cost_measurements(usage, run.site, "allocated")
            for name, usage in usage_by_group.items()
        },
        tasks=_compute_task_costs(aggregate, usage_by_task, run.site),
        kinds=categories,
        **measurements,
    )


def _describe_dropped_records(dropped: DroppedRecords) -> str:
    start, end = (
        datetime.fromtimestamp(us / 1e6, UTC).isoformat() for us in (dropped.start_us, dropped.end_us)
    )
    return f"{dropped.records} records from {start} to {end} could not be written"


def _group_usage_by_task(
    aggregate: RunAggregate,
) -> tuple[dict[TaskKey, ResourceUsage], dict[str, ResourceUsage]]:
    """Usage without a response record is unattributed: the response is in progress or its gateway died."""
    usage_by_task: dict[TaskKey, ResourceUsage] = defaultdict(ResourceUsage)
    usage_by_group = {
        "tasks": ResourceUsage(),
        "untagged": ResourceUsage(),
        "idle": aggregate.idle,
        "unattributed": aggregate.unattributed,
    }
    for response_id, usage in aggregate.usage_by_response.items():
        if task := aggregate.task_by_response.get(response_id):
            usage_by_task[task].add(usage)
        usage_by_group[
            "tasks" if task else "untagged" if response_id in aggregate.task_by_response else "unattributed"
        ].add(usage)
    return usage_by_task, usage_by_group


def _complete_evidence(aggregate: RunAggregate, usage_by_group: dict[str, ResourceUsage]) -> int:
    """Fill in `aggregate.evidence`, and return the number of accepted tasks that have a response."""
    evidence, tasks = aggregate.evidence, set(filter(None, aggregate.task_by_response.values()))
    latest_outcomes = [outcomes[-1] for task, outcomes in aggregate.task_outcomes.items() if task in tasks]
    latest_outcomes = [outcome for outcome in latest_outcomes if outcome.reported_us in aggregate.window]
    num_accepted = sum(outcome.accepted for outcome in latest_outcomes)
    if aggregate.outcomes:
        evidence.request = {"responses": dict(aggregate.outcomes), "tasks": len(tasks)}
        evidence.request["tool_schemas"] = len(aggregate.tool_schemas)
    used_devices = {
        name for engine in evidence.engines if engine.worker in evidence.workers for name in engine.devices
    }
    if aggregate.devices and used_devices <= aggregate.devices.keys():
        evidence.usage = total = ResourceUsage.sum(usage_by_group.values())
        if total.joules is not None:  # Use the counters' exact total, to which the allocations sum.
            total.joules = sum(device.counter_mj for device in aggregate.devices.values()) / 1000
    evidence.power = {"devices": {name: asdict(device) for name, device in aggregate.devices.items()}}
    evidence.hbm = {"steps": aggregate.num_steps, "peak_blocks_in_use": aggregate.peak_blocks}
    if latest_outcomes:
        evidence.outcome = {
            "accepted_tasks": num_accepted,
            "rejected_tasks": len(latest_outcomes) - num_accepted,
            "retries": sum(
                not v.accepted for task in tasks for v in aggregate.task_outcomes.get(task, [])[:-1]
            ),
            "unknown_tasks": len(aggregate.task_outcomes.keys() - tasks),
        }
    return num_accepted


def _compute_task_costs(
    aggregate: RunAggregate, usage_by_task: dict[TaskKey, ResourceUsage], site: FacilityConfig
) -> list[TaskCost]:
    costs, response_counts = [], Counter(aggregate.task_by_response.values())
    for task, usage in sorted(usage_by_task.items()):
        outcomes = aggregate.task_outcomes.get(task, [])
        costs.append(
            TaskCost(
                tenant=task[0],
                task_id=task[1],
                accepted=outcomes[-1].accepted if outcomes else None,
                verifier=outcomes[-1].verifier if outcomes else None,
                verdicts=len(outcomes),
                responses=response_counts[task],
                figures=compute_cost_measurements(usage, site, "allocated") | get_memory_traffic(usage),
            )
        )
    return costs
