"""The `kvferry doctor` command, which checks a machine and suggests a fix for each failure."""

import shutil
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvferry.cli.arguments import hide_arguments
from kvferry.cli.requirements import require_cluster_packages
from kvferry.cluster.host import make_run_directory
from kvferry.doctor.check_result import CheckResult

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def doctor(
    ray_address: Annotated[str | None, typer.Option(help="Check this Ray instead of starting one.")] = None,
    redis_url: Annotated[
        str | None, typer.Option(help="Check this Redis instead of starting one.", envvar="KVFERRY_REDIS_URL")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line per check.")] = False,
) -> None:
    """Check GPUs, driver, topology, Redis, Ray and NIXL. Exits with status 1 if a check fails."""
    hide_arguments("--redis-url")
    require_cluster_packages()
    console, has_failed = Console(), False
    for result in _run_checks(ray_address, redis_url):
        has_failed |= result.status == "fail"
        if as_json:
            print(msgspec.json.encode(result).decode(), flush=True)
        else:
            console.print(_render_result(result))
    raise typer.Exit(int(has_failed))


def _run_checks(ray_address: str | None, redis_url: str | None) -> Iterator[CheckResult]:
    from kvferry.doctor import gpus, services, transfers  # Deferred, so that other commands start faster.

    directory = make_run_directory()
    try:
        yield from (gpu_results := list(gpus.check_gpus()))
        yield from gpus.check_network()
        yield from services.check_redis(redis_url, directory)
        yield from services.check_ray(ray_address, directory)
        yield from transfers.check_transfers(has_gpu=any(result.topic == "GPU 0" for result in gpu_results))
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _render_result(result: CheckResult) -> Table:
    row = Table.grid(padding=(0, 2))
    row.add_column(width=4)
    row.add_column(width=10)
    advice = f"\n{result.fix}" if result.fix else ""
    status = Text(result.status, _STYLES[result.status])
    row.add_row(status, Text(result.topic), Text.assemble(result.text, (advice, "italic")))
    return row
