"""The `kvferry` command."""

from typing import Annotated

import typer

from kvferry.cli.bench import bench
from kvferry.cli.chat import chat
from kvferry.cli.doctor import doctor
from kvferry.cli.plan import plan
from kvferry.cli.receipts import receipts
from kvferry.cli.serve import serve

app = typer.Typer(
    help="Disaggregated prefill and decode serving for LLMs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Rich tracebacks print local variables, which include API keys.
)
for command in (serve, chat, bench, plan, doctor):
    app.command()(command)
app.add_typer(receipts, name="receipts")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(version("kvferry"))
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Each of these options is handled by its own callback."""


def main() -> None:
    app(prog_name="kvferry")
