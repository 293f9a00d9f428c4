"""Foreground execution of a cluster: progress messages, signal handling and the start-up banner."""

import json
import logging
import shlex
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

import typer

from kvferry.cluster.running_cluster import RunningCluster
from kvferry.core import logs
from kvferry.core.errors import StartupError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_in_foreground(title: str, start: Callable[..., AbstractContextManager[RunningCluster]]) -> None:
    start_time_s = time.monotonic()

    def report_progress(message: str) -> None:
        logs.print_status(message, f"[{time.monotonic() - start_time_s:5.1f} s] ")

    received_sigterms: list[int] = []

    def request_drain(signal_number: int, _frame: FrameType | None) -> None:
        received_sigterms.append(signal_number)

    logs.configure_logging()
    for signal_number in _STOP_SIGNALS:
        # Under nohup, SIGHUP stays ignored.
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _raise_keyboard_interrupt)
    report_progress(title)
    try:
        with start(report_progress=report_progress) as cluster:
            signal.signal(signal.SIGTERM, request_drain)
            report_progress("Ready")
            logs.print_status(_format_startup_banner(cluster), to_stdout=True)
            cluster.supervise(should_drain=lambda: bool(received_sigterms))
            _raise_keyboard_interrupt(signal.SIGTERM, None)
    except KeyboardInterrupt:
        report_progress("Stopped")
    except StartupError as error:
        logs.print_status(str(error), "Error: ", logging.ERROR)
        raise typer.Exit(1) from None


def _raise_keyboard_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
    for signal_number in _STOP_SIGNALS:  # A second signal must not interrupt the clean-up.
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _format_startup_banner(cluster: RunningCluster) -> str:
    if not cluster.has_gateways:
        return "\nGateways can --join {}:{}\n".format(*cluster.control_endpoint.address)
    config = cluster.gateway_config
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    host = f"[{host}]" if ":" in host else host
    body = {"model": config.model_name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    headers = "-H 'Content-Type: application/json'"
    if config.tenants:
        headers += ' -H "Authorization: Bearer $KVFERRY_API_KEY"'
    url = f"{'https' if config.ssl_certfile else 'http'}://{host}:{config.port}"
    return (
        f"\nHTTP  {url}\ngRPC  {host}:{config.grpc_port}\n"
        f"Up to {cluster.info.workers[0].max_model_len} tokens of context. Try:\n\n"
        f"curl {url}/v1/chat/completions {headers} \\\n  -d {shlex.quote(json.dumps(body))}\n"
    )
