"""Formats chat events as an Anthropic message and its stream events."""

import msgspec

from kvferry.chat.events import ChatEvent, FinishEvent, ReasoningDelta, UsageEvent
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.blocks import BlockWriter, OutputBlock
from kvferry.gateway.http.call import JsonObject
from kvferry.gateway.http.messages.request import MessagesRequest
from kvferry.gateway.http.messages.signatures import encode_signature

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_TYPES = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _format_usage(usage: UsageEvent) -> JsonObject:
    """Return Anthropic's usage object, whose `input_tokens` excludes cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _format_block(block: OutputBlock) -> JsonObject:
    text = "".join(block.pieces)
    if block.call:
        try:
            arguments = msgspec.json.decode(text, type=msgspec.Raw)  # Verbatim, as in a stream.
        except (ValueError, RecursionError):  # The arguments are pending, or truncated by `max_tokens`.
            arguments = msgspec.Raw(b"{}")
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, body: MessagesRequest) -> None:
        super().__init__(generation, body.stream)
        self._shows_thinking = body.is_thinking_requested
        self._omits_thinking = body.omits_thinking
        self.message: JsonObject = {
            "id": generation.id,
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def handle_event(self, event: ChatEvent) -> None:
        # Some models always reason. A client that did not request thinking expects text in the first block.
        if self._shows_thinking or not isinstance(event, ReasoningDelta):
            super().handle_event(event)

    def begin_response(self) -> None:
        self.message["usage"] = _format_usage(self.generation.get_usage())
        self.send({"type": "message_start", "message": self.message})

    def open_block(self, block: OutputBlock) -> None:
        self.send(
            {"type": "content_block_start", "index": block.index, "content_block": _format_block(block)}
        )

    def extend_block(self, block: OutputBlock, text: str) -> None:
        if self._omits_thinking and block.kind == "reasoning":
            return
        kind, key = _DELTA_TYPES[block.kind]
        self.send({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def close_block(self, block: OutputBlock, complete: bool) -> None:
        content = _format_block(block)
        if self._omits_thinking and block.kind == "reasoning":
            content |= {"thinking": "", "signature": encode_signature(content["thinking"])}
            delta = {"type": "signature_delta", "signature": content["signature"]}
            self.send({"type": "content_block_delta", "index": block.index, "delta": delta})
        self.message["content"].append(content)
        self.send({"type": "content_block_stop", "index": block.index})

    async def end_response(self, finish: FinishEvent, usage: UsageEvent) -> None:
        is_stop_sequence = finish.reason == "stop" and finish.stop_string is not None
        stop = {
            "stop_reason": "stop_sequence" if is_stop_sequence else _STOP_REASONS[finish.reason],
            "stop_sequence": finish.stop_string if is_stop_sequence else None,
        }
        self.message |= stop | {"usage": _format_usage(usage)}
        self.send({"type": "message_delta", "delta": stop, "usage": self.message["usage"]})
        self.send({"type": "message_stop"})
