"""Helpers that build the parts of a request."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from kvferry.v1 import chat_pb2 as pb


class ChatOptions(TypedDict, total=False):
    """The fields of `kvferry.v1.ChatRequest` other than `messages`. The proto describes each."""

    model: str
    tools: Iterable[pb.Tool]
    tool_choice: pb.ToolChoice | str
    tool_name: str
    parallel_tool_calls: bool
    output_format: pb.OutputFormat
    reasoning: pb.ReasoningOptions
    sampling: pb.Sampling
    max_tokens: int | None
    stop: list[str]
    stop_token_ids: Iterable[int]
    ignore_eos: bool
    n: int
    logprobs: int
    return_token_ids: bool
    continue_final_message: bool
    chat_template_kwargs_json: str
    cache_salt: str
    priority: int
    loop_watchdog: bool
    tool_error_hints: bool
    segments: Mapping[str, pb.Segment]
    segment_reuse: pb.SegmentReuse | None


def chat_request(messages: str | Iterable[pb.Message], options: ChatOptions) -> pb.ChatRequest:
    """Build a `ChatRequest`. If `messages` is a string, it becomes one user message."""
    if isinstance(options.get("stop"), str):  # Protobuf would treat each character as a stop string.
        raise TypeError("stop takes a list of texts")
    return pb.ChatRequest(messages=[user(messages)] if isinstance(messages, str) else messages, **options)


def system(content: str) -> pb.Message:
    return pb.Message(role=pb.ROLE_SYSTEM, content=content)


def user(content: str) -> pb.Message:
    return pb.Message(role=pb.ROLE_USER, content=content)


def assistant(content: str) -> pb.Message:
    return pb.Message(role=pb.ROLE_ASSISTANT, content=content)


def tool_result(call: pb.ToolCall, content: str, *, is_error: bool = False) -> pb.Message:
    return pb.Message(role=pb.ROLE_TOOL, content=content, tool_call_id=call.id, is_error=is_error)


def tool(
    name: str, description: str = "", parameters: Mapping[str, Any] | None = None, *, strict: bool = False
) -> pb.Tool:
    """`parameters` is the JSON Schema of the arguments."""
    schema = "" if parameters is None else json.dumps(parameters)
    return pb.Tool(name=name, description=description, parameters_json=schema, strict=strict)
