"""The Python client of the gRPC API. Requests and replies are the messages of `kvferry.v1`."""

from kvferry.client.aio import AsyncClient, AsyncStream
from kvferry.client.blocking import Client, Stream
from kvferry.client.errors import CallError
from kvferry.client.requests import ChatOptions, assistant, system, tool, tool_result, user
from kvferry.v1.chat_pb2 import (
    Alternatives,
    ChatResponse,
    Delta,
    FinishReason,
    Message,
    OutputFormat,
    ReasoningOptions,
    Sampling,
    Segment,
    SegmentReuse,
    Tool,
    ToolCall,
    ToolChoice,
)

__all__ = [
    "Alternatives",
    "AsyncClient",
    "AsyncStream",
    "CallError",
    "ChatOptions",
    "ChatResponse",
    "Client",
    "Delta",
    "FinishReason",
    "Message",
    "OutputFormat",
    "ReasoningOptions",
    "Sampling",
    "Segment",
    "SegmentReuse",
    "Stream",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "assistant",
    "system",
    "tool",
    "tool_result",
    "user",
]
