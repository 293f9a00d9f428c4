"""Separates the `tool_use` inputs from a Messages body without decoding them."""

from msgspec import Raw, json

_RawObject = dict[str, Raw]
_BlockIndex = tuple[int, int]  # An index into `messages`, and one into that message's `content`.


def extract_tool_inputs(data: bytes) -> tuple[bytes, dict[_BlockIndex, Raw]] | None:
    """Return the body `data` without its `tool_use` inputs, and the inputs as JSON text.

    Return None if `data` is malformed or has no such input.
    """
    tool_inputs: dict[_BlockIndex, Raw] = {}
    try:
        body = json.decode(data.decode("utf-8-sig"), type=_RawObject)
        turns = json.decode(body["messages"], type=list[_RawObject])
        for turn_index, turn in enumerate(turns):
            if not _starts_with(turn.get("content"), b"["):
                continue
            blocks = json.decode(turn["content"], type=list[_RawObject])
            for block_index, block in enumerate(blocks):
                if _starts_with(block.get("input"), b"{") and json.decode(block["type"]) == "tool_use":
                    tool_inputs[turn_index, block_index] = block.pop("input")
            turn["content"] = Raw(json.encode(blocks))
    except (ValueError, KeyError, RecursionError):
        return None
    return (json.encode(body | {"messages": turns}), tool_inputs) if tool_inputs else None


def _starts_with(value: Raw | None, delimiter: bytes) -> bool:
    return value is not None and memoryview(value)[:1] == delimiter
