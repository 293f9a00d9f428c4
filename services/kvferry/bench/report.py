"""Benchmark results as a terminal table, with warnings about their validity."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich import box
from rich.table import Table

from kvferry.bench.constraints import ConstraintType
from kvferry.bench.results import BenchResult, BenchSummary, LatencyStats
from kvferry.bench.workload import BenchError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRIC_TITLES = ("Output\ntokens/s", "Cached", "First token\np50 / p90 ms", "Per token\np50 / p90 ms")
_MAX_GENERATOR_CPU_FRACTION = 0.8
_MAX_ERRORS_SHOWN = 3


def group_by_series(results: Sequence[BenchResult]) -> dict[str, list[BenchResult]]:
    """Group the results that differ only in load, keyed by series name."""
    series: dict[str, list[BenchResult]] = {}
    for result in results:
        name = (
            result.url if result.constraint is ConstraintType.NONE else f"{result.url}, {result.constraint}"
        )
        series.setdefault(name, []).append(result)
    return series


def build_results_table(results: Sequence[BenchResult]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Load", overflow="fold")
    for title in ("Done", *METRIC_TITLES):
        table.add_column(title, justify="right", no_wrap=True)
    for result in results:
        summary = result.summary
        num_failed = sum(summary.errors.values())
        table.add_row(
            result.load,
            f"[red]{summary.completed}/{summary.completed + num_failed}"
            if num_failed
            else str(summary.completed),
            *format_metrics(summary),
        )
    return table


def format_metrics(summary: BenchSummary) -> list[str]:
    has_cached_tokens = summary.cached_tokens is not None and summary.prompt_tokens
    return [
        f"[bold]{_format_number(summary.output_tokens_per_s)}",
        f"{(summary.cached_tokens or 0) / summary.prompt_tokens:.0%}" if has_cached_tokens else "-",
        _format_percentiles(summary.first_token_ms),
        _format_percentiles(summary.per_token_ms),
    ]


def get_warnings(result: BenchResult) -> Iterator[str]:
    summary = result.summary
    for message, count in list(summary.errors.items())[:_MAX_ERRORS_SHOWN]:
        yield f"{count} failed: {''.join(filter(str.isprintable, message))}"
    if len(summary.errors) > _MAX_ERRORS_SHOWN:
        num_omitted = sum(list(summary.errors.values())[_MAX_ERRORS_SHOWN:])
        yield f"{num_omitted} more failed; --json lists every message."
    if summary.short:
        yield f"{summary.short} replies were short: context length reached, or ignore_eos unsupported."
    if result.generator_cpu_share > _MAX_GENERATOR_CPU_FRACTION:
        yield f"The load generator used {result.generator_cpu_share:.0%} of a core, so it may be the limit."


def save_report(
    report: object, json_path: Path | None, draw: "Callable[[], Figure]", plot_path: Path | None
) -> None:
    try:
        if json_path:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if plot_path:
            draw().savefig(plot_path, dpi=150)
    except OSError as error:
        raise BenchError(f"Cannot write the report: {error}") from error


def _format_percentiles(stats: LatencyStats | None) -> str:
    return f"{_format_number(stats.p50)} / {_format_number(stats.p90)}" if stats else "-"


def _format_number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
