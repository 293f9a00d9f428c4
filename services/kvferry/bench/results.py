"""The statistics of a benchmark run. These structs also define the JSON report."""

import statistics
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from kvferry.bench.constraints import ConstraintType
from kvferry.bench.target import BenchUsage


class RequestSample(Struct, frozen=True):
    """The measurements of one completed request."""

    usage: BenchUsage
    num_requested_tokens: int
    ttft_s: float | None  # None if no output token produced text.
    latency_s: float


class LatencyStats(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float


class BenchSummary(Struct, frozen=True, kw_only=True):
    duration_s: float
    completed: int
    short: int  # Completed requests with fewer output tokens than requested.
    errors: dict[str, int]  # The number of failed requests for each error message.
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    first_token_ms: LatencyStats | None
    per_token_ms: LatencyStats | None
    request_ms: LatencyStats | None


class BenchResult(Struct, frozen=True, kw_only=True):
    url: str
    model: str
    constraint: ConstraintType
    load: str
    seed: str
    generator_cpu_share: float  # As a fraction of one core.
    summary: BenchSummary


def summarize_samples(outcomes: Sequence[RequestSample | str], duration_s: float) -> BenchSummary:
    """Aggregate `outcomes`, in which a string is the error message of a failed request."""
    samples = [outcome for outcome in outcomes if isinstance(outcome, RequestSample)]
    cached = [sample.usage.cached_tokens for sample in samples if sample.usage.cached_tokens is not None]
    output_tokens = sum(sample.usage.output_tokens for sample in samples)
    tpots_s = [
        (sample.latency_s - sample.ttft_s) / (sample.usage.output_tokens - 1)
        for sample in samples
        if sample.ttft_s is not None and sample.usage.output_tokens > 1
    ]
    return BenchSummary(
        duration_s=duration_s,
        completed=len(samples),
        short=sum(sample.usage.output_tokens < sample.num_requested_tokens for sample in samples),
        errors=dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str)).most_common()),
        prompt_tokens=sum(sample.usage.prompt_tokens for sample in samples),
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output_tokens,
        requests_per_s=len(samples) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        first_token_ms=_compute_latency_stats(
            [sample.ttft_s for sample in samples if sample.ttft_s is not None]
        ),
        per_token_ms=_compute_latency_stats(tpots_s),
        request_ms=_compute_latency_stats([sample.latency_s for sample in samples]),
    )


def _compute_latency_stats(seconds: list[float]) -> LatencyStats | None:
    if not seconds:
        return None
    values = [1000 * value for value in seconds]
    percentiles = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return LatencyStats(statistics.fmean(values), percentiles[49], percentiles[89], percentiles[98])
