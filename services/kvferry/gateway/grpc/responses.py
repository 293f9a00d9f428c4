"""Converts chat events and aggregated responses to `kvferry.v1` messages."""

from collections.abc import Iterable

from kvferry.chat import events
from kvferry.gateway.aggregation import AggregatedChoice
from kvferry.v1 import chat_pb2 as pb

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def to_chunk(batch: Iterable[events.ChatEvent]) -> pb.StreamChatResponse:
    chunk = pb.StreamChatResponse()
    add_delta = chunk.deltas.add
    for event in batch:
        if isinstance(event, events.TextDelta):
            add_delta(choice=event.choice, content=event.text)
        elif isinstance(event, events.ReasoningDelta):
            add_delta(choice=event.choice, reasoning=event.text)
        elif isinstance(event, events.ToolCallDelta):
            add_delta(
                choice=event.choice, tool_call=pb.ToolCallDelta(index=event.index, arguments_json=event.text)
            )
        elif isinstance(event, events.ToolCallStart):
            add_delta(
                choice=event.choice,
                tool_call=pb.ToolCallDelta(index=event.index, id=event.id, name=event.name),
            )
        elif isinstance(event, events.TokensEvent):
            add_delta(choice=event.choice, tokens=_to_tokens(event.ids, event.logprobs))
        elif isinstance(event, events.FinishEvent):
            add_delta(choice=event.choice, finish=_to_finish(event.reason, event.stop_string))
        else:
            chunk.usage.CopyFrom(to_usage(event))
    return chunk


def to_choice(choice: AggregatedChoice) -> pb.Choice:
    calls = [pb.ToolCall(id=call.id, name=call.name, arguments_json=call.arguments) for call in choice.calls]
    return pb.Choice(
        message=pb.Message(
            role=pb.ROLE_ASSISTANT, content=choice.text, reasoning=choice.reasoning, tool_calls=calls
        ),
        finish=_to_finish(choice.finish_reason, choice.stop_string),
        tokens=_to_tokens(choice.token_ids, choice.logprobs) if choice.token_ids else None,
    )


def to_usage(usage: events.UsageEvent) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        reasoning_tokens=usage.reasoning_tokens,
    )


def _to_finish(reason: str, stop_string: str | None) -> pb.Finish:
    return pb.Finish(reason=_FINISH_REASONS[reason], stop_text=stop_string)


def _to_tokens(ids: list[int], logprobs: list[events.Logprob] | None) -> pb.Tokens:
    return pb.Tokens(ids=ids, logprobs=map(to_logprob, logprobs or ()))


def to_logprob(entry: events.Logprob) -> pb.Logprob:
    return pb.Logprob(
        token_id=entry.token_id, token=entry.token, logprob=entry.logprob, top=map(to_logprob, entry.top)
    )
