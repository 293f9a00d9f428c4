"""Latency-throughput plots, with one line per server and constraint and one point per load."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from kvferry.bench.report import group_by_series
from kvferry.bench.results import BenchResult

PANELS = {"first_token_ms": "Time to first token", "per_token_ms": "Time per output token"}
MARKERS = "osD^vP"


def plot_results(results: Sequence[BenchResult]) -> Figure:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for index, (name, series) in enumerate(group_by_series(results).items()):
            measured = [result for result in series if getattr(result.summary, field)]
            rates = [result.summary.output_tokens_per_s for result in measured]
            latencies = [getattr(result.summary, field) for result in measured]
            medians = [stats.p50 for stats in latencies]
            (line,) = axes.plot(rates, medians, marker=MARKERS[index % len(MARKERS)], label=name)
            axes.vlines(rates, medians, [stats.p90 for stats in latencies], color=line.get_color(), alpha=0.4)
            for result, rate, median in zip(measured, rates, medians, strict=True):
                offset = (7, -4) if index % 2 == 0 else (-7, 3)  # Separates the labels of adjacent lines.
                axes.annotate(
                    result.load,
                    (rate, median),
                    xytext=offset,
                    textcoords="offset points",
                    ha="left" if offset[0] > 0 else "right",
                    color=line.get_color(),
                    fontsize=8,
                )
        axes.set(title=title, xlabel="Output tokens per second", ylabel="ms (median, with a bar to p90)")
        axes.set_xlim(0, axes.get_xlim()[1] * 1.12)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(", ".join(dict.fromkeys(result.model for result in results)), parse_math=False)
    return figure
