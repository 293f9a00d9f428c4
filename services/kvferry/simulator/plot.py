"""Plots latency against the GPU count, with one line for each fraction of prefill workers."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from kvferry.bench.plot import MARKERS, PANELS
from kvferry.simulator.search import LatencySlo, SimulationTrial


def plot_trials(
    trials: Sequence[SimulationTrial], best: SimulationTrial | None, slo: LatencySlo, title: str
) -> Figure:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, (field, heading) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        plotted = [trial for trial in trials if getattr(trial.summary, field, None)]
        points = {
            trial.layout: (trial.layout.num_gpus, getattr(trial.summary, field).p90) for trial in plotted
        }
        for index, prefill_fraction in enumerate(sorted({trial.prefill_share for trial in trials})):
            if line := [points[trial.layout] for trial in plotted if trial.prefill_share == prefill_fraction]:
                label = (
                    f"up to {prefill_fraction:.0%} prefill workers"
                    if prefill_fraction
                    else "no prefill workers"
                )
                style = {"marker": MARKERS[index % len(MARKERS)], "color": f"C{index}", "label": label}
                axes.plot(*zip(*line, strict=True), **style)
        axes.axhline(getattr(slo, field), color="0.3", linestyle="--", linewidth=1, label="goal")
        if best and best.layout in points:
            label = f"recommended: {best.layout.prefill} prefill, {best.layout.decode} decode"
            axes.plot(*points[best.layout], "ko", markersize=15, fillstyle="none", label=label)
        axes.set(title=heading, xlabel="GPUs (overloaded layouts are omitted)", ylabel="ms at p90")
        axes.set_xscale("log")
        if field == "first_token_ms":
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.set_xticks(_select_ticks(sorted({trial.layout.num_gpus for trial in plotted or trials})))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(which="minor", length=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(f"{title}, simulated", parse_math=False)
    return figure


def _select_ticks(gpu_counts: list[int]) -> list[int]:
    """Return the subset of `gpu_counts` whose labels do not overlap on a logarithmic axis."""
    ticks, ratio = gpu_counts[:1], (gpu_counts[-1] / gpu_counts[0]) ** (1 / 14)
    for num_gpus in gpu_counts[1:]:
        if num_gpus >= ticks[-1] * ratio:
            ticks.append(num_gpus)
    return ticks
