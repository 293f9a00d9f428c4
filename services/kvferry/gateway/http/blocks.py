"""Groups a response into content blocks (reasoning, text, tool calls) for Responses and Messages."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal

from kvferry.chat.events import (
    ChatEvent,
    FinishEvent,
    ReasoningDelta,
    TextDelta,
    TokensEvent,
    ToolCallDelta,
    ToolCallStart,
    UsageEvent,
)
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.call import JsonObject, encode_named_event


@dataclass
class OutputBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCallStart | None = None
    pieces: list[str] = field(default_factory=list)


class BlockWriter(ABC):
    """Splits one choice's events into blocks. A subclass emits its API's events for each transition.

    A non-streaming response runs the same code and discards the events, so the two cannot differ.
    """

    def __init__(self, generation: Generation, streaming: bool) -> None:
        self.generation = generation
        self._is_streaming = streaming
        self._pending_events: list[bytes] = []
        self._block: OutputBlock | None = None
        self._num_blocks = 0

    async def stream_events(self) -> AsyncGenerator[bytes, None]:
        has_started = False
        async for batch in self.generation:
            if not has_started:
                has_started = True
                self.begin_response()
            for event in batch:
                if isinstance(event, UsageEvent):
                    await self.end_response(self._finish, event)
                else:
                    self.handle_event(event)
            if self._pending_events:
                yield self.flush()

    async def run(self) -> None:
        async for _ in self.stream_events():
            pass

    def send(self, event: JsonObject) -> None:
        if self._is_streaming:
            self._pending_events.append(encode_named_event(event))

    def flush(self) -> bytes:
        data = b"".join(self._pending_events)
        self._pending_events.clear()
        return data

    def handle_event(self, event: ChatEvent) -> None:
        block = self._block
        match event:
            case TextDelta() | ReasoningDelta():
                kind: Literal["text", "reasoning"] = "text" if isinstance(event, TextDelta) else "reasoning"
                if block is None or block.kind != kind:
                    block = self._switch_block(OutputBlock(kind, self._num_blocks))
            case ToolCallDelta():
                assert block and block.call and block.call.index == event.index
            case ToolCallStart():
                self._switch_block(OutputBlock("call", self._num_blocks, event))
                return
            case FinishEvent():
                self._finish = event
                if block:
                    self.close_block(block, complete=event.reason != "length")
                return
            case TokensEvent() | UsageEvent():
                return
        block.pieces.append(event.text)
        self.extend_block(block, event.text)

    def _switch_block(self, block: OutputBlock) -> OutputBlock:
        if self._block:
            self.close_block(self._block, complete=True)
        self._block = block
        self._num_blocks += 1
        self.open_block(block)
        return block

    @abstractmethod
    def begin_response(self) -> None: ...

    @abstractmethod
    def open_block(self, block: OutputBlock) -> None: ...

    @abstractmethod
    def extend_block(self, block: OutputBlock, text: str) -> None: ...

    @abstractmethod
    def close_block(self, block: OutputBlock, complete: bool) -> None: ...

    @abstractmethod
    async def end_response(self, finish: FinishEvent, usage: UsageEvent) -> None: ...
