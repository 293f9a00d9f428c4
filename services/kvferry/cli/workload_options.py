"""The workload options that `kvferry bench` and `kvferry plan` share."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from kvferry.bench.workload import MAX_TOKENS, AgentWorkload, BenchError, PrefixTreeLevel

if TYPE_CHECKING:
    from rich.console import Console

    from kvferry.bench.trace import TraceRecord

AGENTS_PANEL = "Synthetic agents"
TRACE_PANEL = "Trace replay"
MAX_AGENTS = 100_000
AGENT_OPTIONS = ("agents", *AgentWorkload.__struct_fields__)
TRACE_OPTIONS = ("speed", "limit", "max_model_len", "trace_block")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _make_token_option(text: str) -> Any:
    return Option(min=1, max=MAX_TOKENS, metavar="N", help=text, rich_help_panel=AGENTS_PANEL)


SharedOption = Annotated[
    str,
    Option(
        metavar="COUNTxTOKENS,...",
        help="Tree of shared prefixes, as COUNTxTOKENS per level.",
        rich_help_panel=AGENTS_PANEL,
    ),
]
TurnsOption = Annotated[
    int, Option(min=1, max=10_000, metavar="N", help="Requests per agent.", rich_help_panel=AGENTS_PANEL)
]
TaskTokensOption = Annotated[int, _make_token_option("Tokens in the first message.")]
ResultTokensOption = Annotated[int, _make_token_option("Tokens per tool result.")]
OutputTokensOption = Annotated[int, _make_token_option("Tokens per reply.")]
ToolSecondsOption = Annotated[
    float, Option(min=0, metavar="S", help="Duration of a tool call.", rich_help_panel=AGENTS_PANEL)
]
JitterOption = Annotated[
    float,
    Option(
        min=0,
        max=1,
        metavar="FRACTION",
        help="Relative variation of input lengths and tool durations.",
        rich_help_panel=AGENTS_PANEL,
    ),
]
ToolJitterOption = Annotated[
    float | None,
    Option(
        min=0,
        max=1,
        metavar="FRACTION",
        help="Relative variation of tool durations.",
        show_default="--jitter",
        rich_help_panel=AGENTS_PANEL,
    ),
]
TraceOption = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="Replay a Mooncake trace (.jsonl or .jsonl.gz).", rich_help_panel=TRACE_PANEL
    ),
]
LimitOption = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Read only the first N requests.", rich_help_panel=TRACE_PANEL),
]
MaxModelLenOption = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Skip requests with more tokens.", rich_help_panel=TRACE_PANEL),
]
TraceBlockOption = Annotated[
    int, Option(min=1, metavar="N", help="Tokens per hash id.", rich_help_panel=TRACE_PANEL)
]
JsonPathOption = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON.")]


def build_agent_workload(options: Mapping[str, Any]) -> AgentWorkload:
    fields = {name: options[name] for name in AgentWorkload.__struct_fields__}
    fields["shared"] = [PrefixTreeLevel.parse(level.strip()) for level in options["shared"].split(",")]
    return AgentWorkload(**fields)


def read_trace_records(trace: Path, options: Mapping[str, Any], console: "Console") -> "list[TraceRecord]":
    from kvferry.bench.trace import read_trace

    records = read_trace(trace, options["trace_block"], options["limit"])
    max_length = options["max_model_len"] or math.inf
    kept_records = [record for record in records if record.input_length + record.output_length <= max_length]
    if not kept_records:
        raise BenchError(f"No request of the trace fits in --max-model-len {max_length}.")
    if skipped_count := len(records) - len(kept_records):
        console.print(
            f"Left out {skipped_count} of {len(records)} requests, as longer than {max_length} tokens."
        )
    return kept_records


def check_options(context: typer.Context, extra_agent_options: Sequence[str] = ()) -> None:
    """Raise `BenchError` for a non-finite value, or for an option that the selected workload would ignore."""
    is_replay = context.params["trace"] is not None
    for name in (*AGENT_OPTIONS, *extra_agent_options) if is_replay else TRACE_OPTIONS:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            reason = "does not apply to a trace" if is_replay else "needs --trace"
            raise BenchError(f"--{name.replace('_', '-')} {reason}.")
    for name, value in context.params.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise BenchError(f"--{name.replace('_', '-')} must be a finite number.")


def check_output_paths(json_path: Path | None, plot: Path | None, *inputs: Path | None) -> None:
    """Raise `BenchError` before any run starts if `json_path` or `plot` cannot be written."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise BenchError(f"--plot takes a name that ends in {', '.join(_PLOT_SUFFIXES)}.")
    resolved_paths = [path.resolve() for path in (json_path, plot, *inputs) if path]
    if len(set(resolved_paths)) < len(resolved_paths):
        raise BenchError("--json, --plot and the input must name different files.")
    for path in filter(None, (json_path, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchError(f"Cannot write {path}.")


def parse_comma_list[T](text: str, parse: Callable[[str], T], error_prefix: str) -> list[T]:
    try:
        return [parse(item.strip()) for item in text.split(",")]
    except ValueError:
        raise BenchError(f"{error_prefix}, separated by commas, not {text!r}.") from None
