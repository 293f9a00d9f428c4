"""Metrics that workers report, which are therefore identical on every gateway."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from kvferry.core.telemetry import LATENCY_BUCKETS_S, IntervalReport

_GAUGES = {
    "alive": "1 if this gateway is connected to the worker.",
    "running": "Sequences in the worker's batch.",
    "waiting": "Sequences queued at the worker.",
    "pending_prefill_tokens": "Prompt tokens that the worker has yet to compute.",
    "blocks_total": "KV blocks that the worker may use.",
    "blocks_in_use": "KV blocks that requests hold.",
    "blocks_cached": "KV blocks kept for reuse.",
}
_COUNTERS = {
    "steps": "Engine steps.",
    "preemptions": "Sequences preempted because the KV cache was full.",
    "drafted_tokens": "Draft tokens proposed by speculative decoding.",
    "accepted_tokens": "Draft tokens that were accepted.",
}
_BUCKET_BOUNDS = [*map(floatToGoString, [*LATENCY_BUCKETS_S, float("inf")])]


def collect_worker_metrics(status: dict[str, Any], reports: Mapping[str, IntervalReport]) -> Iterator[Metric]:
    """Yield metrics from the cluster `status` and from each worker's latest entry in `reports`."""
    workers = status["workers"]
    for family_type, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for field, description in fields.items():
            family = family_type(f"kvferry_worker_{field}", description, labels=("worker", "role"))
            for worker in workers:
                family.add_metric((worker["id"], worker["role"]), worker[field])
            yield family

    itl_histogram = HistogramMetricFamily(
        "kvferry_inter_token_latency_seconds",
        "Inter-token latency (ITL), measured at the worker.",
        labels=["worker"],
    )
    for worker in workers:
        if report := reports.get(worker["id"]):
            itl_histogram.add_metric(
                [worker["id"]], list(zip(_BUCKET_BOUNDS, accumulate(report.gaps), strict=True)), report.gaps_s
            )
    yield itl_histogram

    for name, description in (("total", "that the tier has room for"), ("cached", "kept in the tier")):
        family = GaugeMetricFamily(
            f"kvferry_tier_blocks_{name}", f"KV blocks {description}.", labels=("store", "tier")
        )
        for store in status["stores"]:
            family.add_metric((store["id"], "host"), store[f"blocks_{name}"])
            family.add_metric((store["id"], "disk"), store[f"disk_blocks_{name}"])
        yield family
