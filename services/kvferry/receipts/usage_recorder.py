"""A gateway's usage accounting: it writes the ledger and finalizes receipts from worker reports."""

import asyncio
from collections import OrderedDict
from concurrent.futures import Future

from kvferry.core.telemetry import EngineRecord, IntervalRecord, LedgerRecord
from kvferry.receipts.energy_allocation import AllocationPeriod, EnergyAllocator, ResourceUsage
from kvferry.receipts.ledger import LedgerConfig, LedgerWriter
from kvferry.receipts.receipt import Receipt, make_receipt
from kvferry.receipts.records import ResponseRecord, RunRecord, TaskOutcome
from kvferry.receipts.store import MAX_RECEIPTS

_MAX_USAGE_ENTRIES = 2 * MAX_RECEIPTS  # Covers all stored receipts and the responses in progress.
_MAX_ENGINES = 1024
_COMMIT_TIMEOUT_S = 3.0


class UsageRecorder:
    """Every gateway receives every worker's reports, so each computes the same usage for all responses."""

    def __init__(self, run: RunRecord, config: LedgerConfig | None) -> None:
        self.run = run
        self._engines: dict[tuple[str, int], EngineRecord] = {}
        self._energy_allocator = EnergyAllocator()
        # The least recently updated entry is first.
        self._usage_by_response: OrderedDict[str, ResourceUsage] = OrderedDict()
        self._ledger = LedgerWriter(config, run.run_id, self._get_header_records) if config else None

    def is_primary_writer(self) -> bool:
        return self._ledger is None or self._ledger.is_primary_writer

    def write_record(self, record: LedgerRecord) -> bool:
        return self._ledger is None or self._ledger.append(record)

    async def commit_record(self, record: LedgerRecord) -> bool:
        """Write `record`, and return True only once it is durable."""
        if self._ledger is None:
            return True
        if not self._ledger.append(record, written := Future[None]()):
            return False
        try:
            await asyncio.wait_for(asyncio.wrap_future(written), _COMMIT_TIMEOUT_S)
        except TimeoutError:
            return False
        return True

    def register_engine(self, engine: EngineRecord) -> None:
        self._energy_allocator.register_engine(engine)
        if self._engines.setdefault((engine.worker, engine.epoch), engine) is engine:
            self.write_record(engine)
        if len(self._engines) > _MAX_ENGINES:
            del self._engines[next(iter(self._engines))]

    def record_interval(self, interval: IntervalRecord) -> list[AllocationPeriod]:
        periods, usages = self._energy_allocator.add_interval(interval), self._usage_by_response
        for period in periods:
            for response_id, usage in period.responses.items():
                usages.setdefault(response_id, ResourceUsage()).add(usage)
                usages.move_to_end(response_id)
        while len(usages) > _MAX_USAGE_ENTRIES:
            usages.popitem(last=False)
        return periods

    def get_usage(self, response: ResponseRecord) -> ResourceUsage | None:
        return get_finalized_usage(
            self._energy_allocator, self._usage_by_response.get(response.response_id), response
        )

    def build_receipt(self, response: ResponseRecord, outcome: TaskOutcome | None) -> Receipt:
        return make_receipt(self.run, response, self._engines.values(), self.get_usage(response), outcome)

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()

    def _get_header_records(self) -> list[LedgerRecord]:
        engines = list(self._engines.values())  # An atomic copy, as this runs on the ledger's thread.
        return [self.run, *{engine.worker: engine for engine in engines}.values()]


def get_finalized_usage(
    allocator: EnergyAllocator, usage: ResourceUsage | None, response: ResponseRecord
) -> ResourceUsage | None:
    """Return `usage`, or None while part of it may be unreported."""
    if not allocator.is_allocated(response.workers, response.received_us, response.ended_us):
        return None
    return usage or (None if response.output_tokens else ResourceUsage())
