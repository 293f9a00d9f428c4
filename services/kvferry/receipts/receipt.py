"""The receipt (usage record) of one response, as the APIs and the CLI return it."""

from collections.abc import Iterable

from msgspec import Struct

from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentReceipt
from kvferry.core.telemetry import EngineRecord
from kvferry.core.trace import Migration
from kvferry.receipts.energy_allocation import ResourceUsage
from kvferry.receipts.evidence import Evidence, EvidenceCategory, build_evidence_categories
from kvferry.receipts.measurements import (
    Measurements,
    compute_cost_measurements,
    get_memory_traffic,
    make_measurements,
)
from kvferry.receipts.records import ResponseRecord, RunRecord, Span, TaskOutcome


class Phase(Struct, kw_only=True):
    """One of thirteen phases, which may overlap. A phase without a duration has no timestamps."""

    name: str
    worker: str | None
    start_us: int | None  # Unix time.
    end_us: int | None
    figures: Measurements


class Receipt(Struct, kw_only=True):
    """Token counts are measured, and summed over the response's sequences."""

    run_id: str
    response_id: str
    task_id: str | None
    trace_id: str | None
    outcome: str
    settled: bool  # Whether worker reports cover the response's whole duration.
    cached_tokens: int
    remote_tokens: int
    local_tokens: int
    output_tokens: int
    phases: list[Phase]
    kinds: list[EvidenceCategory]
    spans: list[Span]
    transfers: list[TransferReceipt]
    fallbacks: list[str]  # The reasons for falling back from remote prefill.
    interventions: list[str]
    migrations: list[Migration]
    segments: list[SegmentReceipt]


def make_receipt(
    run: RunRecord,
    response: ResponseRecord,
    engines: Iterable[EngineRecord],
    usage: ResourceUsage | None,
    outcome: TaskOutcome | None,
) -> Receipt:
    evidence = Evidence(
        run=run,
        engines=_select_active_engines(engines, response),
        workers=set(response.workers),
        request={
            name: getattr(response, name)
            for name in ("api", "adapter", "task_id", "prompt_digest", "tools_digest")
        },
        harnesses=set(filter(None, [response.harness])),
        usage=usage,
        basis="allocated",
        outcome={"accepted": outcome.accepted, "verifier": outcome.verifier} if outcome else None,
    )
    evidence.links.add_transfers(response.transfers)
    shared_fields = {
        name: getattr(response, name) for name in Receipt.__struct_fields__ if hasattr(response, name)
    }
    return Receipt(
        **shared_fields,
        settled=usage is not None,
        phases=build_phases(run, response, usage, outcome),
        kinds=build_evidence_categories(evidence),
    )


def build_phases(
    run: RunRecord, response: ResponseRecord, usage: ResourceUsage | None, outcome: TaskOutcome | None
) -> list[Phase]:
    queue, prefill, decode = (
        [span for span in response.spans if span.name == name] for name in ("queue", "prefill", "decode")
    )
    transfers = [transfer for transfer in response.transfers if transfer.status == "ok"]
    num_computed_tokens, tiers = response.remote_tokens + response.local_tokens, response.cached_by_tier
    num_prompt_tokens = response.cached_tokens + num_computed_tokens if prefill else None
    costs = compute_cost_measurements(usage, run.site, "allocated")
    offloaded_tokens = {f"{tier}_tokens": tiers.get(tier, 0) for tier in ("host", "disk")}
    tokens_by_tier = make_measurements(
        "measured", gpu_tokens=tiers.get("gpu", 0), peer_tokens=tiers.get("peer", 0)
    )
    tokens_by_tier |= make_measurements(
        "allocated" if all(offloaded_tokens.values()) else "measured", **offloaded_tokens
    )

    def make_phase(
        name: str, times: Iterable[int], measurements: Measurements, spans: Iterable[Span] = ()
    ) -> Phase:
        timestamps, worker = [time for time in times if time], next((span.worker for span in spans), None)
        start_us, end_us = min(timestamps, default=None), max(timestamps, default=None)
        return Phase(name=name, worker=worker, start_us=start_us, end_us=end_us, figures=measurements)

    def make_span_phase(name: str, spans: list[Span], measurements: Measurements) -> Phase:
        return make_phase(
            name, (time for span in spans for time in (span.start_us, span.end_us)), measurements, spans
        )

    def make_measured(**values: float | None) -> Measurements:
        return make_measurements("measured", **values)

    request_times = response.received_us, response.ended_us
    return [
        make_phase(
            "request",
            request_times,
            make_measured(prompt_tokens=num_prompt_tokens, output_tokens=response.output_tokens),
        ),
        make_phase(
            "context",
            (response.received_us, response.prepared_us),
            make_measured(prompt_tokens=num_prompt_tokens),
        ),
        make_phase(
            "route",
            (response.prepared_us, response.routed_us),
            make_measured(migrations=len(response.migrations)),
        ),
        make_span_phase("prefix_lookup", queue, make_measured(cached_tokens=response.cached_tokens)),
        make_span_phase(
            "prefill",
            prefill,
            make_measured(remote_tokens=response.remote_tokens, local_tokens=response.local_tokens),
        ),
        make_span_phase(
            "attention_moe",
            decode + prefill,
            make_measurements("modelled", tokens=_count_forward_tokens(response)),
        ),
        make_span_phase(
            "operator_and_kernel", decode + prefill, {"device_seconds": costs.pop("device_seconds")}
        ),
        make_span_phase("hbm_traffic", decode + prefill, get_memory_traffic(usage)),
        make_phase(
            "kv_placement",
            _list_transfer_times(transfer for transfer in transfers if transfer.direction == "restore"),
            tokens_by_tier,
        ),
        make_phase(
            "fabric_movement",
            _list_transfer_times(transfers),
            make_measured(transfers=len(transfers), bytes=sum(m.bytes for m in transfers)),
        ),
        make_span_phase("decode", decode, make_measured(output_tokens=response.output_tokens)),
        # Tools and verifiers run on the client, so only the reported outcome is known.
        make_phase(
            "tool_and_verifier",
            (),
            make_measured(
                tool_calls=response.tool_calls, accepted=int(outcome.accepted) if outcome else None
            ),
        ),
        make_phase("power_cooling_water_cost", request_times, costs),
    ]


def _list_transfer_times(transfers: Iterable[TransferReceipt]) -> list[int]:
    return [time for transfer in transfers for time in (transfer.submit_us, transfer.completion_us)]


def _count_forward_tokens(response: ResponseRecord) -> int:
    """Count forward-pass tokens, excluding rejected draft tokens and each sequence's last token."""
    num_recomputed = sum(
        migration.computed_tokens - 1
        for migration in response.migrations
        if migration.output_tokens and migration.resumed_us
    )
    num_sequences = len({span.request_id for span in response.spans if span.name == "decode" and span.tokens})
    return (
        response.remote_tokens
        + response.local_tokens
        + response.output_tokens
        - num_sequences
        + num_recomputed
    )


def _select_active_engines(engines: Iterable[EngineRecord], response: ResponseRecord) -> list[EngineRecord]:
    """Return each worker's latest engine record at the end of `response`, and those it migrated from."""
    failed_epochs = {(migration.source_worker, migration.source_epoch) for migration in response.migrations}
    candidates = sorted((e for e in engines if e.worker in response.workers), key=lambda engine: engine.epoch)
    latest = {engine.worker: engine for engine in candidates if engine.epoch <= response.ended_us}
    return [e for e in candidates if latest.get(e.worker) is e or (e.worker, e.epoch) in failed_epochs]
