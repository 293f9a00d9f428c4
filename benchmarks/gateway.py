"""Measures the throughput of one gateway core against a scripted worker and a real Redis.

    python -m benchmarks.gateway [streams] [system] [tools] [history] [crowd]

The gateway runs in its own process. Rates are per second of its CPU time, which excludes the clients and
the worker, as they run in this process.

streams  100 streams; the worker sends each one token per step
system   a 16k-token system prompt that was seen before, then a new 256-token message
tools    the same, with tool schemas making up the 16k tokens
history  the same, with 128 earlier messages making up the 16k tokens
crowd    5,000 concurrent requests, which the worker pauses until all are admitted or rejected
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
import psutil
import uvloop

from kvferry import client
from kvferry.core.config import ClusterInfo
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.server import run_gateway
from kvferry.receipts.ledger import LedgerConfig
from tests.support.gateway import (
    MODEL_NAME,
    find_free_port,
    get_model_directory,
    get_tokenizer,
    make_chat_tools,
    make_function_spec,
)
from tests.support.redis_server import RedisServer
from tests.support.scripted_worker import ScriptedWorker, run_scripted_cluster

PROMPT_TOKENS, STREAMS, STREAM_TOKENS, STEP_S, REQUESTS, CONCURRENCY = 16384, 100, 300, 0.02, 400, 8
NUM_BURST_REQUESTS = 5000
WORDS = {w[1:]: i for w, i in sorted(get_tokenizer().get_vocab().items()) if w[0] == "Ġ" and w[1:].isalpha()}
WORDS = {word: token for word, token in WORDS.items() if word.isascii() and len(word) > 2}
Json = dict[str, Any]
SendRequest = Callable[[list[Json], list[Json], int], Awaitable[int]]  # Returns the number of text deltas.


def generate_text(tokens: int, rng: random.Random, words: tuple[str, ...] = tuple(WORDS)) -> str:
    return " ".join(rng.choices(words, k=tokens))


def build_shared_prompt(workload: str) -> tuple[list[Json], list[Json]]:
    """Return the messages and function specs that all requests of `workload` share."""
    rng = random.Random(0)
    if workload == "system":
        return [{"role": "system", "content": generate_text(PROMPT_TOKENS, rng)}], []
    if workload == "history":
        roles = ["user", "assistant"] * 64
        return [{"role": role, "content": generate_text(PROMPT_TOKENS // 128 - 5, rng)} for role in roles], []
    fields = {f"field_{i}": {"type": "string", "description": generate_text(48, rng)} for i in range(5)}
    return [], [
        make_function_spec(f"tool_{i}", **fields) | {"description": generate_text(48, rng)} for i in range(40)
    ]


async def send_http_request(
    http: aiohttp.ClientSession, path: str, messages: list[Json], functions: list[Json], tokens: int
) -> int:
    if path == "/v1/responses":
        tools = [{"type": "function", **function} for function in functions]
        body = {"input": messages, "tools": tools, "max_output_tokens": tokens, "store": False}
        delta_marker = b"event: response.output_text.delta"
    elif path == "/v1/messages":
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
        body, delta_marker = {"messages": messages, "tools": tools, "max_tokens": tokens}, b'"text_delta"'
    else:
        body = {"messages": messages, "tools": make_chat_tools(*functions), "max_tokens": tokens}
        delta_marker = b'"delta":{"content"'
    async with http.post(path, json=body | {"stream": True}, raise_for_status=True) as response:
        return (await response.read()).count(delta_marker)


async def send_grpc_request(
    rpc: client.AsyncClient, messages: list[Json], functions: list[Json], tokens: int
) -> int:
    turns = [getattr(client, message["role"])(message["content"]) for message in messages]
    tools = [
        client.Tool(name=f["name"], description=f["description"], parameters_json=json.dumps(f["parameters"]))
        for f in functions
    ]
    async with rpc.stream(turns, tools=tools, max_tokens=tokens) as stream:
        return sum([bool(delta.content) async for delta in stream])


async def measure_burst(send_request: SendRequest, worker: ScriptedWorker, gateway: psutil.Process) -> str:
    worker.step_s, initial_rss = 0, gateway.memory_info().rss
    worker.step_gate.clear()
    short_prompt = [{"role": "user", "content": "Ahoy"}]
    calls = [asyncio.ensure_future(send_request(short_prompt, [], 4)) for _ in range(NUM_BURST_REQUESTS)]
    while len(worker.running) + sum(call.done() for call in calls) < NUM_BURST_REQUESTS:
        await asyncio.sleep(0.1)
    memory_mb, start = (gateway.memory_info().rss - initial_rss) / 1e6, time.perf_counter()
    for _ in range(100):
        await asyncio.wait_for(asyncio.gather(send_request(short_prompt, [], 4), return_exceptions=True), 10)
    rejection_ms = (time.perf_counter() - start) * 10
    worker.step_gate.set()
    results = await asyncio.gather(*calls, return_exceptions=True)
    outcomes = Counter("served" if isinstance(r, int) else str(getattr(r, "status", r)) for r in results)
    return f"{dict(outcomes)}, {memory_mb:.0f} MB, {rejection_ms:.1f} ms per further rejection"


async def measure_workload(
    workload: str, send_request: SendRequest, worker: ScriptedWorker, gateway: psutil.Process
) -> str:
    def get_cpu_s() -> float:
        return sum(gateway.cpu_times()[:2])

    if workload == "crowd":
        return await measure_burst(send_request, worker, gateway)
    if workload == "streams":
        worker.step_s = STEP_S
        start = get_cpu_s()
        short_prompt = [{"role": "user", "content": "Ahoy"}]
        deltas = sum(
            await asyncio.gather(*(send_request(short_prompt, [], STREAM_TOKENS) for _ in range(STREAMS)))
        )
        # Tokens coalesce when the gateway falls behind, which is cheaper, so this counts deltas.
        rate, tokens_per_delta = deltas / (get_cpu_s() - start), STREAMS * STREAM_TOKENS / deltas
        return f"{rate:8,.0f} deltas/s   ({tokens_per_delta:.2f} tokens in each)"

    worker.step_s = 0
    (messages, functions), rng = build_shared_prompt(workload), random.Random()

    async def run_client(num_requests: int) -> None:
        for _ in range(num_requests):
            assert await send_request(
                [*messages, {"role": "user", "content": generate_text(256, rng)}], functions, 4
            )

    await run_client(2)
    start = get_cpu_s()
    await asyncio.gather(*(run_client(REQUESTS // CONCURRENCY) for _ in range(CONCURRENCY)))
    rate = REQUESTS / (get_cpu_s() - start)
    return f"{rate:8,.0f} requests/s ({len(worker.requests[-1].tokens) // 4:,} prompt tokens)"


def serve_gateway(config: GatewayConfig, info: ClusterInfo, ready: Any) -> None:
    run_gateway(config, lambda: info, ready.set)


async def main(workloads: list[str], apis: list[str], redis_url: str, metrics_dir: str) -> None:
    reply = list(WORDS.values())[:STREAM_TOKENS]
    config = GatewayConfig(
        model_name=MODEL_NAME,
        model_path=get_model_directory().name,
        port=find_free_port(),
        grpc_port=find_free_port(),
        metrics_dir=metrics_dir,
        ledger=LedgerConfig(directory=f"{metrics_dir}/ledger"),
    )
    async with run_scripted_cluster(lambda _: reply, redis_url=redis_url) as (info, (worker,)):
        context = multiprocessing.get_context("spawn")
        ready = context.Event()
        process = context.Process(target=serve_gateway, args=(config, info, ready), daemon=True)
        process.start()
        if not await asyncio.to_thread(ready.wait, 60):
            raise SystemExit("The gateway did not start.")
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(f"http://127.0.0.1:{config.port}", connector=connector) as http,
            client.AsyncClient(f"127.0.0.1:{config.grpc_port}") as rpc,
        ):
            for workload in workloads:
                for api in apis:
                    send_request = (
                        partial(send_grpc_request, rpc)
                        if api == "grpc"
                        else partial(send_http_request, http, f"/v1/{api}")
                    )
                    result = await measure_workload(
                        workload, send_request, worker, psutil.Process(process.pid)
                    )
                    print(f"{workload:8} {api:17} {result}", flush=True)
                    worker.requests.clear()
        process.terminate()
        await asyncio.to_thread(process.join, 10)
        process.kill()


if __name__ == "__main__":
    all_workloads = ["streams", "system", "tools", "history", "crowd"]
    all_apis = ["chat/completions", "responses", "messages", "grpc"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=all_workloads)
    parser.add_argument("--api", nargs="+", choices=all_apis, default=all_apis)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(all_workloads):
        parser.error(f"there is no workload {min(unknown)}")
    with RedisServer() as redis, tempfile.TemporaryDirectory() as directory:
        uvloop.run(main(args.workloads, args.api, redis.url, directory))
