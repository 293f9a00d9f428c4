"""Formats a capacity search's trials as a table, and its recommendation as a sentence."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from kvferry.bench.report import METRIC_TITLES, format_metrics
from kvferry.simulator.search import LatencySlo, SimulationTrial


def build_trials_table(trials: Sequence[SimulationTrial]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in ("GPUs", "Prefill:\ndecode", *METRIC_TITLES, "Goal"):
        table.add_column(title, justify="right", no_wrap=True)
    for trial in trials:
        layout, summary = trial.layout, trial.summary
        cells = format_metrics(summary) if summary else ["-"] * len(METRIC_TITLES)
        outcome = "[green]met" if trial.meets_goal else "missed" if summary else "overload"
        table.add_row(str(layout.num_gpus), f"{layout.prefill}:{layout.decode}", *cells, outcome)
    return table


def format_recommendation(best: SimulationTrial | None, slo: LatencySlo) -> str:
    slo_text = f"a first token in {slo.first_token_ms:g} ms and {slo.per_token_ms:g} ms a token at p90"
    if best is None:
        return f"No layout that was tried gives {slo_text}."
    layout = best.layout
    gpu_text = f"{layout.num_gpus} GPU{'s' * (layout.num_gpus > 1)}"
    return f"For {slo_text}, use {gpu_text}: --prefill {layout.prefill} --decode {layout.decode}"
