"""The envelope that chat completions and text completions share."""

from kvferry.chat.events import UsageEvent
from kvferry.core.errors import RequestError
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.call import JsonObject, encode_data_event
from kvferry.gateway.http.errors import format_openai_error

DONE_EVENT = b"data: [DONE]\n\n"


def build_envelope(generation: Generation, object_type: str) -> JsonObject:
    return {
        "id": generation.id,
        "object": object_type,
        "created": generation.created,
        "model": generation.model,
    }


def format_usage(usage: UsageEvent) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def get_running_usage(generation: Generation, is_requested: bool) -> JsonObject:
    """Return a chunk's `usage` field for `continuous_usage_stats`: the response's cumulative usage."""
    return {"usage": format_usage(generation.get_usage())} if is_requested else {}


def encode_final_events(envelope: JsonObject, usage: UsageEvent, include_usage: bool) -> bytes:
    return (
        encode_data_event(envelope | {"choices": [], "usage": format_usage(usage)}) + DONE_EVENT
        if include_usage
        else DONE_EVENT
    )


def encode_error_event(error: RequestError) -> bytes:
    return encode_data_event(format_openai_error(error)) + DONE_EVENT
