"""The event stream that all APIs share. A non-streaming response aggregates these events."""

from typing import Literal

from msgspec import Struct

LOWEST_LOGPROB = -9999.0  # JSON cannot represent infinity.


class TextDelta(Struct, gc=False):
    choice: int
    text: str


class ReasoningDelta(Struct, gc=False):
    choice: int
    text: str


class ToolCallStart(Struct):
    choice: int
    index: int
    id: str
    name: str


class ToolCallDelta(Struct):
    """A fragment of a call's JSON arguments."""

    choice: int
    index: int
    text: str


class Logprob(Struct):
    token_id: int
    token: bytes
    logprob: float
    top: list["Logprob"] = []
    text_offset: int = 0  # The offset of a generated token in a raw completion's text.


class TokensEvent(Struct):
    """The token ids of the following events, if the request asked for ids or logprobs."""

    choice: int
    ids: list[int]
    logprobs: list[Logprob] | None = None


class FinishEvent(Struct):
    """The last event of a choice."""

    choice: int
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None


class UsageEvent(Struct):
    """The last event of a request."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0


ChatEvent = (
    TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta | TokensEvent | FinishEvent | UsageEvent
)
