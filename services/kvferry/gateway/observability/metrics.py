"""Prometheus metrics. Every label comes from a fixed set or from the cluster, never from a client."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from kvferry.core.receipts import TransferReceipt
from kvferry.core.telemetry import LATENCY_BUCKETS_S, IntervalReport
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.observability.worker_metrics import collect_worker_metrics
from kvferry.receipts.energy_allocation import AllocationPeriod, ResourceUsage
from kvferry.receipts.facility import JOULES_PER_KWH
from kvferry.receipts.records import ResponseRecord, Span

_LINK_LABELS = ("transport", "direction", "source_tier", "destination_tier")
_API_LABELS = ("chat", "completions", "responses", "messages", "embeddings", "grpc")


@dataclass
class _SnapshotCollector(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class GatewayMetrics:
    """With `metrics_dir`, values are stored in files there, and each gateway reports the sum over all."""

    def __init__(self, config: GatewayConfig) -> None:
        self._config = config
        self._interval_reports: dict[str, IntervalReport] = {}
        registry = CollectorRegistry()
        self._collector: Collector = registry
        if directory := config.metrics_dir:
            # prometheus_client selects its value class at import time, which may already have passed.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
            values.ValueClass = values.MultiProcessValue()  # type: ignore[no-untyped-call]
            self._collector = MultiProcessCollector(None, directory)  # type: ignore[no-untyped-call]

        def create_counter(name: str, description: str) -> Counter:
            return Counter(f"kvferry_{name}", description, registry=registry)

        def create_labeled_counter(
            name: str, description: str, *labels: str, initial_values: Iterable[str] = ()
        ) -> Any:
            """Start the series in `initial_values` at 0, so that `rate` includes their first increment."""
            series = cache(Counter(f"kvferry_{name}", description, labels, registry=registry).labels)
            for value in initial_values:
                series(value)
            return series

        def create_histogram(name: str, description: str) -> Histogram:
            return Histogram(
                f"kvferry_{name}_seconds", description, buckets=LATENCY_BUCKETS_S, registry=registry
            )

        self._requests = create_labeled_counter(
            "requests", "Generation requests that have ended.", "api", "outcome"
        )
        for api in _API_LABELS:
            for outcome in ("completed", "aborted", "failed", "refused"):
                self._requests(api, outcome)
        self._http_errors = create_labeled_counter(
            "http_errors", "HTTP requests that ended in an error.", "status"
        )
        self._good_requests = create_counter(
            "good_requests", "Requests that completed within the latency goals."
        )
        self._good_tokens = create_counter("good_tokens", "Tokens generated for those requests.")
        description = "Prompt tokens, by where their KV came from."
        self._prompt_tokens = create_labeled_counter(
            "prompt_tokens", description, "source", initial_values=("cached", "remote", "local")
        )
        description = "Cached prompt tokens, by where they were found."
        self._cache_hit_tokens = create_labeled_counter(
            "cache_hit_tokens", description, "tier", initial_values=("gpu", "peer", "host", "disk")
        )
        self._generation_tokens = create_counter("generation_tokens", "Tokens generated.")
        self._tool_calls = create_counter("tool_calls", "Tool calls generated.")
        self._migrations = create_counter("migrations", "Times that a sequence lost its decode worker.")
        self._fallbacks = create_counter(
            "prefill_fallbacks", "Remote prefills that fell back to local prefill."
        )
        self._interventions = create_labeled_counter(
            "interventions", "Watchdogs and hints that fired.", "name"
        )
        statuses = ("ok", "failed", "wrong_identity", "bad_checksum")
        self._transfers = create_labeled_counter(
            "kv_transfers", "KV block transfers.", "status", initial_values=statuses
        )
        self._link_transfers = create_labeled_counter(
            "kv_link_transfers", "Verified KV transfers.", *_LINK_LABELS
        )
        self._link_bytes = create_labeled_counter(
            "kv_transfer_bytes", "Bytes of verified KV transfers.", *_LINK_LABELS
        )
        self._link_time = create_labeled_counter(
            "kv_link_seconds", "Duration of verified KV transfers.", *_LINK_LABELS
        )
        self._transfer_time = create_histogram(
            "kv_transfer", "From submitting a KV transfer to its completion."
        )
        self._ttft = create_histogram("time_to_first_token", "From a parsed request to its first token.")
        self._queue_time = create_histogram("queue", "From reaching a decode worker to being admitted there.")
        self._tpot = create_histogram(
            "time_per_output_token", "A sequence's mean time per output token (TPOT)."
        )
        self._duration = create_histogram("request_duration", "From a parsed request to its completion.")
        self._device_time = create_labeled_counter("device_seconds", "Device time, by use.", "device", "use")
        self._energy = create_labeled_counter("energy_joules", "GPU energy, by use.", "device", "use")
        self._hbm_bytes = create_labeled_counter(
            "hbm_bytes", "Modelled traffic of a device's memory.", "device", "direction"
        )
        self._facility_energy = create_labeled_counter(
            "facility_energy_joules", "Modelled from --site.", "device"
        )
        self._water = create_labeled_counter("water_liters", "Modelled from --site.", "device")
        self._cost = create_labeled_counter("cost_usd", "Modelled from --site.", "device")
        description = "Task outcomes that clients reported."
        self._task_outcomes = create_labeled_counter(
            "task_verdicts", description, "verdict", initial_values=("accepted", "rejected")
        )
        self._dropped_records = create_counter(
            "ledger_lost_records", "Records that could not be written to the ledger."
        )

    def record_rejection(self, api: str) -> None:
        self._requests(api, "refused").inc()

    def record_http_error(self, status: int) -> None:
        self._http_errors(status).inc()

    def record_task_outcome(self, accepted: bool) -> None:
        self._task_outcomes("accepted" if accepted else "rejected").inc()

    def record_ledger_drop(self) -> None:
        self._dropped_records.inc()

    def record_response(self, record: ResponseRecord) -> None:
        self._requests(record.api, record.outcome).inc()
        for counter, amount in (
            (self._prompt_tokens("cached"), record.cached_tokens),
            (self._prompt_tokens("remote"), record.remote_tokens),
            (self._prompt_tokens("local"), record.local_tokens),
            *((self._cache_hit_tokens(tier), tokens) for tier, tokens in record.cached_by_tier.items()),
            (self._generation_tokens, record.output_tokens),
            (self._tool_calls, record.tool_calls),
            (self._migrations, len(record.migrations)),
            (self._fallbacks, len(record.fallbacks)),
            *((self._interventions(name), 1) for name in record.interventions),
        ):
            if amount > 0:
                counter.inc(amount)
        self.record_transfers(record.transfers)
        meets_slo = self._observe_latency(record)
        if record.outcome == "completed":
            self._duration.observe((record.ended_us - record.received_us) / 1e6)
            if meets_slo:
                self._good_requests.inc()
                self._good_tokens.inc(record.output_tokens)

    def record_transfers(self, transfers: Iterable[TransferReceipt]) -> None:
        for transfer in transfers:
            self._transfers(transfer.status).inc()
            if transfer.status == "ok":
                link = transfer.transport, transfer.direction, transfer.source_tier, transfer.destination_tier
                seconds = max(transfer.completion_us - transfer.submit_us, 0) / 1e6
                self._link_transfers(*link).inc()
                self._link_bytes(*link).inc(transfer.bytes)
                if (
                    transfer.direction != "stream"
                ):  # A "stream" receipt spans many transfers and the steps between.
                    self._link_time(*link).inc(seconds)
                    self._transfer_time.observe(seconds)

    def record_interval(self, report: IntervalReport) -> None:
        self._interval_reports[report.interval.worker] = report

    def record_usage(self, periods: Iterable[AllocationPeriod]) -> None:
        facility = self._config.site
        for period in periods:
            device, busy, total = period.device, ResourceUsage.sum(period.responses.values()), ResourceUsage()
            for use, usage in (
                ("requests", busy),
                ("idle", period.idle),
                ("unattributed", period.unattributed),
            ):
                total.add(usage)
                self._device_time(device, use).inc(max(usage.seconds, 0))
                if period.counter_mj:
                    self._energy(device, use).inc(max(usage.joules or 0, 0))
            self._hbm_bytes(device, "read").inc(busy.bytes_read)
            self._hbm_bytes(device, "written").inc(busy.bytes_written)
            kwh = facility.compute_facility_kwh(total.joules)
            for series, amount in (
                (self._facility_energy, kwh and kwh * JOULES_PER_KWH),
                (self._water, facility.compute_water_liters(total.joules)),
                (self._cost, facility.compute_cost_usd(total.joules, total.seconds)),
            ):
                if amount is not None:
                    series(device).inc(max(amount, 0))

    def render(self, status: dict[str, Any]) -> bytes:
        """Return the Prometheus text format, including the worker metrics in the cluster `status`."""
        families = list(self._collector.collect())
        families += [
            _build_remote_prefill_ratio(families),
            *collect_worker_metrics(status, self._interval_reports),
        ]
        return generate_latest(_SnapshotCollector(families))

    def _observe_latency(self, record: ResponseRecord) -> bool:
        """Record the latencies, and return whether every sequence met the TTFT and TPOT targets."""
        max_ttft_s, max_tpot_s, decode_spans = 0.0, 0.0, dict[str, list[Span]]()
        for span in record.spans:
            if span.name == "queue":
                self._queue_time.observe((span.end_us - span.start_us) / 1e6)
            elif span.name == "prefill":
                self._ttft.observe(seconds := (span.end_us - record.received_us) / 1e6)
                max_ttft_s = max(max_ttft_s, seconds)
            else:
                decode_spans.setdefault(span.request_id, []).append(span)
        for spans in decode_spans.values():
            if (num_intervals := sum(span.tokens for span in spans) - 1) > 0:
                self._tpot.observe(seconds := (spans[-1].end_us - spans[0].start_us) / num_intervals / 1e6)
                max_tpot_s = max(max_tpot_s, seconds)
        return (
            max_ttft_s * 1000 <= self._config.first_token_ms
            and max_tpot_s * 1000 <= self._config.per_token_ms
        )


def _build_remote_prefill_ratio(families: list[Metric]) -> Metric:
    tokens = {
        sample.labels["source"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "kvferry_prompt_tokens_total"
    }
    ratio = tokens["remote"] / (tokens["remote"] + tokens["local"] or 1)
    description = "Of the prompt tokens computed since start-up, the share that prefill workers computed."
    return GaugeMetricFamily("kvferry_remote_prefill_ratio", description, ratio)
