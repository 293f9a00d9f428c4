"""Lookup of runs and responses in the ledger."""

from collections import deque
from pathlib import Path

from msgspec import Struct

from kvferry.receipts.reader import LedgerReader
from kvferry.receipts.receipt import Receipt, make_receipt
from kvferry.receipts.records import ResponseRecord, RunRecord
from kvferry.receipts.run_aggregate import RunAggregate
from kvferry.receipts.usage_recorder import get_finalized_usage


class RunSummary(Struct):
    run_id: str
    model: str | None
    written_us: int  # The time of the latest write.
    bytes: int


def summarize_run(directory: Path) -> RunSummary:
    first = next(iter(LedgerReader([directory])), None)
    files = [file.stat() for file in directory.glob("*.jsonl")]
    return RunSummary(
        directory.name,
        first.model if isinstance(first, RunRecord) else None,
        max(file.st_mtime_ns for file in files) // 1000,
        sum(file.st_size for file in files),
    )


def read_latest_responses(reader: LedgerReader, count: int) -> list[ResponseRecord]:
    return list(deque((record for record in reader if isinstance(record, ResponseRecord)), count))


def find_receipt(directory: Path, response_id: str | None) -> Receipt | None:
    """Return the receipt of `response_id`, or of the latest response if it is None.

    Energy allocation depends on all earlier records, so this reads the whole run.
    """
    if response_id is None:
        matches = read_latest_responses(LedgerReader([directory]), 1)
    else:
        matches = [
            record
            for record in LedgerReader([directory])
            if isinstance(record, ResponseRecord) and record.response_id == response_id
        ]
    if not matches:
        return None
    response, aggregate = matches[0], RunAggregate(LedgerReader([directory]))
    if aggregate.evidence.run is None:
        return None
    usage = get_finalized_usage(
        aggregate.energy_allocator, aggregate.usage_by_response.get(response.response_id), response
    )
    outcomes = aggregate.task_outcomes.get((response.tenant, response.task_id or ""), [None])
    return make_receipt(aggregate.evidence.run, response, aggregate.evidence.engines, usage, outcomes[-1])
