"""Single-pass aggregation of a run's records, for cost reports and receipts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import msgspec

from kvferry.core.telemetry import EngineRecord, IntervalRecord
from kvferry.receipts.energy_allocation import AllocationPeriod, EnergyAllocator, ResourceUsage
from kvferry.receipts.evidence import Evidence
from kvferry.receipts.reader import get_record_time_us
from kvferry.receipts.records import (
    AnyRecord,
    DroppedRecords,
    OffloadRecord,
    ResponseRecord,
    RunRecord,
    TaskOutcome,
)

TaskKey = tuple[str, str]  # Tenant and task id.
_DEDUP_WINDOW_INTERVALS = 1 << 16  # Duplicates are at most seconds apart.


@dataclass
class DeviceTotal:
    start_us: int
    end_us: int = 0
    first_mj: int | None = None
    last_mj: int | None = None
    counter_mj: int = 0  # The sum of the counter's increases.


class RunAggregate:
    """Totals include the records that ended in the interval (`since_us`, `until_us`]."""

    def __init__(self, records: Iterable[AnyRecord], since_us: int = 0, until_us: int = 1 << 62) -> None:
        self.run_ids: set[str] = set()
        self.conflicts: list[str] = []
        self.dropped_records: list[DroppedRecords] = []
        self.num_duplicates = 0  # Identical repeated records, which are counted once.
        self.evidence = Evidence(basis="measured")
        self.energy_allocator = EnergyAllocator()
        self.usage_by_response: dict[str, ResourceUsage] = defaultdict(ResourceUsage)
        self.idle, self.unattributed = ResourceUsage(), ResourceUsage()
        self.devices: dict[str, DeviceTotal] = {}
        self.task_by_response: dict[str, TaskKey | None] = {}
        self.outcomes: Counter[str] = Counter()
        self.task_outcomes: dict[TaskKey, list[TaskOutcome]] = defaultdict(list)
        self.tool_schemas: set[str] = set()
        self.num_steps = self.peak_blocks = 0
        self.window = range(since_us + 1, until_us + 1)
        self._seen: dict[Hashable, int] = {}
        self._seen_intervals: dict[Hashable, int] = {}
        for record in records:
            if record.run_id and self._is_new(record):
                self._add_record(record)
        self._add_periods(self.energy_allocator.flush())

    def _is_new(self, record: AnyRecord) -> bool:
        self.run_ids.add(record.run_id)
        seen = self._seen_intervals if isinstance(record, IntervalRecord) else self._seen
        key = record.run_id, record.__struct_config__.tag, *_get_dedup_key(record)
        # Gateways may be upgraded within a run, so the release version is not compared.
        content_hash = hash(
            msgspec.json.encode((record.model, record.site) if isinstance(record, RunRecord) else record)
        )
        if key not in seen:
            if len(self._seen_intervals) > _DEDUP_WINDOW_INTERVALS:
                for old_key in list(self._seen_intervals)[: _DEDUP_WINDOW_INTERVALS // 2]:
                    del self._seen_intervals[old_key]
            seen[key] = content_hash
            return True
        if seen[key] != content_hash:
            self.conflicts.append(" ".join(map(str, key[1:])).lower())
        elif not isinstance(record, RunRecord | EngineRecord):  # These repeat in every file's header.
            self.num_duplicates += 1
        return False

    def _add_record(self, record: AnyRecord) -> None:
        evidence, is_in_window = self.evidence, get_record_time_us(record) in self.window
        if isinstance(record, ResponseRecord | OffloadRecord):
            self.run_ids.update(filter(None, (transfer.run_id for transfer in record.transfers)))
            evidence.links.add_transfers(record.transfers if is_in_window else ())
        match record:
            case RunRecord():
                evidence.run = record
            case EngineRecord():
                evidence.engines.append(record)
                self.energy_allocator.register_engine(record)
            case IntervalRecord():
                self._add_periods(self.energy_allocator.add_interval(record))
                if is_in_window:
                    self.num_steps += record.steps
                    self.peak_blocks = max(self.peak_blocks, record.blocks_in_use)
            case ResponseRecord():
                self.task_by_response[record.response_id] = (
                    (record.tenant, record.task_id) if record.task_id else None
                )
                if is_in_window:
                    self._add_response(record)
            case DroppedRecords() if (
                record.end_us >= self.window.start and record.start_us < self.window.stop
            ):
                self.dropped_records.append(record)
            case TaskOutcome() if record.reported_us < self.window.stop:
                self.task_outcomes[record.tenant, record.task_id].append(record)

    def _add_response(self, response: ResponseRecord) -> None:
        self.outcomes[response.outcome] += 1
        self.evidence.workers.update(response.workers)
        self.evidence.harnesses.update(filter(None, [response.harness]))
        self.tool_schemas.update(filter(None, [response.tools_digest]))

    def _add_periods(self, periods: list[AllocationPeriod]) -> None:
        for period in (period for period in periods if period.end_us in self.window):
            total = self.devices.setdefault(period.device, DeviceTotal(period.start_us))
            total.end_us = period.end_us
            for response_id, usage in period.responses.items():
                self.usage_by_response[response_id].add(usage)
            if period.counter_mj:
                first_mj, total.last_mj = period.counter_mj
                total.first_mj = first_mj if total.first_mj is None else total.first_mj
                total.counter_mj += total.last_mj - first_mj
            self.idle.add(period.idle)
            self.unattributed.add(period.unattributed)


def _get_dedup_key(record: AnyRecord) -> tuple[object, ...]:
    """Return a key that is equal for records of the same event."""
    match record:
        case EngineRecord():
            return record.worker, record.epoch
        case IntervalRecord():
            return record.worker, record.epoch, record.end_us
        case ResponseRecord():
            return (record.response_id,)
        case TaskOutcome():
            return record.tenant, record.task_id, record.reported_us
        case DroppedRecords():
            return record.start_us, record.end_us
        case OffloadRecord():
            return record.transfers[0].source_worker, record.transfers[0].submit_us
    return ()
