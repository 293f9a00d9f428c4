"""One tenant's TTFT and TPOT while another floods a running server.

    kvferry serve MODEL --api-key flood-key --api-key victim-key
    python benchmarks/fairness.py http://127.0.0.1:8000 flood-key victim-key

Prints one JSON line per scenario, in wall-clock time. The first two are the baselines: an idle server, and
the victim as one of a full batch of ordinary requests. Needs only aiohttp and the standard library.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp

type Json = dict[str, Any]

MAX_CHOICES = 128
PROMPT_TOKENS = 256  # of the victim's requests, and of ordinary ones
OUTPUT_TOKENS = 32  # of the victim's requests
FLOOD_OUTPUT_TOKENS = 4096
RAMP_UP_S = 1.0
AMBIGUOUS_GRAMMAR = 'start: e "§"\ne: e e | /[a-z ]/'
LONG_REGEX = "[ab]c{40000}"


@dataclass
class Flood:
    """Each client sends a request as soon as its previous one has ended."""

    client_count: int
    build_body: Callable[[], bytes]


class Benchmark:
    def __init__(self, session: aiohttp.ClientSession, options: argparse.Namespace, model: Json) -> None:
        self._session, self._options, self._model = session, options, model
        self._rng = random.Random()

    def build_floods(self, vocab_size: int) -> dict[str, Flood]:
        window, slot_count = self._model["max_model_len"], self._options.max_num_seqs
        output_tokens = min(FLOOD_OUTPUT_TOKENS, window - PROMPT_TOKENS)
        long_output_tokens = window // 64  # Earlier prompts still decode while later ones are computed.

        def create_builder(prompt_tokens: int = PROMPT_TOKENS, **fields: Any) -> Callable[[], bytes]:
            """The body is encoded once. A unique `cache_salt` keeps requests from sharing KV."""
            body = self._build_request(prompt_tokens, **{"max_tokens": output_tokens} | fields)
            tail = json.dumps(body).encode().removeprefix(b"{")
            return lambda: b'{"cache_salt": "%d", ' % self._rng.getrandbits(63) + tail

        def create_grammar_flood(**constraint: str) -> Flood:
            return Flood(2, create_builder(n=MAX_CHOICES, structured_outputs=constraint, ignore_eos=False))

        # The replies to a flood are not streamed, which keeps this process free to time the victim.
        bias = dict.fromkeys(map(str, range(vocab_size)), 1)
        return {
            "idle": Flood(0, bytes),
            "full_batch": Flood(slot_count - 1, create_builder()),
            "many_choices": Flood(4, create_builder(n=MAX_CHOICES)),
            "long_prompts": Flood(
                16, create_builder(window - long_output_tokens, max_tokens=long_output_tokens)
            ),
            "logit_bias": Flood(3, create_builder(n=MAX_CHOICES, logit_bias=bias)),
            "ambiguous_grammar": create_grammar_flood(grammar=AMBIGUOUS_GRAMMAR),
            "long_regex": create_grammar_flood(regex=LONG_REGEX),
        }

    async def find_vocab_size(self) -> int:
        """Bisect for the lowest token id that the server refuses."""
        low, high = 1, 1 << 20
        while low < high:
            middle = (low + high) // 2
            body = self._build_request(1, max_tokens=1, logit_bias={str(middle): 1})
            async with self._post(self._options.victim_key, json.dumps(body).encode()) as response:
                await response.read()
                low, high = (middle + 1, high) if response.status == 200 else (low, middle)
        return low

    async def run_scenario(self, name: str, flood: Flood) -> Json:
        statuses: Counter[int] = Counter()
        clients = [asyncio.create_task(self._run_client(flood, statuses)) for _ in range(flood.client_count)]
        arrivals: list[list[tuple[float, int]]] = []
        duration_s = self._options.seconds
        try:
            if name == "full_batch":  # Wait until its prompts have been computed.
                await asyncio.sleep(RAMP_UP_S)
                await self._measure_request(self._options.flood_key, [])
            elif not clients:
                duration_s /= 4
            deadline = time.monotonic() + duration_s
            with suppress(TimeoutError):
                async with asyncio.timeout(duration_s + self._options.timeout):
                    # The first request overlaps the arrival of the flood, so there are at least two.
                    while time.monotonic() < deadline or len(arrivals) < 2:
                        arrivals.append([])
                        await self._measure_request(self._options.victim_key, arrivals[-1])
                        # A random pause varies the point in a step at which a request arrives.
                        await asyncio.sleep(self._rng.uniform(0, 0.1))
        finally:
            for client in clients:
                client.cancel()
            results = await asyncio.gather(*clients, return_exceptions=True)
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise error
        await self._measure_request(self._options.victim_key, [])  # The server has seen the aborts by now.
        return {"scenario": name, **summarize_arrivals(arrivals), "flood_statuses": statuses}

    async def _run_client(self, flood: Flood, statuses: Counter[int]) -> None:
        while True:
            async with self._post(self._options.flood_key, flood.build_body()) as response:
                await response.read()
                statuses[response.status] += 1
            if response.status != 200:
                await asyncio.sleep(0.1)

    async def _measure_request(self, key: str, arrivals: list[tuple[float, int]]) -> None:
        """Append the seconds since the request was sent, and the token count, of each chunk with tokens."""
        body = self._build_request(
            PROMPT_TOKENS, max_tokens=OUTPUT_TOKENS, stream=True, return_token_ids=True
        )
        sent_at = time.monotonic()
        async with self._post(key, json.dumps(body).encode()) as response:
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"]["message"])
                    if count := sum(len(choice.get("token_ids") or ()) for choice in chunk["choices"]):
                        arrivals.append((time.monotonic() - sent_at, count))

    def _build_request(self, prompt_tokens: int, **fields: Any) -> Json:
        prompt = self._rng.choices(range(10, 256), k=prompt_tokens)
        return {"model": self._model["id"], "prompt": prompt, "temperature": 1, "ignore_eos": True} | fields

    def _post(self, key: str, body: bytes) -> Any:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return self._session.post("/v1/completions", data=body, headers=headers)


def summarize_arrivals(requests: list[list[tuple[float, int]]]) -> Json:
    """A request that timed out counts in `unfinished`, and with the tokens that it did receive."""
    series = {
        "ttft_ms": [arrivals[0][0] for arrivals in requests if arrivals],
        "tpot_ms": [
            (arrivals[-1][0] - arrivals[0][0]) / sum(count for _, count in arrivals[1:])
            for arrivals in requests
            if len(arrivals) > 1
        ],
        "itl_ms": [
            later - earlier for arrivals in requests for (earlier, _), (later, _) in pairwise(arrivals)
        ],
    }
    unfinished_count = sum(sum(count for _, count in arrivals) < OUTPUT_TOKENS for arrivals in requests)
    summary: Json = {"requests": len(requests), "unfinished": unfinished_count}
    for name, seconds in series.items():
        summary[f"{name}_median"] = round(1e3 * median(seconds), 1) if seconds else None
        summary[f"{name}_max"] = round(1e3 * max(seconds), 1) if seconds else None
    return summary


async def run_benchmark(options: argparse.Namespace) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(options.url, connector=connector, timeout=timeout) as session:
        headers = {"Authorization": f"Bearer {options.victim_key}"}
        async with session.get("/v1/models", headers=headers, raise_for_status=True) as response:
            benchmark = Benchmark(session, options, (await response.json())["data"][0])
        baselines: Json = {}
        for name, flood in benchmark.build_floods(await benchmark.find_vocab_size()).items():
            if options.only and name not in ("idle", "full_batch", *options.only):
                continue
            result = await benchmark.run_scenario(name, flood)
            print(json.dumps(result | baselines), flush=True)
            if name == "idle":
                baselines["idle_ttft_ms"] = result["ttft_ms_median"]
            if name in ("idle", "full_batch"):
                baselines[f"{name}_tpot_ms"] = result["tpot_ms_median"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("flood_key")
    parser.add_argument("victim_key")
    parser.add_argument("--max-num-seqs", type=int, default=256, help="the server's, over its decode workers")
    parser.add_argument(
        "--seconds", type=float, default=5, help="to send the victim's requests, per scenario"
    )
    parser.add_argument("--timeout", type=float, default=3, help="seconds more for the last one to finish")
    parser.add_argument("--only", nargs="+", metavar="SCENARIO", help="floods to run after the baselines")
    asyncio.run(run_benchmark(parser.parse_args()))


if __name__ == "__main__":
    main()
