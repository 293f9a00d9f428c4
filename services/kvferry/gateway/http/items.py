"""Items of the Responses and Conversations APIs: messages, reasoning, tool calls and tool outputs."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.datastructures import QueryParams

from kvferry.chat.request import Message, ToolCall
from kvferry.core.errors import RequestError
from kvferry.gateway.http.call import JsonObject, encode_json
from kvferry.gateway.http.fields import ContentPart, extract_text, make_unsupported_part_error
from kvferry.gateway.limits import convert_json
from kvferry.gateway.storage.conversations import NewItem, PageQuery

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_MAX_PAGE_SIZE = 100


def qualify_tool_name(namespace: str | None, name: str) -> str:
    """Return the tool name that the model sees. Chat templates have no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Item(Struct):
    """A message, reasoning, a function or custom tool call, a call's output, or an `item_reference`."""

    type: str | None = None
    id: Annotated[str, Meta(max_length=256)] | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (not self.type and not self.role and bool(self.id))

    def to_json(self, param: str) -> JsonObject:
        """Return the item's canonical form, which is stored and listed."""
        kind = self.type or "message"
        if kind not in ID_PREFIXES:
            raise make_unsupported_part_error(kind, param)
        item_id = self.id or _generate_item_id(kind)
        status = "incomplete" if self.status == "incomplete" else "completed"
        return {"type": kind, "id": item_id, "status": status, **self._build_payload(kind, param)}

    def _build_payload(self, kind: str, param: str) -> JsonObject:
        if kind == "message":
            role = _require_field(self.role, param, "role")
            part_type = "output_text" if role == "assistant" else "input_text"
            return {"role": role, "content": _convert_parts(self.content, part_type, f"{param}.content")}
        if kind == "reasoning":
            summary = _convert_parts(self.summary, "summary_text", f"{param}.summary")
            return {
                "summary": summary,
                "content": _convert_parts(self.content, "reasoning_text", f"{param}.content"),
            }
        payload = {"call_id": _require_field(self.call_id, param, "call_id")}
        if kind.endswith("_output"):
            output_type: Any = str | list[ContentPart] | None
            output = convert_json(self.output, output_type, f"`{param}.output`")
            return payload | {"output": extract_text(output, f"{param}.output")}
        payload["name"] = _require_field(self.name, param, "name")
        if self.namespace:
            payload["namespace"] = self.namespace
        if kind == "custom_tool_call":
            return payload | {"input": convert_json(self.input or "", str, f"`{param}.input`")}
        return payload | {"arguments": convert_json(self.arguments or "{}", str, f"`{param}.arguments`")}


def _require_field(value: str | None, param: str, field: str) -> str:
    if not value:
        raise RequestError(f"`{param}` has no `{field}`.", param=f"{param}.{field}")
    return value


def make_text_part(kind: str, text: str) -> JsonObject:
    return {"type": kind, "text": text} | (
        {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    )


def _convert_parts(content: str | list[ContentPart] | None, kind: str, param: str) -> list[JsonObject]:
    parts = [ContentPart(text=content)] if isinstance(content, str) else content or []
    return [make_text_part(kind, extract_text([part], param)) for part in parts]


def _join_text_parts(parts: list[JsonObject]) -> str:
    return "\n".join(part["text"] for part in parts)


def to_messages(items: Iterable[JsonObject]) -> Iterator[Message]:
    """Convert canonical `items` to chat messages, merging those of one assistant turn."""
    turn: list[JsonObject] = []
    for item in items:
        is_output = item["type"].endswith("_output")
        if not is_output and item.get("role", "assistant") == "assistant":
            turn.append(item)
            continue
        if turn:
            yield _build_assistant_message(turn)
            turn = []
        if is_output:
            yield Message(role="tool", content=item["output"], tool_call_id=item["call_id"])
        else:
            yield Message(role=item["role"], content=_join_text_parts(item["content"]))
    if turn:
        yield _build_assistant_message(turn)


def _build_assistant_message(turn: list[JsonObject]) -> Message:
    reasoning_parts = [
        part for item in turn if item["type"] == "reasoning" for part in item["content"] or item["summary"]
    ]
    return Message(
        role="assistant",
        content=_join_text_parts(
            [part for item in turn if item["type"] == "message" for part in item["content"]]
        ),
        reasoning=_join_text_parts(reasoning_parts) or None,
        tool_calls=tuple(_build_tool_call(item) for item in turn if item["type"].endswith("_call")),
    )


def _build_tool_call(item: JsonObject) -> ToolCall:
    arguments = item["arguments"] if "arguments" in item else encode_json({"input": item["input"]}).decode()
    return ToolCall(item["call_id"], qualify_tool_name(item.get("namespace"), item["name"]), arguments)


def format_item_list(items: list[JsonObject], has_more: bool = False) -> JsonObject:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def parse_page_query(parameters: QueryParams) -> PageQuery:
    order, limit = parameters.get("order", "desc"), parameters.get("limit", "20")
    if order not in ("asc", "desc"):
        raise RequestError("`order` must be `asc` or `desc`.", param="order")
    if not (limit.isdecimal() and len(limit) <= 3 and 1 <= int(limit) <= _MAX_PAGE_SIZE):
        raise RequestError(f"`limit` must be from 1 to {_MAX_PAGE_SIZE}.", param="limit")
    return PageQuery(descending=order == "desc", after=parameters.get("after") or None, limit=int(limit))


def _generate_item_id(kind: str) -> str:
    return f"{ID_PREFIXES[kind]}_{secrets.token_hex(16)}"


def add_replacement_ids(items: list[JsonObject]) -> list[NewItem]:
    return [NewItem(item, _generate_item_id(item["type"])) for item in items]


def assign_unique_ids(items: list[JsonObject], previous_items: list[JsonObject]) -> list[JsonObject]:
    """Replace duplicate IDs in `items`. Clients may repeat IDs, but paging and deletion need unique ones."""
    used_ids, unique_items = {item["id"] for item in previous_items}, []
    for item in items:
        if item["id"] in used_ids:
            item = item | {"id": _generate_item_id(item["type"])}
        used_ids.add(item["id"])
        unique_items.append(item)
    return unique_items
