"""Compare the TTFT of the last of five agents with segment reuse and with a prefix-cached dense prefill.

    kvferry serve YARDSTICK_MODEL --load-format dummy --prefill 0
    python -m benchmarks.segment_latency

Each agent reads the question and all earlier answers. Random weights only measure cost, so the thresholds
reject every match while the pools fill, and accept every match afterwards. Matching still runs.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import time
from typing import Any

import aiohttp

from kvferry.bench.text import WORDS, generate_filler_text
from kvferry.client import AsyncClient, ChatOptions, Sampling, Segment, SegmentReuse, system, user
from kvferry.client.agents import Agent, Run, full, run
from kvferry.client.agents.running import together
from kvferry.core.math_utils import ceil_div

REJECT_ALL, ACCEPT_ALL = SegmentReuse(max_distance=0), SegmentReuse(max_distance=2, max_entropy=1)
POOL_ANCHORS = 20
_CONCURRENCY = 10  # The number of concurrent tasks.


async def measure_ttft(
    client: AsyncClient, http: aiohttp.ClientSession, args: argparse.Namespace
) -> dict[str, Any]:
    def make_text(tokens: int) -> str:
        return generate_filler_text(secrets.token_hex(8), tokens)

    async with http.post("/tokenize", json={"prompt": " " + " ".join(WORDS)}) as reply:
        words = (await reply.json())["tokens"]
    # Without the bias, random weights would sample control tokens and invalid UTF-8.
    sampling = Sampling(temperature=1, logit_bias=dict.fromkeys(words, 100))
    one_word = Sampling(temperature=1, logit_bias={words[0]: 100})  # For the last answer, which is unused.
    common = ChatOptions(cache_salt=secrets.token_hex(8), sampling=sampling, max_tokens=args.answer)
    agents = [Agent(f"agent{number}", make_text(args.role)) for number in range(1, 5)]
    last_role = system(make_text(args.role))

    async def run_earlier_agents(reuse: SegmentReuse) -> Run:
        return await run(client, full(agents), make_text(args.question), segment_reuse=reuse, **common)

    async def run_last_agent(result: Run, reuse: SegmentReuse | None) -> tuple[float, str]:
        segments = {"question": result.calls[0].options["segments"]["question"]}
        segments |= {call.agent: Segment(response_id=call.response.id) for call in result.calls}
        turn = user("".join(f"{name}:\n{{{{{name}}}}}\n\n" for name in segments))
        options = common | ChatOptions(
            segments=segments, segment_reuse=reuse, max_tokens=2, sampling=one_word
        )
        started, first_token_s = time.perf_counter(), 0.0
        async with client.stream([last_role, turn], **options) as stream:
            async for _ in stream:
                first_token_s = first_token_s or time.perf_counter() - started
        return first_token_s * 1e3, stream.response().id

    for _ in range(POOL_ANCHORS // _CONCURRENCY):
        for result in await together(run_earlier_agents(REJECT_ALL) for _ in range(_CONCURRENCY)):
            await run_last_agent(result, REJECT_ALL)
    reuse_ms, dense_ms = [], []
    for _ in range(ceil_div(args.trials, _CONCURRENCY)):
        for result in await together(run_earlier_agents(ACCEPT_ALL) for _ in range(_CONCURRENCY)):
            (reused, reused_id), (dense, dense_id) = (
                await run_last_agent(result, ACCEPT_ALL),
                await run_last_agent(result, None),
            )
            receipt, baseline = await client.receipt(reused_id), await client.receipt(dense_id)
            outcomes = [(segment.outcome, segment.base) for segment in receipt.segments]
            if outcomes != [("reused", "cached")] + [("reused", "decoded")] * len(agents):
                raise SystemExit(f"The last agent did not reuse every segment:\n{receipt.segments}")
            reuse_ms.append(reused)
            dense_ms.append(dense)
    async with http.get("/v1/cluster") as reply:
        workers = (await reply.json())["workers"]
    return {
        "reuse_ms": round(statistics.median(reuse_ms), 1),
        "dense_ms": round(statistics.median(dense_ms), 1),
        "speed_up": round(statistics.median(dense_ms) / statistics.median(reuse_ms), 2),
        "slowest_reuse_ms": round(max(reuse_ms), 1),
        "segment_tokens": [segment.tokens for segment in receipt.segments],
        "anchors_blended": [len(segment.anchors) for segment in receipt.segments],
        "dense_cached_tokens": baseline.cached_tokens,
        "anchor_gib": round(sum(worker["anchor_bytes"] for worker in workers) / 2**30, 3),
    }


async def main(args: argparse.Namespace) -> None:
    async with AsyncClient(args.address) as client, aiohttp.ClientSession(args.url) as http:
        print(json.dumps(await measure_ttft(client, http, args)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--address", default="127.0.0.1:8001", help="of gRPC")
    for flag, default in (("--question", 1024), ("--role", 512), ("--answer", 512)):
        parser.add_argument(flag, type=int, default=default, help="tokens")
    parser.add_argument("--trials", type=int, default=10)
    asyncio.run(main(parser.parse_args()))
