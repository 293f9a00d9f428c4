"""The `kvferry receipts` commands, which read the ledger and need no running server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console, RenderableType

from kvferry.cli.observability_options import resolve_data_dir
from kvferry.cli.terminal.ledger import (
    render_cost_report,
    render_responses_table,
    render_runs_table,
    render_timeline,
)
from kvferry.core.errors import StartupError
from kvferry.receipts import cost_report as joining
from kvferry.receipts.facility import read_facility_config
from kvferry.receipts.lookup import find_receipt, read_latest_responses, summarize_run
from kvferry.receipts.reader import LedgerError, LedgerReader, list_run_directories

receipts = typer.Typer(help="Show a request's timeline, or a run's energy and cost.", no_args_is_help=True)

DataDirOption = Annotated[
    Path | None, typer.Option(help="The server's data directory.", show_default="~/.local/share/kvferry")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _parse_time_us(text: str) -> int:
    try:
        return round(datetime.fromisoformat(text).timestamp() * 1e6)
    except (ValueError, OverflowError):
        raise typer.BadParameter("it must be an ISO 8601 time, such as 2027-01-31T12:00Z.") from None


@receipts.command("list")
def list_records(
    run: Annotated[str | None, typer.Argument(help="List this run's responses instead.")] = None,
    last: Annotated[int, typer.Option(help="Number of rows.", min=1)] = 20,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs in the ledger, or one run's latest responses."""
    with _exit_on_ledger_error():
        if run:
            responses = read_latest_responses(LedgerReader([_resolve_run_path(run, data_dir)]), last)
            _print_result(responses if as_json else None, render_responses_table(responses))
        else:
            runs = [summarize_run(directory) for directory in _list_runs(data_dir)[-last:]]
            _print_result(runs if as_json else None, render_runs_table(runs))


@receipts.command("show")
def show_receipt(
    response_id: Annotated[str | None, typer.Argument(help="Response id.", show_default="the latest")] = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one response's phases and evidence."""
    with _exit_on_ledger_error():
        for directory in reversed(_list_runs(data_dir)):
            if receipt := find_receipt(directory, response_id):
                return _print_result(receipt if as_json else None, render_timeline(receipt))
        raise LedgerError(f"The ledger has no response{f' {response_id!r}' if response_id else ''}.")


@receipts.command("join")
def report_cost(
    runs: Annotated[
        list[str] | None,
        typer.Argument(help="A run's id, or its files or directories.", show_default="the latest"),
    ] = None,
    since: Annotated[
        int | None,
        typer.Option(help="Start of the period, in ISO 8601.", parser=_parse_time_us, metavar="TIME"),
    ] = None,
    until: Annotated[
        int | None,
        typer.Option(help="End of the period, in ISO 8601.", parser=_parse_time_us, metavar="TIME"),
    ] = None,
    site: Annotated[Path | None, typer.Option(help="Site file to use instead of the run's.")] = None,
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report a run's energy and cost per accepted task. Exits with status 1 unless the status is JOINED."""
    with _exit_on_ledger_error():
        paths = [_resolve_run_path(run, data_dir) for run in runs] if runs else _list_runs(data_dir)[-1:]
        result = joining.build_cost_report(
            LedgerReader(paths), since or 0, until or 1 << 62, read_facility_config(site) if site else None
        )
    _print_result(result if as_json else None, render_cost_report(result))
    if result.status != joining.STATUS_JOINED:
        raise typer.Exit(1)


def _list_runs(data_dir: Path | None) -> list[Path]:
    ledger = resolve_data_dir(data_dir) / "ledger"
    if directories := list_run_directories(ledger):
        return directories
    raise LedgerError(f"There is no ledger in {ledger}. Give the server's --data-dir.")


def _resolve_run_path(run: str, data_dir: Path | None) -> Path:
    ledger_path = resolve_data_dir(data_dir) / "ledger" / run
    for path in (
        [Path(run)] if run.startswith(".") else [ledger_path, Path(run)]
    ):  # `.` means the working directory.
        if run and path.exists():
            return path
    raise LedgerError(
        f"{run!r} is neither a run in the ledger nor a file. `kvferry receipts list` shows the runs."
    )


@contextmanager
def _exit_on_ledger_error() -> Iterator[None]:
    try:
        yield
    except (LedgerError, StartupError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def _print_result(data: object, renderable: RenderableType) -> None:
    if data is None:
        Console(markup=False, emoji=False, highlight=False).print(renderable)
    else:
        print(msgspec.json.format(msgspec.json.encode(data)).decode())
