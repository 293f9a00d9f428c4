"""Formats chat events as a response object and its stream events."""

import time

from msgspec import Struct

from kvferry.chat.events import ChatEvent, FinishEvent, TokensEvent, UsageEvent
from kvferry.core.errors import RequestError
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.blocks import BlockWriter, OutputBlock
from kvferry.gateway.http.call import JsonObject
from kvferry.gateway.http.fields import format_logprobs
from kvferry.gateway.http.items import make_text_part
from kvferry.gateway.http.responses.history import ResponseHistory, make_output_item_id
from kvferry.gateway.http.responses.tools import ToolSet
from kvferry.gateway.limits import decode_json

_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


class _CustomArguments(Struct):
    input: str


def _parse_custom_input(arguments: str) -> str:
    try:
        return decode_json(arguments, _CustomArguments, "a call").input
    except RequestError:  # Truncated by the token limit, which the item's status reports.
        return ""


def _format_usage(usage: UsageEvent) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponseWriter(BlockWriter):
    def __init__(self, generation: Generation, history: ResponseHistory, tool_set: ToolSet) -> None:
        super().__init__(generation, history.body.stream)
        self._history, self._tool_set = history, tool_set
        self._sequence_number = 0
        self._item: JsonObject = {}  # The item in progress.
        self._item_location: JsonObject = {}  # The fields that identify `_item` in events.
        self._logprobs: list[JsonObject] = []  # The logprobs of the text in `_item`.
        self._new_logprobs: list[JsonObject] = []  # The logprobs of tokens whose text is still pending.
        self.response: JsonObject = {
            "id": generation.id,
            "object": "response",
            "created_at": generation.created,
            "completed_at": None,
            "model": generation.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": history.will_store,
            **history.body.get_echoed_fields(),
        }

    def encode_error_event(self, error: RequestError) -> bytes:
        if not self._sequence_number:
            self.begin_response()
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        self._emit_event("failed", response=self.response)
        return self.flush()

    def handle_event(self, event: ChatEvent) -> None:
        if isinstance(event, TokensEvent):
            self._new_logprobs += format_logprobs(event.logprobs or [])
        else:
            super().handle_event(event)

    def begin_response(self) -> None:
        self._emit_event("created", response=self.response)
        self._emit_event("in_progress", response=self.response)

    def open_block(self, block: OutputBlock) -> None:
        item = self._create_item(block)
        item_id = make_output_item_id(self.generation.id, item["type"], block.index)
        self._item = {"id": item_id, "status": "in_progress", **item}
        self._item_location = {"item_id": item_id, "output_index": block.index}
        self._emit_event("output_item.added", output_index=block.index, item=self._item)
        if not block.call:
            self._item_location["content_index"], self._logprobs = 0, []
            self._emit_event(
                "content_part.added", **self._item_location, part=make_text_part(_PART_TYPES[block.kind], "")
            )

    def extend_block(self, block: OutputBlock, text: str) -> None:
        logprobs, self._new_logprobs = self._new_logprobs, []
        if block.kind == "text":
            self._logprobs += logprobs
            self._emit_event("output_text.delta", **self._item_location, delta=text, logprobs=logprobs)
        elif block.kind == "reasoning":
            self._emit_event("reasoning_text.delta", **self._item_location, delta=text)
        elif self._item["type"] == "function_call":
            self._emit_event("function_call_arguments.delta", **self._item_location, delta=text)

    def close_block(self, block: OutputBlock, complete: bool) -> None:
        item, location, text = self._item, self._item_location, "".join(block.pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_event("function_call_arguments.done", **location, name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = _parse_custom_input(text)
            self._emit_event("custom_tool_call_input.delta", **location, delta=item["input"])
            self._emit_event("custom_tool_call_input.done", **location, input=item["input"])
        else:
            logprobs = {"logprobs": self._logprobs} if block.kind == "text" else {}
            part = make_text_part(_PART_TYPES[block.kind], text) | logprobs
            item["content"] = [part]
            self._emit_event(f"{part['type']}.done", **location, text=text, **logprobs)
            self._emit_event("content_part.done", **location, part=part)
        item["status"] = "completed" if complete else "incomplete"
        self.response["output"].append(item)
        self._emit_event("output_item.done", output_index=block.index, item=item)

    async def end_response(self, finish: FinishEvent, usage: UsageEvent) -> None:
        self.response["usage"] = _format_usage(usage)
        if finish.reason == "length":
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}
        await self._history.save(
            self.response
        )  # Before the last event, as the next request may reference it.
        self._emit_event(self.response["status"], response=self.response)

    def _create_item(self, block: OutputBlock) -> JsonObject:
        if block.call:
            origin = self._tool_set.get_origin(block.call.name)
            kind, payload = (
                ("custom_tool_call", "input") if origin.is_custom else ("function_call", "arguments")
            )
            item = {"type": kind, "call_id": block.call.id, "name": origin.name, payload: ""}
            return item | ({"namespace": origin.namespace} if origin.namespace else {})
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        return {"type": "message", "role": "assistant", "content": []}

    def _emit_event(self, name: str, /, **fields: object) -> None:
        self.send({"type": f"response.{name}", "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1
