"""Executes benchmark runs sequentially with a progress bar, and reports their results."""

import resource
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvferry.bench.report import build_results_table, get_warnings, group_by_series, save_report
from kvferry.bench.results import BenchResult
from kvferry.bench.runner import BenchRun, BenchSettings, run_benchmark, warm_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def run_sweep(
    runs: Sequence[BenchRun],
    settings: BenchSettings,
    options: Mapping[str, object],
    json_path: Path | None,
    plot_path: Path | None,
) -> list[BenchResult]:
    """Execute `runs`. Finished runs are reported even if a later one fails or is interrupted."""
    with suppress(ValueError, OSError):  # Each in-flight request needs a file descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results: list[BenchResult] = []
    try:
        uvloop.run(_run_benchmarks(runs, settings, results))
    finally:
        if results:
            _print_results(results)
            save_report(
                {"options": options, "runs": results}, json_path, partial(_plot_results, results), plot_path
            )
    return results


async def _run_benchmarks(
    runs: Sequence[BenchRun], settings: BenchSettings, results: list[BenchResult]
) -> None:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("Warming up", total=None)
        warmup_runs = {(run.url, run.constraint): run for run in runs}
        models = {run.url: await warm_up(run, settings) for run in warmup_runs.values()}
        for number, run in enumerate(runs, 1):
            num_requests = sum(len(conversation.turns) for conversation in run.conversations)
            progress.reset(task, total=num_requests, description=f"Run {number} of {len(runs)}: {run.load}")
            results.append(
                await run_benchmark(run, settings, models[run.url], partial(progress.advance, task))
            )


def _print_results(results: Sequence[BenchResult]) -> None:
    console = Console(highlight=False)
    for name, series in group_by_series(results).items():
        console.print(f"\n{name} ({series[0].model})", style="bold", markup=False, soft_wrap=True)
        console.print(build_results_table(series))
        for result in series:
            for warning in get_warnings(result):
                console.print(f"{result.load}: {warning}", style="yellow", markup=False, soft_wrap=True)


def _plot_results(results: Sequence[BenchResult]) -> "Figure":
    from kvferry.bench.plot import plot_results

    return plot_results(results)
