"""Tokenization of recorded dialogues: one JSON object per line, with OpenAI-style `messages`.

They are written as ChatML with Hermes tool calls, since a small model's own template may drop calls.
"""

import gzip
import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer


class Dialogue(NamedTuple):
    tokens: "array[int]"
    replies: list[range]  # The positions of the assistant's tokens.


def read_dialogues(path: Path, model: Path) -> Iterator[Dialogue]:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        for line in lines:
            tokens, replies = array("i"), []
            for message in json.loads(line)["messages"]:
                tokens.extend(encode(f"<|im_start|>{message['role']}\n"))
                start = len(tokens)
                tokens.extend(encode(f"{_get_message_text(message)}<|im_end|>"))
                if message["role"] == "assistant":
                    replies.append(range(start, len(tokens)))
                tokens.extend(encode("\n"))
            yield Dialogue(tokens, replies)


def _get_message_text(message: dict[str, Any]) -> str:
    parts = [message["content"]] if message.get("content") else []
    for call in message.get("tool_calls") or []:
        function = {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        parts.append(f"<tool_call>\n{json.dumps(function)}\n</tool_call>")
    return "\n".join(parts)
