"""Measure the overhead of receipts on the `agents` workload.

    python -m benchmarks.receipts_cost                           CPU time of each accounting operation
    python -m benchmarks.receipts_cost MODEL [-- SERVE FLAGS]    throughput with and without them

The baseline has no receipts, ledger, request metrics, step accounting or NVML reads.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace as Stub
from typing import Any

from kvferry.core.messages import SequenceOutput, WorkerOutputs, WorkerStats
from kvferry.core.telemetry import IntervalReport
from kvferry.engine.stats import StepStats, StepStatsCollector
from kvferry.receipts.ledger import LedgerConfig
from kvferry.scheduler.output import ScheduledRequest
from tests.support.gateway import run_scripted_gateway
from tests.support.server import ServerProcess
from tests.support.telemetry import FACILITY_CONFIG, FACILITY_FILE, make_interval_record

AGENTS = (
    "--agents 96 --shared 4x16384 --turns 6 --task-tokens 512 --result-tokens 256 --output-tokens 160 "
    "--tool-seconds 0.5 --jitter 0"
)
BATCH, PROMPT_TOKENS, REPEATS = 96, 18_000, 2000
IDS = [f"chatcmpl-{number:032x}-0" for number in range(BATCH)]


def measure_cpu_us(operation: Callable[[int], object]) -> float:
    start = time.process_time()
    for number in range(REPEATS):
        operation(number)
    return (time.process_time() - start) / REPEATS * 1e6


async def benchmark_operations(directory: Path) -> None:
    stub: Any = Stub
    collector = StepStatsCollector(stub(num_used_blocks=2000), block_size=64)
    collector.current = StepStats()
    outputs = [SequenceOutput(name, [1]) for name in IDS]
    requests = [
        ScheduledRequest(name, PROMPT_TOKENS, PROMPT_TOKENS + 1, array("i"), None, [], -1, []) for name in IDS
    ]

    def record_step(_: int) -> None:
        collector.record_step(requests, BATCH, 0.02)
        collector.record_inter_token_latency(outputs, 0.02)

    step_us = measure_cpu_us(record_step)
    print(f"worker, a step of {BATCH} sequences    {step_us:6.0f} us")

    settings = {
        "ledger": LedgerConfig(directory=str(directory)),
        "site": FACILITY_CONFIG,
        "metrics_dir": str(directory),
    }
    async with run_scripted_gateway(**settings) as api:
        observer, calls = api.gateway.service.observer, []
        record_response, observer.record_response = (
            observer.record_response,
            lambda *arguments: calls.append(arguments),
        )
        await api.chat()
        calls[0][4].prompts = [array("i", range(PROMPT_TOKENS))]
        response_us = measure_cpu_us(lambda _: record_response(*calls[0]))
        print(f"gateway, a response               {response_us:6.0f} us")
        work = dict.fromkeys(IDS, 0.01)
        ticks = [
            IntervalReport(
                make_interval_record("w", t, t + 1, (t, t + 1), work), collector.itl_bucket_counts, 0
            )
            for t in range(REPEATS)
        ]
        tick_us = measure_cpu_us(
            lambda t: observer.record_worker_report(WorkerOutputs([], WorkerStats(), tick=ticks[t]))
        )
        print(f"gateway, a worker's second        {tick_us:6.0f} us")


def measure_throughput(
    args: argparse.Namespace, flags: list[str], directory: Path, metered: bool
) -> list[float]:
    """Return output tokens per second for each run after a warm-up. Both modes use the same prompts."""
    paths = [] if metered else [str(Path(__file__).with_name("unmetered"))]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*paths, *filter(None, [os.getenv("PYTHONPATH")])])
    }
    directory.mkdir()
    rates, report = [], directory / "report.json"
    with ServerProcess(directory, args.model, "--site", FACILITY_FILE, *flags, env=environment) as server:
        command = [
            sys.executable,
            "-m",
            "kvferry.cli",
            "bench",
            server.wait_until_ready().url,
            *args.load.split(),
        ]
        for number in range(args.repeats + 1):
            options = ["--seed", str(number), "--json", str(report), *["--turns", "1"] * (number == 0)]
            subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
            rates.append(json.loads(report.read_text())["runs"][0]["summary"]["output_tokens_per_s"])
        assert bool(server.request_json("/v1/cluster")["totals"]["responses"]) == metered
    print(
        "with receipts:" if metered else "without:      ",
        *(f"{rate:8,.1f}" for rate in rates[1:]),
        flush=True,
    )
    return rates[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--load", default=AGENTS, help="options of `kvferry bench`")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    with tempfile.TemporaryDirectory() as temporary:
        if args.model:
            on, off = (
                measure_throughput(args, flags, Path(temporary, str(side)), side) for side in (True, False)
            )
            print(f"Receipts cost {1 - statistics.mean(on) / statistics.mean(off):.2%} of throughput.")
        else:
            asyncio.run(benchmark_operations(Path(temporary)))
