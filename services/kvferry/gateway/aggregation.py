"""Aggregates an event stream into a non-streaming response."""

from collections import defaultdict
from collections.abc import AsyncIterable

from msgspec import Struct

from kvferry.chat.events import (
    ChatEvent,
    FinishEvent,
    Logprob,
    ReasoningDelta,
    TextDelta,
    TokensEvent,
    ToolCallDelta,
    ToolCallStart,
    UsageEvent,
)
from kvferry.chat.request import ToolCall


class AggregatedChoice(Struct, kw_only=True):
    text: str
    reasoning: str
    calls: list[ToolCall]
    token_ids: list[int]  # Empty unless the request sets `return_token_ids` or `logprobs`.
    logprobs: list[Logprob]
    finish_reason: str
    stop_string: str | None


class AggregatedResponse(Struct):
    choices: list[AggregatedChoice]
    usage: UsageEvent


def _aggregate_choice(events: list[ChatEvent]) -> AggregatedChoice:
    finish = events[-1]
    assert isinstance(finish, FinishEvent)
    arguments = defaultdict(list)
    for event in events:
        if isinstance(event, ToolCallDelta):
            arguments[event.index].append(event.text)
    tokens = [event for event in events if isinstance(event, TokensEvent)]
    return AggregatedChoice(
        text="".join(event.text for event in events if isinstance(event, TextDelta)),
        reasoning="".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        calls=[
            ToolCall(event.id, event.name, "".join(arguments[event.index]))
            for event in events
            if isinstance(event, ToolCallStart)
        ],
        token_ids=[token_id for event in tokens for token_id in event.ids],
        logprobs=[logprob for event in tokens for logprob in event.logprobs or ()],
        finish_reason=finish.reason,
        stop_string=finish.stop_string,
    )


async def aggregate_events(batches: AsyncIterable[list[ChatEvent]]) -> AggregatedResponse:
    """Consume all `batches` and group their events by choice."""
    choices: defaultdict[int, list[ChatEvent]] = defaultdict(list)
    async for events in batches:
        for event in events:
            if isinstance(event, UsageEvent):
                usage = event
            else:
                choices[event.choice].append(event)
    return AggregatedResponse([_aggregate_choice(choices[index]) for index in sorted(choices)], usage)
