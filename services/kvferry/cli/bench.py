"""The `kvferry bench` command, a load generator for agent traffic."""

import secrets
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvferry.bench.constraints import ConstraintType
from kvferry.bench.workload import BenchError
from kvferry.cli import workload_options
from kvferry.cli.arguments import hide_arguments


def bench(
    context: typer.Context,
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="URL",
            help="OpenAI-compatible servers, or grpc://HOST:PORT. Each gets the same workload.",
            show_default="http://127.0.0.1:8000",
        ),
    ] = None,
    agents: Annotated[
        str,
        Option(
            metavar="N,...",
            help="Concurrent agents; one run per value.",
            rich_help_panel=workload_options.AGENTS_PANEL,
        ),
    ] = "1,4,16",
    shared: workload_options.SharedOption = "2x1024",
    turns: workload_options.TurnsOption = 3,
    task_tokens: workload_options.TaskTokensOption = 128,
    result_tokens: workload_options.ResultTokensOption = 64,
    output_tokens: workload_options.OutputTokensOption = 32,
    tool_seconds: workload_options.ToolSecondsOption = 0.25,
    jitter: workload_options.JitterOption = 0.25,
    tool_jitter: workload_options.ToolJitterOption = None,
    trace: workload_options.TraceOption = None,
    speed: Annotated[
        str,
        Option(
            metavar="X,...",
            help="Multiples of the trace's request rate; one run per value.",
            rich_help_panel=workload_options.TRACE_PANEL,
        ),
    ] = "1",
    limit: workload_options.LimitOption = None,
    max_model_len: workload_options.MaxModelLenOption = None,
    trace_block: workload_options.TraceBlockOption = 512,
    constraint: Annotated[
        str,
        Option(metavar="KIND,...", help="Structured output: none, json, regex or tool; one run per value."),
    ] = "none",
    model: Annotated[
        str | None, Option(help="Model name to request.", show_default="the server's first")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="KVFERRY_BENCH_API_KEY", help="API key for every URL.")
    ] = None,
    temperature: Annotated[float, Option(min=0, metavar="T", help="Sampling temperature.")] = 1.0,
    timeout: Annotated[float, Option(min=0.001, metavar="S", help="Request timeout in seconds.")] = 600,
    seed: Annotated[
        str | None,
        Option(help="Seed of the prompt text. Reusing a seed hits the prefix cache.", show_default="random"),
    ] = None,
    json_path: workload_options.JsonPathOption = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot latency against throughput (.png, .svg or .pdf).")
    ] = None,
) -> None:
    """Measure servers under synthetic agent traffic, or by replaying a trace."""
    hide_arguments("--api-key")
    from rich.console import Console

    from kvferry.bench.runner import BenchRun, BenchSettings
    from kvferry.bench.sweep import run_sweep
    from kvferry.bench.trace import trace_to_conversations

    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    try:
        workload_options.check_options(context)
        workload_options.check_output_paths(json_path, plot, trace)
        constraint_types = workload_options.parse_comma_list(
            constraint, ConstraintType, "--constraint takes none, json, regex or tool"
        )
        if trace is None:
            workload = workload_options.build_agent_workload(context.params)
            agent_counts = workload_options.parse_comma_list(
                agents,
                _parse_agent_count,
                f"--agents takes whole numbers from 1 to {workload_options.MAX_AGENTS}",
            )
            workloads = [
                (f"{count} agent{'s' * (count > 1)}", workload.generate_conversations(count))
                for count in agent_counts
            ]
        else:
            speeds = workload_options.parse_comma_list(speed, _parse_speed, "--speed takes numbers above 0")
            records = workload_options.read_trace_records(trace, context.params, console)
            workloads = [
                (f"{multiplier:g}x speed", trace_to_conversations(records, trace_block, multiplier))
                for multiplier in speeds
            ]
        base_seed = seed or secrets.token_hex(4)
        combinations = product(urls or ["http://127.0.0.1:8000"], constraint_types, workloads)
        runs = [
            # Each run has its own seed, so that it cannot hit the prefix cache entries of another run.
            BenchRun(
                url=url,
                constraint=constraint_type,
                load=load,
                conversations=conversations,
                seed=f"{base_seed}.{run_index}",
            )
            for run_index, (url, constraint_type, (load, conversations)) in enumerate(combinations)
        ]
        settings = BenchSettings(model=model, api_key=api_key, temperature=temperature, timeout_s=timeout)
        options = {
            name: context.params[name]
            for name in (workload_options.TRACE_OPTIONS if trace else workload_options.AGENT_OPTIONS)
        }
        options |= {"trace": trace and trace.name, "temperature": temperature, "seed": base_seed}
        results = run_sweep(runs, settings, options, json_path, plot)
    except BenchError as error:
        console.print(f"Error: {error}", style="red")
        raise typer.Exit(1) from None
    if any(result.summary.errors for result in results):
        raise typer.Exit(1)


def _parse_agent_count(text: str) -> int:
    if not 1 <= (count := int(text)) <= workload_options.MAX_AGENTS:
        raise ValueError(text)
    return count


def _parse_speed(text: str) -> float:
    if not (speed := float(text)) > 0:
        raise ValueError(text)
    return speed
