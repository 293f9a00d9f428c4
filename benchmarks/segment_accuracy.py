"""Compare the accuracy of dense prefill, position-shifted segments and anchor-corrected segments.

    kvferry serve HuggingFaceTB/SmolLM2-360M-Instruct --prefill 0
    python -m benchmarks.segment_accuracy

Three agents each extract one fact from a sentence. A fourth reads their answers and writes a record, which
is correct if it has all three in order. Seed 1 was used for tuning; the default seed was not.
"""

import argparse
import asyncio
import json
import math
import statistics
from collections import Counter
from random import Random

from kvferry.client import AsyncClient, ChatOptions, Sampling, SegmentReuse
from kvferry.client.agents import Agent, Call, Graph, Score, Task, evaluate
from kvferry.client.agents.running import together
from kvferry.v1.chat_pb2 import Logprob

NAMES = """Tom Anna Mark Lucy Paul Emma John Sara Peter Kate David Mary Sam Nina Jack Rose Henry Alice George
Laura Frank Helen Oscar Julia Simon Clara Victor Grace Martin Diana Daniel Olivia Adam Linda Eric Susan"""
CITIES = """Paris London Rome Berlin Madrid Tokyo Dublin Vienna Boston Sydney Cairo Chicago Toronto Moscow
Athens Lisbon Seattle Denver Miami Munich Prague Milan Houston Beijing Dallas Geneva Amsterdam Atlanta"""
THINGS = """car hat lamp book chair clock coat bike phone table ring kite guitar camera piano mirror jacket
laptop sofa watch carpet boat desk bag radio drum tent shirt basket helmet pillow ladder"""
SENTENCES = [
    "{name} bought a {thing} in {city}.",
    "In {city}, {name} found a cheap {thing}.",
    "A {thing} was sent to {name} in {city}.",
    "{name} carried a {thing} through {city}.",
    "{name} painted an old {thing} in {city}.",
    "While visiting {city}, {name} lost a {thing}.",
    "The {thing} that {name} ordered has arrived in {city}.",
    "A shop in {city} repaired a {thing} for {name}.",
]
EXAMPLES = [
    ("Maria left her umbrella in Glasgow.", "Maria", "Glasgow", "umbrella"),
    ("A store in Phoenix sold Robert a hammer.", "Robert", "Phoenix", "hammer"),
    ("The bottle was taken to Delhi by Karen.", "Karen", "Delhi", "bottle"),
    ("James rented a truck in Detroit.", "James", "Detroit", "truck"),
]
FORM = "Person:\n{}\nCity:\n{}\nItem:\n{}"
GRAPH = Graph(
    [
        Agent(name, f"Name the {name} in the sentence. One word.", examples=[(e[0], e[i]) for e in EXAMPLES])
        for i, name in enumerate(("person", "city", "item"), 1)
    ],
    decision=Agent(
        "clerk",
        "Write the record on one line.",
        FORM.format("{{person}}", "{{city}}", "{{item}}"),
        examples=[(FORM.format(*e[1:]), ", ".join(e[1:])) for e in EXAMPLES],
    ),
)
OPTIONS = ChatOptions(max_tokens=8, sampling=Sampling(temperature=0), logprobs=20)


def make_tasks(seed: int, count: int) -> list[Task]:
    rng, tasks = Random(seed), []
    for _ in range(count):
        name, city, thing = (rng.choice(words.split()) for words in (NAMES, CITIES, THINGS))
        sentence = rng.choice(SENTENCES).format(name=name, city=city, thing=thing)
        tasks.append(Task({"question": sentence}, f"{name}, {city}, {thing}"))
    return tasks


def compute_kl_divergence(dense: Logprob, other: Logprob) -> float:
    """Return a lower bound of KL(dense, other), in which tokens not listed by both are merged into one."""
    other_probabilities = {entry.token_id: math.exp(entry.logprob) for entry in other.top}
    pairs = [
        (math.exp(e.logprob), other_probabilities[e.token_id])
        for e in dense.top
        if e.token_id in other_probabilities
    ]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return sum(p * math.log(p / max(q, 1e-9)) for p, q in pairs if p > 0)


class DivergenceMeter:
    """Compares calls with dense calls of the same prompt, up to their first different token."""

    def __init__(self, client: AsyncClient, dense: Score, concurrency: int) -> None:
        self._client = client
        self._semaphore = asyncio.Semaphore(concurrency)
        self._answers: dict[str, tuple[int, ...]] = {}
        self._record_answers(dense)
        self._dense = {self._get_prompt_key(call): call.response for run in dense.runs for call in run.calls}

    async def compute(self, score: Score) -> dict[str, list[float]]:
        """Return the per-token divergences of each call whose KV was estimated, by response id."""
        self._record_answers(score)
        estimated = {"reused", "shifted"}
        calls = [
            call
            for run in score.runs
            for call in run.calls
            if estimated & {segment.outcome for segment in score.receipts[call.response.id].segments}
        ]
        return dict(await together(map(self._compare, calls)))

    def _record_answers(self, score: Score) -> None:
        for run in score.runs:
            self._answers |= {c.response.id: tuple(c.response.choices[0].tokens.ids) for c in run.calls}

    def _get_prompt_key(self, call: Call) -> tuple[object, ...]:
        segments = call.options["segments"].values()
        return call.agent, *(self._answers.get(each.response_id, each.text) for each in segments)

    async def _compare(self, call: Call) -> tuple[str, list[float]]:
        actual_logprobs = call.response.choices[0].tokens.logprobs
        if (dense := self._dense.get(self._get_prompt_key(call))) is None:
            exact = call.options | ChatOptions(segment_reuse=None, max_tokens=len(actual_logprobs))
            async with self._semaphore:
                dense = await self._client.chat(call.messages, **exact)
        values = []
        for expected, actual in zip(dense.choices[0].tokens.logprobs, actual_logprobs, strict=False):
            values.append(compute_kl_divergence(expected, actual))
            if expected.token_id != actual.token_id:
                break
        return call.response.id, values


async def main(address: str, seed: int, count: int, concurrency: int) -> None:
    tasks, modes = make_tasks(seed, count), {"dense": None, "anchors": SegmentReuse()}
    async with AsyncClient(address) as client:
        for name, reuse in (modes | {"shift": SegmentReuse(mode="shift")}).items():
            scores = await evaluate(
                client, GRAPH, tasks, modes={name: reuse}, concurrency=concurrency, **OPTIONS
            )
            score = scores[name]
            if reuse is None:
                divergences = DivergenceMeter(client, score, concurrency)
            values = [value for call in (await divergences.compute(score)).values() for value in call]
            fallback_reasons = Counter(
                s.doubt for receipt in score.receipts.values() for s in receipt.segments if s.doubt
            )
            row = {
                "mode": name,
                "accuracy": score.accuracy,
                "reuse_rate": score.reuse_rate,
                "computed_share": round(score.computed_share, 3),
                "kl_per_token": round(statistics.fmean(values or [0]), 4),
                "doubts": fallback_reasons,
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--address", default="127.0.0.1:8001")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--concurrency", type=int, default=4)
    args = parser.parse_args()
    asyncio.run(main(args.address, args.seed, args.tasks, args.concurrency))
