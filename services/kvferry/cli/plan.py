"""The `kvferry plan` command, which simulates a workload to find the GPU count and roles that it needs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from kvferry.bench.workload import BenchError
from kvferry.cli import workload_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console

    from kvferry.simulator.simulation import SimulationScenario

_SLO_PANEL = "Latency targets and cluster"
_MAX_REQUESTS = 1_000_000
_PLAN_AGENT_OPTIONS = ("rounds", "ramp", "echo")


def plan(
    context: typer.Context,
    first_token_ms: Annotated[
        float,
        Option(min=0.001, metavar="MS", help="p90 TTFT target.", rich_help_panel=_SLO_PANEL),
    ] = 2000,
    per_token_ms: Annotated[
        float,
        Option(min=0.001, metavar="MS", help="p90 TPOT target.", rich_help_panel=_SLO_PANEL),
    ] = 25,
    gpus: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="Cluster sizes to compare.",
            show_default="search",
            rich_help_panel=_SLO_PANEL,
        ),
    ] = None,
    prefill_share: Annotated[
        str,
        Option(
            metavar="FRACTION,...", help="Fractions of prefill workers to try.", rich_help_panel=_SLO_PANEL
        ),
    ] = "0,0.25,0.5",
    host_cache_gb: Annotated[
        float,
        Option(min=0, max=16_384, metavar="GIB", help="Host tier GiB per node.", rich_help_panel=_SLO_PANEL),
    ] = 512,
    profile: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="JSON timing profile of a model and GPU.",
            show_default="Qwen3-8B in bf16 on H100",
            rich_help_panel=_SLO_PANEL,
        ),
    ] = None,
    agents: Annotated[
        int,
        Option(
            min=1,
            max=workload_options.MAX_AGENTS,
            metavar="N",
            help="Concurrent agents.",
            rich_help_panel=workload_options.AGENTS_PANEL,
        ),
    ] = 256,
    shared: workload_options.SharedOption = "4x8192",
    turns: workload_options.TurnsOption = 6,
    task_tokens: workload_options.TaskTokensOption = 1024,
    result_tokens: workload_options.ResultTokensOption = 512,
    output_tokens: workload_options.OutputTokensOption = 128,
    tool_seconds: workload_options.ToolSecondsOption = 1.0,
    jitter: workload_options.JitterOption = 0.25,
    tool_jitter: workload_options.ToolJitterOption = None,
    rounds: Annotated[
        int,
        Option(
            min=1,
            metavar="N",
            help="Consecutive conversations per agent.",
            rich_help_panel=workload_options.AGENTS_PANEL,
        ),
    ] = 1,
    ramp: Annotated[
        float,
        Option(
            min=0,
            metavar="S",
            help="Ramp-up time in seconds.",
            rich_help_panel=workload_options.AGENTS_PANEL,
        ),
    ] = 5,
    echo: Annotated[
        bool,
        Option(
            help="Whether later prompts repeat replies unchanged, reusing their KV.",
            rich_help_panel=workload_options.AGENTS_PANEL,
        ),
    ] = True,
    trace: workload_options.TraceOption = None,
    speed: Annotated[
        float,
        Option(
            min=0.001,
            metavar="X",
            help="Multiple of the trace's request rate.",
            rich_help_panel=workload_options.TRACE_PANEL,
        ),
    ] = 1,
    limit: workload_options.LimitOption = None,
    max_model_len: workload_options.MaxModelLenOption = None,
    trace_block: workload_options.TraceBlockOption = 512,
    json_path: workload_options.JsonPathOption = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot latency against GPUs (.png, .svg or .pdf).")
    ] = None,
) -> None:
    """Simulate a workload to find the GPU count and prefill-to-decode ratio that meet latency targets."""
    from rich.console import Console

    from kvferry.bench.report import save_report
    from kvferry.simulator.report import build_trials_table, format_recommendation
    from kvferry.simulator.search import MAX_GPUS, CapacitySearch, LatencySlo

    def parse_gpu_count(text: str) -> int:
        if not 1 <= (count := int(text)) <= MAX_GPUS:
            raise ValueError(text)
        return count

    def create_plot() -> "Figure":
        from kvferry.simulator import plot

        return plot.plot_trials(search.trials, search.best_trial, slo, scenario.profile.name)

    error_console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    try:
        workload_options.check_options(context, _PLAN_AGENT_OPTIONS)
        workload_options.check_output_paths(json_path, plot, trace, profile)
        sizes = (
            []
            if gpus is None
            else workload_options.parse_comma_list(
                gpus, parse_gpu_count, f"--gpus takes whole numbers from 1 to {MAX_GPUS}"
            )
        )
        prefill_fractions = workload_options.parse_comma_list(
            prefill_share, _parse_fraction, "--prefill-share takes numbers from 0 to below 1"
        )
        slo, scenario = (
            LatencySlo(first_token_ms, per_token_ms),
            _build_scenario(context.params, trace, profile, error_console),
        )
        with error_console.status("Simulating") as status:
            search = CapacitySearch(
                scenario,
                slo,
                prefill_fractions,
                lambda layout: status.update(f"Simulating {layout.prefill} prefill, {layout.decode} decode"),
            )
            if sizes:
                search.evaluate_sizes(sizes)
            else:
                search.find_min_gpus()
        console = Console(highlight=False)
        console.print(
            f"{scenario.num_requests:,} requests, {scenario.profile.name}", style="bold", markup=False
        )
        console.print(build_trials_table(search.trials))
        console.print(format_recommendation(search.best_trial, slo), style="bold", soft_wrap=True)
        report = {
            "goal": slo,
            "profile": scenario.profile,
            "best": search.best_trial,
            "trials": search.trials,
        }
        save_report(report, json_path, create_plot, plot)
    except BenchError as error:
        error_console.print(f"Error: {error}", style="red")
        raise typer.Exit(1) from None
    if search.best_trial is None:
        raise typer.Exit(1)


def _build_scenario(
    options: dict[str, Any], trace: Path | None, profile_path: Path | None, console: "Console"
) -> "SimulationScenario":
    from msgspec.structs import replace

    from kvferry.bench.trace import trace_to_conversations
    from kvferry.simulator.profile import QWEN3_8B_H100, read_profile
    from kvferry.simulator.simulation import SimulationScenario

    profile = read_profile(profile_path) if profile_path else QWEN3_8B_H100
    if trace:  # A trace has no prefix information within a block, so smaller blocks would only be slower.
        profile = replace(profile, block_size=max(profile.block_size, options["trace_block"]))
        records = workload_options.read_trace_records(trace, options, console)
        clients = [
            [conversation]
            for conversation in trace_to_conversations(records, options["trace_block"], options["speed"])
        ]
    else:
        agents, rounds = options["agents"], options["rounds"]
        if agents * rounds * options["turns"] > _MAX_REQUESTS:
            raise BenchError(f"--agents, --rounds and --turns make more than {_MAX_REQUESTS:,} requests.")
        conversations = workload_options.build_agent_workload(options).generate_conversations(agents * rounds)
        clients = [conversations[agent::agents] for agent in range(agents)]
    return SimulationScenario(
        profile=profile,
        clients=clients,
        ramp_s=0 if trace else options["ramp"],
        echo=options["echo"],
        host_cache_gb=options["host_cache_gb"],
    )


def _parse_fraction(text: str) -> float:
    if not 0 <= (fraction := float(text)) < 1:
        raise ValueError(text)
    return fraction
