"""Runs one task through a graph."""

import asyncio
import re
import time
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from kvferry.client.agents.graph import PLACEHOLDER, PREVIOUS, Agent, Graph
from kvferry.client.aio import AsyncClient
from kvferry.client.requests import ChatOptions, assistant, system, user
from kvferry.v1.chat_pb2 import ChatResponse, Message, Segment


@dataclass(frozen=True)
class Call:
    """One agent's turn. `messages` and `options` are the request as it was sent."""

    agent: str
    round: int  # Zero-based. The decision agent runs in an extra round.
    messages: list[Message]
    options: ChatOptions
    response: ChatResponse
    first_token_s: float

    @property
    def text(self) -> str:
        return self.response.choices[0].message.content

    @property
    def segment(self) -> Segment:
        """This call's answer as a segment. The server caches it only if the request used segments."""
        if self.options["segments"] or self.options.get("segment_reuse") is not None:
            return Segment(response_id=self.response.id)
        return Segment(text=self.text)


@dataclass(frozen=True)
class Run:
    calls: list[Call]  # Ordered by round, then by the graph's agents.

    @property
    def answer(self) -> str:
        return self.calls[-1].text


async def run(
    client: AsyncClient,
    graph: Graph,
    task: str | Mapping[str, str],
    *,
    timeout: float | None = None,
    **options: Unpack[ChatOptions],
) -> Run:
    """Run `task`, the question or a mapping of template fields. An agent starts once its inputs finish.

    `options` are defaults that an agent's own override; `segment_reuse=SegmentReuse()` enables reuse.
    `timeout` applies to each call. The first failure cancels the other calls and is raised.
    """
    fields = {"question": task} if isinstance(task, str) else task
    task_segments = {name: Segment(text=text) for name, text in fields.items()}
    turns: dict[tuple[int, str], asyncio.Future[Call]] = {}

    async def run_agent(agent: Agent, round_index: int) -> Call:
        inputs = {}
        for name in graph.inputs(agent):
            is_previous_round = name.endswith(PREVIOUS) or agent is graph.decision
            if round_index >= is_previous_round:
                inputs[name] = (
                    await turns[round_index - is_previous_round, name.removesuffix(PREVIOUS)]
                ).segment
        messages, segments = _build_prompt(agent, task_segments, inputs)
        call_options = options | agent.options | ChatOptions(segments=segments)
        start_time, first_token_s = time.perf_counter(), 0.0
        async with client.stream(messages, timeout=timeout, **call_options) as stream:
            async for _ in stream:
                first_token_s = first_token_s or time.perf_counter() - start_time
        call = Call(agent.name, round_index, messages, call_options, stream.response(), first_token_s)
        turns[round_index, agent.name].set_result(call)
        return call

    order = [(agent, round_index) for round_index in range(graph.rounds) for agent in graph.agents]
    order += [(graph.decision, graph.rounds)] if graph.decision else []
    turns |= {(round_index, agent.name): asyncio.Future() for agent, round_index in order}
    return Run(await together(run_agent(agent, round_index) for agent, round_index in order))


async def together[T](jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `jobs` in a task group, and raise the first exception instead of an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _build_prompt(
    agent: Agent, task_segments: dict[str, Segment], inputs: dict[str, Segment]
) -> tuple[list[Message], dict[str, Segment]]:
    """Return the messages and segments. Inputs become segments, so they are never parsed as templates."""
    available_segments, segments = task_segments | inputs, {}
    literal_text = "".join([agent.role, *(text for example in agent.examples for text in example)])

    def replace_placeholder(match: re.Match[str]) -> str:
        if (name := match[1]) not in available_segments:
            if name.endswith(PREVIOUS):
                return ""
            raise ValueError(f"The template of `{agent.name}` reads `{name}`, which the task does not have.")
        unique_name = name
        while unique_name in segments or "{{" + unique_name + "}}" in literal_text:
            unique_name += "_"
        segments[unique_name] = available_segments[name]
        return "{{" + unique_name + "}}"

    inputs_template = "".join(f"\n\n{_format_heading(name)}:\n{{{{{name}}}}}" for name in inputs)
    messages = [system(agent.role)] if agent.role else []
    messages += (
        message for question, reply in agent.examples for message in (user(question), assistant(reply))
    )
    return [
        *messages,
        user(PLACEHOLDER.sub(replace_placeholder, agent.template.replace("{{inputs}}", inputs_template))),
    ], segments


def _format_heading(name: str) -> str:
    agent = name.removesuffix(PREVIOUS)
    return f"{agent} says" if agent == name else f"{agent} said before"
