"""Splits the model's output into reasoning, text and tool calls. It must match `grammar.py`."""

from functools import cached_property
from typing import Literal

from msgspec import Struct

from kvferry.chat.event_buffer import EventBuffer
from kvferry.chat.formats.base import CallableTools, ToolFormat
from kvferry.chat.request import Tool
from kvferry.chat.scanner import EndOfOutput, OutputScanner, Parse, TextCallback

THINK_START, THINK_END = "<think>", "</think>"
REASONING_SEPARATOR = "\n\n"  # Between the reasoning and an exact answer.
ThinkingState = Literal["off", "optional", "open"]  # The state at the end of the prompt.


class OutputShape(Struct, frozen=True, kw_only=True, dict=True):
    """The parts that a request's output may contain."""

    thinking: ThinkingState = "off"
    tool_format: ToolFormat | None = None  # None if tool calls are disabled.
    tools: dict[str, Tool] = {}
    single_call: bool = False
    calls_precede_text: bool = False  # A call must come first, as a formatted answer may quote its tag.
    is_exact: bool = False  # Leading newlines of the answer may be part of its format.

    @cached_property
    def callable_tools(self) -> CallableTools:
        return CallableTools(self.tools.values())


class _NewlineTrimmer:
    """Buffer trailing newlines, which are only a separator if a tag follows."""

    def __init__(self, emit: TextCallback) -> None:
        self._emit = emit
        self._num_pending_newlines = 0

    def __call__(self, text: str) -> None:
        if body := text.rstrip("\n"):
            self._emit("\n" * self._num_pending_newlines + body)
            self._num_pending_newlines = 0
        self._num_pending_newlines += len(text) - len(body)

    def flush(self) -> None:
        self._emit("\n" * self._num_pending_newlines)


def parse_reply(scanner: OutputScanner, buffer: EventBuffer, shape: OutputShape) -> Parse[None]:
    """Parse into `buffer`. Return or raise `EndOfOutput` when the output has ended or must end."""
    if shape.thinking == "open" or (
        shape.thinking == "optional" and (yield from _consume_opening_tag(scanner, THINK_START))
    ):
        buffer.in_reasoning = True
        yield from scanner.skip_characters("\n")
        yield from scanner.stream_until(THINK_END, _NewlineTrimmer(buffer.add_reasoning))
        buffer.in_reasoning = False
        yield from (
            scanner.consume_literal(REASONING_SEPARATOR) if shape.is_exact else scanner.skip_characters("\n")
        )
    if (tool_format := shape.tool_format) is None:
        return (yield from scanner.stream_remaining(buffer.add_text))
    while True:
        if not (yield from _consume_opening_tag(scanner, *tool_format.openers)):
            if buffer.num_calls:  # Text after a call ends the turn.
                return
            if tool_format.calls_precede_text or shape.calls_precede_text:
                return (yield from scanner.stream_remaining(buffer.add_text))
            trimmer = _NewlineTrimmer(buffer.add_text)
            try:
                yield from scanner.stream_until(tool_format.openers[0], trimmer)
            except EndOfOutput:
                return trimmer.flush()
        yield from tool_format.parse_call(scanner, buffer, shape.callable_tools)
        if shape.single_call and buffer.num_calls:
            yield from scanner.skip_characters()
            return


def _consume_opening_tag(scanner: OutputScanner, *tags: str) -> Parse[bool]:
    """Consume one of `tags` and the whitespace before it, or nothing."""
    space = yield from scanner.skip_characters()
    for tag in tags:
        if (yield from scanner.consume_literal(tag)):
            return True
    scanner.text = space + scanner.text
    return False
