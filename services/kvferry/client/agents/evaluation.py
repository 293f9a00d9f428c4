"""Evaluates a graph on a set of tasks, with and without segment reuse."""

import asyncio
import json
import re
import secrets
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Unpack

from kvferry.client.agents.graph import Graph
from kvferry.client.agents.running import Run, run, together
from kvferry.client.aio import AsyncClient
from kvferry.client.requests import ChatOptions
from kvferry.v1.chat_pb2 import SegmentReuse
from kvferry.v1.receipts_pb2 import Receipt


@dataclass(frozen=True)
class Task:
    fields: Mapping[str, str]  # The values of template placeholders.
    answer: str


@dataclass(frozen=True)
class Score:
    accuracy: float
    reuse_rate: float  # The fraction of calls with a reused or shifted segment.
    computed_share: float  # The fraction of prompt tokens whose KV was neither cached nor approximated.
    first_token_s: float  # The median TTFT over all calls.
    runs: list[Run] = field(repr=False)
    receipts: dict[str, Receipt] = field(repr=False)  # Keyed by response ID.


def read_tasks(path: str | PathLike[str]) -> list[Task]:
    """Read JSON Lines. Each object has an `answer`, and the `question` or other template fields."""
    tasks = []
    with open(path, encoding="utf-8-sig") as lines:
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_int=str, parse_float=str)
            except ValueError as error:
                raise ValueError(f"{path}, line {line_number}: not JSON: {error}") from None
            if not isinstance(record, dict) or not isinstance(answer := record.pop("answer", None), str):
                raise ValueError(f"{path}, line {line_number}: needs an `answer` that is a text or a number")
            tasks.append(Task({name: text for name, text in record.items() if isinstance(text, str)}, answer))
    return tasks


def equals(reply: str, answer: str) -> bool:
    """Return whether both texts have the same words and numbers, ignoring case and punctuation."""
    return _normalize_words(reply) == _normalize_words(answer)


def contains(reply: str, answer: str) -> bool:
    """Return whether any substring of `reply` matches `answer` under the rules of `equals`."""
    return _normalize_words(answer) in _normalize_words(reply)


async def evaluate(
    client: AsyncClient,
    graph: Graph,
    tasks: Sequence[Task] | str | PathLike[str],
    *,
    modes: Mapping[str, SegmentReuse | None] | None = None,
    is_correct: Callable[[str, str], bool] = contains,
    concurrency: int = 1,
    **options: Unpack[ChatOptions],
) -> dict[str, Score]:
    """Return a score for each of `modes`, which default to "dense" and "reuse".

    Each mode has its own cache salt, so it starts without anchors or another mode's cached KV.
    """
    tasks = read_tasks(tasks) if isinstance(tasks, str | PathLike) else tasks
    if not tasks or concurrency < 1:
        raise ValueError("An evaluation needs at least one task, and a concurrency of at least 1.")
    required_fields = graph.fields
    for task_number, task in enumerate(tasks, 1):  # Validates all tasks before the first one runs.
        if missing := required_fields - task.fields.keys():
            raise ValueError(f"Task {task_number} has no text for `{min(missing)}`, which a template reads.")
    scores = {}
    for name, reuse in (modes or {"dense": None, "reuse": SegmentReuse()}).items():
        salt = options.get("cache_salt", "") + secrets.token_hex(8)
        mode_options = options | ChatOptions(segment_reuse=reuse, cache_salt=salt)
        scores[name] = await _score_graph(
            client, graph, tasks, is_correct, asyncio.Semaphore(concurrency), mode_options
        )
    return scores


async def _score_graph(
    client: AsyncClient,
    graph: Graph,
    tasks: Sequence[Task],
    is_correct: Callable[[str, str], bool],
    semaphore: asyncio.Semaphore,
    options: ChatOptions,
) -> Score:
    receipts: dict[str, Receipt] = {}

    async def run_task(task: Task) -> Run:
        async with semaphore:
            result = await run(client, graph, task.fields, **options)
            for call in result.calls:
                receipts[call.response.id] = await client.receipt(call.response.id)
        return result

    runs = await together(map(run_task, tasks))
    calls = [call for result in runs for call in result.calls]
    usage = [call.response.usage for call in calls]
    return Score(
        accuracy=statistics.fmean(is_correct(r.answer, t.answer) for r, t in zip(runs, tasks, strict=True)),
        reuse_rate=statistics.fmean(
            any(segment.outcome in ("reused", "shifted") for segment in receipt.segments)
            for receipt in receipts.values()
        ),
        computed_share=1 - sum(u.cached_tokens for u in usage) / sum(u.prompt_tokens for u in usage),
        first_token_s=statistics.median(call.first_token_s for call in calls),
        runs=runs,
        receipts=receipts,
    )


def _normalize_words(text: str) -> str:
    """Return the words of `text` between single spaces. A number keeps its sign and decimals."""
    return " " + " ".join(re.findall(r"(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|\w+", text.casefold())) + " "
