"""Formats chat events as a chat completion or as its streamed chunks."""

from collections.abc import AsyncGenerator

from kvferry.chat.events import (
    FinishEvent,
    ReasoningDelta,
    TextDelta,
    TokensEvent,
    ToolCallDelta,
    ToolCallStart,
    UsageEvent,
)
from kvferry.gateway.aggregation import AggregatedChoice, AggregatedResponse
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.call import JsonObject, encode_data_event, encode_json
from kvferry.gateway.http.chat.request import ChatCompletionRequest
from kvferry.gateway.http.choices import build_envelope, encode_final_events, format_usage, get_running_usage
from kvferry.gateway.http.fields import format_logprobs


def _format_tool_call(call_id: str, name: str, arguments: str) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _format_reasoning(text: str) -> JsonObject:
    return {"reasoning_content": text, "reasoning": text}  # Clients read either field name.


def _get_token_fields(body: ChatCompletionRequest, tokens: TokensEvent) -> JsonObject:
    fields: JsonObject = {"token_ids": tokens.ids} if body.return_token_ids else {}
    if body.logprobs:
        fields["logprobs"] = {"content": format_logprobs(tokens.logprobs or []), "refusal": None}
    return fields


def _get_prompt_fields(body: ChatCompletionRequest, generation: Generation) -> JsonObject:
    return {"prompt_token_ids": generation.prompt_tokens.tolist()} if body.return_token_ids else {}


def _format_choice(index: int, choice: AggregatedChoice, body: ChatCompletionRequest) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message |= _format_reasoning(choice.reasoning)
    if choice.calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [
            _format_tool_call(call.id, call.name, call.arguments) for call in choice.calls
        ]
    fields = {"index": index, "message": message, "logprobs": None, "finish_reason": choice.finish_reason}
    return fields | _get_token_fields(body, TokensEvent(index, choice.token_ids, choice.logprobs))


def build_chat_completion(
    generation: Generation, reply: AggregatedResponse, body: ChatCompletionRequest
) -> JsonObject:
    return build_envelope(generation, "chat.completion") | {
        "choices": [_format_choice(index, choice, body) for index, choice in enumerate(reply.choices)],
        "usage": format_usage(reply.usage),
        **_get_prompt_fields(body, generation),
    }


def _format_delta(
    event: TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta | FinishEvent,
) -> JsonObject:
    match event:
        case TextDelta():
            return {"content": event.text}
        case ReasoningDelta():
            return _format_reasoning(event.text)
        case ToolCallStart():
            return {"tool_calls": [{"index": event.index, **_format_tool_call(event.id, event.name, "")}]}
        case ToolCallDelta():
            return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
        case FinishEvent():
            return {}


async def stream_chat_chunks(
    generation: Generation, body: ChatCompletionRequest
) -> AsyncGenerator[bytes, None]:
    envelope = build_envelope(generation, "chat.completion.chunk")
    # Only the choice differs between chunks, so the rest is encoded once.
    prefix = b"data: " + encode_json(envelope)[:-1] + b',"choices":['
    suffix, continuous_usage = b"]}\n\n", body.continuous_usage
    role = {"role": "assistant", "content": ""}
    initial_usage = get_running_usage(generation, continuous_usage)
    buffer = [
        encode_data_event(
            envelope
            | {"choices": [{"index": index, "delta": role, "finish_reason": None}]}
            | (_get_prompt_fields(body, generation) if index == 0 else {})
            | initial_usage
        )
        for index in range(body.n)
    ]
    async for events in generation:
        if continuous_usage:
            suffix = b'],"usage":%b}\n\n' % encode_json(format_usage(generation.get_usage()))
        choice: JsonObject | None = None  # Buffers token fields until their delta arrives.
        for event in events:
            if isinstance(event, UsageEvent):
                buffer.append(encode_final_events(envelope, event, body.include_usage))
            elif isinstance(event, TokensEvent):
                choice = {"index": event.choice, "delta": {}, "finish_reason": None}
                choice |= _get_token_fields(body, event)
            else:
                choice = choice or {"index": event.choice}
                choice["delta"] = _format_delta(event)
                choice["finish_reason"] = event.reason if isinstance(event, FinishEvent) else None
                buffer += prefix, encode_json(choice), suffix
                choice = None
        if choice:
            buffer += prefix, encode_json(choice), suffix
        yield b"".join(buffer)
        buffer.clear()
