"""The ledger's record types. They store observations only; readers compute all derived values.

Ledgers must remain readable by later releases: within a version, fields are only added, with defaults.
This also applies to nested structs and to the tags, which identify the record types.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentReceipt
from kvferry.core.telemetry import EngineRecord, IntervalRecord, LedgerRecord
from kvferry.core.trace import Migration, RequestTrace
from kvferry.receipts.facility import FacilityConfig

LEDGER_VERSION = 1


class RunRecord(LedgerRecord, tag="run", kw_only=True):
    """The first line of each file."""

    version: int = LEDGER_VERSION
    kvferry: str
    model: str
    tokenizer_sha256: str  # Covers the tokenizer files and the chat template.
    settings: dict[str, Any] = {}
    site: FacilityConfig = FacilityConfig()


class Span(Struct, kw_only=True):
    """A time interval of one sequence, on the gateway's clock."""

    name: Literal["queue", "prefill", "decode"]
    request_id: str  # A response with several choices has one sequence per choice.
    worker: str
    start_us: int  # Unix time.
    end_us: int
    tokens: int = 0  # Tokens computed in this span.


class ResponseRecord(LedgerRecord, tag="served", kw_only=True):
    """A response that has ended. Token counts are summed over its sequences."""

    response_id: str
    tenant: str = ""
    task_id: str | None = None
    trace_id: str | None = None
    harness: str | None = None  # The client's User-Agent header.
    api: str = ""
    adapter: str | None = None  # The digest of the adapter's content.
    outcome: str = "completed"
    prompt_digest: str = ""  # This and `tools_digest` are keyed hashes.
    tools_digest: str | None = None
    received_us: int = 0
    prepared_us: int = 0
    routed_us: int = 0
    ended_us: int = 0
    workers: list[str] = []  # The workers that it was dispatched to.
    cached_tokens: int = 0
    cached_by_tier: dict[str, int] = {}
    remote_tokens: int = 0
    local_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    spans: list[Span] = []
    transfers: list[TransferReceipt] = []
    fallbacks: list[str] = []  # The reasons for falling back from remote prefill.
    interventions: list[str] = []
    migrations: list[Migration] = []
    segments: list[SegmentReceipt] = []


class OffloadRecord(LedgerRecord, tag="spills", kw_only=True):
    """KV offload transfers, which belong to no request."""

    transfers: list[TransferReceipt]


class TaskOutcome(LedgerRecord, tag="verdict", kw_only=True):
    """The outcome that a client reported for one of its tasks."""

    tenant: str
    task_id: str
    accepted: bool
    verifier: str
    reported_us: int


class DroppedRecords(LedgerRecord, tag="lost", kw_only=True):
    """A count of the records that a gateway dropped while the ledger was not writable."""

    start_us: int
    end_us: int = 0
    records: int = 0


AnyRecord = (
    RunRecord | EngineRecord | IntervalRecord | ResponseRecord | OffloadRecord | TaskOutcome | DroppedRecords
)


def make_response_record(
    response_id: str, traces: Sequence[RequestTrace], **gateway_fields: Any
) -> ResponseRecord:
    """Aggregate the router's `traces` of one response. `gateway_fields` supplies the remaining fields."""
    reports = [trace.prefill for trace in traces if trace.prefill]
    transfers = [transfer for report in reports for transfer in report.transfers]
    migrations = [migration for trace in traces for migration in trace.migrations]
    workers = {name for trace in traces for name in (trace.decode_worker, trace.prefill_worker)}
    workers.update(
        name for migration in migrations for name in (migration.source_worker, migration.destination_worker)
    )
    cached = sum(report.cached_tokens for report in reports)
    restored, from_peer = sum(r.restored_tokens for r in reports), sum(r.borrowed_tokens for r in reports)
    from_disk = round(restored * _compute_disk_fraction(transfers)) if restored else 0
    tiers = {"gpu": cached - restored - from_peer, "peer": from_peer, "host": restored - from_disk}
    return ResponseRecord(
        response_id=response_id,
        workers=sorted(filter(None, workers)),
        cached_tokens=cached,
        cached_by_tier=tiers | {"disk": from_disk},
        remote_tokens=sum(report.remote_tokens for report in reports),
        local_tokens=sum(report.local_tokens for report in reports),
        output_tokens=sum(trace.output_tokens for trace in traces),
        spans=[span for trace in traces for span in _build_spans(trace)],
        transfers=transfers,
        fallbacks=[report.fallback for report in reports if report.fallback],
        interventions=[name for trace in traces for name in trace.interventions],
        migrations=migrations,
        segments=[segment for report in reports for segment in report.segments],
        **gateway_fields,
    )


def _compute_disk_fraction(transfers: list[TransferReceipt]) -> float:
    """Return the fraction restored from disk. Those blocks also appear in the host-tier transfers."""
    restores = [
        transfer
        for transfer in transfers
        if transfer.direction in ("restore", "stream") and transfer.status == "ok"
    ]
    disk_bytes = sum(transfer.bytes for transfer in restores if transfer.source_tier == "disk")
    return min(disk_bytes / max(sum(transfer.bytes for transfer in restores) - disk_bytes, 1), 1)


def _build_spans(trace: RequestTrace) -> Iterator[Span]:
    """Yield the spans of `trace`, or none if the sequence produced no first token."""
    if not (report := trace.prefill) or not trace.first_token_us:
        return
    request_id, decoder, first_us = trace.request_id, trace.decode_worker, trace.first_token_us
    started_us = min(trace.submit_us + report.queue_us, first_us)
    yield Span(
        name="queue", request_id=request_id, worker=decoder, start_us=trace.submit_us, end_us=started_us
    )
    yield Span(
        name="prefill",
        request_id=request_id,
        worker=trace.prefill_worker if trace.prefill_worker and report.remote_tokens else decoder,
        start_us=started_us,
        end_us=first_us,
        tokens=report.remote_tokens + report.local_tokens,
    )
    migrations = [migration for migration in trace.migrations if migration.output_tokens]
    starts = [
        (decoder, first_us, 0),
        *((m.destination_worker, m.resumed_us, m.output_tokens) for m in migrations),
    ]
    ends = [*((m.lost_us, m.output_tokens) for m in migrations), (trace.end_us, trace.output_tokens)]
    for (worker, start_us, start_tokens), (end_us, end_tokens) in zip(starts, ends, strict=True):
        if start_us:
            yield Span(
                name="decode",
                request_id=request_id,
                worker=worker,
                start_us=start_us,
                end_us=max(end_us, start_us),
                tokens=end_tokens - start_tokens,
            )
