"""Check on a GPU that a run's cost report is complete and that its allocations sum to NVML's counter.

    python -m benchmarks.receipts MODEL [--capture] [-- SERVE FLAGS]

Agents run tagged tasks on a prefill and a decode worker. The verifier accepts a task whose replies have their
full length; every fourth task is truncated on its first attempt and retried. This process also reads NVML,
and compares its readings with the ledger's. `--capture` saves scrapes of /metrics for the dashboard test.
Without a GPU the report has no totals, and the exit status is 1.
"""

import argparse
import gzip
import json
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from kvferry.bench.text import generate_filler_text
from kvferry.cli.terminal.ledger import render_cost_report, render_timeline
from kvferry.core.trace import now_us
from kvferry.device.energy import EnergyCounters
from kvferry.receipts.cost_report import STATUS_JOINED, CostReport, build_cost_report
from kvferry.receipts.lookup import find_receipt
from kvferry.receipts.reader import LedgerReader, list_run_directories
from tests.support.server import ServerProcess
from tests.support.telemetry import FACILITY_FILE

CAPTURE = Path(__file__).parents[1] / "tests/monitoring/gpu-capture.json.gz"
IDLE_S, SAMPLE_S, KEPT_SCRAPES = 3, 0.05, 8
TOLERANCE = 0.02  # The counter is quantized, so two readers differ by up to one step at each end.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def run_task(server: ServerProcess, number: int, args: argparse.Namespace) -> None:
    task_id, system = f"task-{number}", generate_filler_text(f"system {number % 4}", args.shared_tokens)
    for max_tokens in [args.output_tokens // 2] * (number % 4 == 3) + [args.output_tokens]:
        messages, lengths = [{"role": "system", "content": system}], []
        for turn in range(args.turns):
            messages.append(
                {"role": "user", "content": generate_filler_text(f"{task_id} {turn}", args.output_tokens)}
            )
            body = json.dumps({"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}).encode()
            request = urllib.request.Request(
                f"{server.url}/v1/chat/completions", body, {"X-Task-Id": task_id}
            )
            with _open(request) as response:
                reply = json.load(response)
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})
            lengths.append(reply["usage"]["completion_tokens"])
        outcome = {"task_id": task_id, "accepted": min(lengths) == args.output_tokens, "verifier": "length"}
        server.request_json("/v1/outcomes", outcome | {"model": None})


class EnergyMonitor(threading.Thread):
    """Read the energy counters independently of the workers, and scrape the server's metrics."""

    def __init__(self, server: ServerProcess) -> None:
        super().__init__(daemon=True)
        self.readings: list[tuple[int, dict[str, int | None]]] = []
        self.scrapes: list[str] = []
        self.is_scraping = True
        self._server = server
        self._counters = EnergyCounters({worker["device"] for worker in server.get_workers().values()})

    def run(self) -> None:
        while True:
            self.readings.append((now_us(), self._counters.read()))
            if self.is_scraping and len(self.readings) % 20 == 0:
                with self._server.open_response("/metrics") as response:
                    self.scrapes.append(response.read().decode())
            time.sleep(SAMPLE_S)

    def get_joules(self, device: str, start_us: int, end_us: int) -> float:
        times, counts = zip(*((t, read[device]) for t, read in self.readings if read[device]), strict=True)
        first, last = np.interp([start_us, end_us], times, counts)
        return float(last - first) / 1000


def check_energy_totals(result: CostReport, monitor: EnergyMonitor) -> bool:
    devices: dict[str, Any] = next(kind for kind in result.kinds if kind.name == "power").facts["devices"]
    allocated_j = sum(measurements["device_energy_j"].value or 0 for measurements in result.shares.values())
    worker_counter_j = sum(device["last_mj"] - device["first_mj"] for device in devices.values()) / 1000
    monitor_counter_j = sum(
        monitor.get_joules(name, device["start_us"], device["end_us"]) for name, device in devices.items()
    )
    print(f"\nGPUs: {len(devices)}\nshares plus idle             {allocated_j:12,.3f} J")
    print(f"the workers' NVML readings   {worker_counter_j:12,.3f} J")
    print(f"this process's NVML readings {monitor_counter_j:12,.3f} J")
    return (
        abs(allocated_j - worker_counter_j) < 1e-6 * worker_counter_j
        and abs(allocated_j - monitor_counter_j) < TOLERANCE * monitor_counter_j
    )


def main(args: argparse.Namespace, flags: list[str], directory: Path) -> bool:
    with ServerProcess(
        directory, args.model, "--site", FACILITY_FILE, "--prefill-at", "remote", *flags
    ) as server:
        monitor = EnergyMonitor(server.wait_until_ready())
        monitor.start()
        since_us = now_us() + 1_500_000  # The first period must begin after the monitor's first reading.
        time.sleep(IDLE_S)
        with ThreadPoolExecutor(args.agents) as pool:
            list(pool.map(lambda number: run_task(server, number, args), range(args.agents)))
        time.sleep(IDLE_S)
        monitor.is_scraping = False
    (run,) = list_run_directories(directory / "data/ledger")
    console, result = Console(markup=False, width=110), build_cost_report(LedgerReader([run]), since_us)
    receipt = find_receipt(run, None)
    assert receipt
    console.print(render_timeline(receipt), "", render_cost_report(result))
    print(json.dumps({kind.name: kind.facts for kind in receipt.kinds[1:3]}))
    if result.status != STATUS_JOINED or not check_energy_totals(result, monitor):
        return False
    if args.capture:
        indices = np.linspace(0, len(monitor.scrapes) - 1, KEPT_SCRAPES).round().astype(int)
        gpu = receipt.kinds[1].facts["engines"][0]["settings"]["device"]
        capture = {"gpu": gpu, "scrapes": [monitor.scrapes[index] for index in indices]}
        args.capture.write_bytes(gzip.compress(json.dumps(capture).encode()))
        print(f"Wrote {args.capture}")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--capture", nargs="?", const=CAPTURE, type=Path, metavar="FILE")
    for name, default in {"agents": 48, "turns": 4, "shared-tokens": 8192, "output-tokens": 192}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :], Path(temporary)))
