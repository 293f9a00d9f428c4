"""Rewrites of a conversation, for templates that would reject, drop or move a part of it.

Each keeps all text with its provenance, and moves nothing to an earlier turn, so that a growing
conversation keeps its prefix. The user documentation of chat templates lists them.
"""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvferry.chat.parser import THINK_END, THINK_START
from kvferry.chat.provenance import get_spans, track_text, track_value, trust_text
from kvferry.chat.request import Message, Tool, ToolCall

SYSTEM_ROLES = ("system", "developer")

_LINE_BREAK, _BLANK_LINE = trust_text("\n"), trust_text("\n\n")
_CALL_START, _CALL_END = trust_text("<tool_call>\n"), trust_text("\n</tool_call>")
_RESULT_START, _RESULT_END = trust_text("<tool_response>\n"), trust_text("\n</tool_response>")
_TOOLS_START = trust_text("You can call these tools:\n<tools>\n")
_TOOLS_END = trust_text(
    "\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{"name": "the tool\'s name", "arguments": {"an argument": "its value"}}\n</tool_call>\n'
    "Its result will come back inside <tool_response></tool_response> tags."
)


class ChatHistory(Struct, frozen=True):
    """The conversation that is passed to a template."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    has_empty_fields: bool = False  # absent tools and reasoning are passed as [] and ""


Rewrite = Callable[[ChatHistory], ChatHistory]


def rename_developer_role(history: ChatHistory) -> ChatHistory:
    messages = [replace(m, role="system") if m.role == "developer" else m for m in history.messages]
    return replace(history, messages=messages)


def merge_leading_system_messages(history: ChatHistory) -> ChatHistory:
    messages = history.messages
    count = count_leading_system_messages(messages)
    return (
        replace(history, messages=[_join_messages(messages[:count]), *messages[count:]]) if count else history
    )


def inline_later_system_messages(history: ChatHistory) -> ChatHistory:
    """Merge each into the preceding user or tool message, or else into the following user message."""
    count = count_leading_system_messages(history.messages)
    turns = [[message] for message in history.messages[:count]]
    precedes_user = False
    for message in history.messages[count:]:
        if message.role not in SYSTEM_ROLES:
            if precedes_user and message.role == "user":
                turns[-1].append(message)
            else:
                turns.append([message])
            precedes_user = False
        elif turns[-1][0].role == "assistant":
            turns.append([replace(message, role="user")])
            precedes_user = True
        else:  # a user turn of its own could make the template drop earlier reasoning
            turns[-1].append(message)
    return replace(history, messages=list(map(_join_messages, turns)))


def split_parallel_calls(history: ChatHistory) -> ChatHistory:
    """Create one assistant message per call. The first keeps the text and the reasoning."""
    messages: list[Message] = []
    for message in history.messages:
        calls = message.tool_calls
        messages.append(replace(message, tool_calls=calls[:1]) if len(calls) > 1 else message)
        messages += [Message(role="assistant", tool_calls=(call,)) for call in calls[1:]]
    return replace(history, messages=messages)


def split_text_from_calls(history: ChatHistory) -> ChatHistory:
    messages: list[Message] = []
    for message in history.messages:
        if message.tool_calls and has_answer_text(message):
            messages += (
                replace(message, tool_calls=()),
                Message(role="assistant", tool_calls=message.tool_calls),
            )
        else:
            messages.append(message)
    return replace(history, messages=messages)


def write_tools_as_text(history: ChatHistory) -> ChatHistory:
    """Put tools, calls and results into the messages' text, in the Hermes format."""
    messages: list[Message] = []
    for is_result, group in groupby(history.messages, lambda message: message.role == "tool"):
        if is_result:
            results = [_RESULT_START + message.content + _RESULT_END for message in group]
            messages.append(Message(role="user", content=_LINE_BREAK.join(results)))
        else:
            messages += [_write_calls(message) if message.tool_calls else message for message in group]
    if history.tools:
        listing = [_write_json(get_function_data(tool), tool.name) for tool in history.tools]
        description = Message(role="system", content=_TOOLS_START + _LINE_BREAK.join(listing) + _TOOLS_END)
        end = count_leading_system_messages(messages)
        start = max(end - 1, 0)
        messages[start:end] = [_join_messages([*messages[start:end], description])]
    return replace(history, messages=messages, tools=())


def inline_leading_system_messages(history: ChatHistory) -> ChatHistory:
    messages = history.messages
    if not (count := count_leading_system_messages(messages)):
        return history
    count += count < len(messages) and messages[count].role == "user"
    return replace(
        history, messages=[replace(_join_messages(messages[:count]), role="user"), *messages[count:]]
    )


def merge_consecutive_messages(history: ChatHistory) -> ChatHistory:
    """Join adjacent messages of one role, except tool results and what follows a call."""
    turns: list[list[Message]] = []
    for message in history.messages:
        if turns and turns[-1][-1].role == message.role != "tool" and not turns[-1][-1].tool_calls:
            turns[-1].append(message)
        else:
            turns.append([message])
    return replace(history, messages=list(map(_join_messages, turns)))


def insert_first_user_message(history: ChatHistory) -> ChatHistory:
    messages = history.messages
    count = count_leading_system_messages(messages)
    if count < len(messages) and messages[count].role == "user":
        return history
    return replace(history, messages=[*messages[:count], Message(role="user"), *messages[count:]])


def define_empty_fields(history: ChatHistory) -> ChatHistory:
    return replace(history, has_empty_fields=True)


def write_transcript(history: ChatHistory) -> ChatHistory:
    """Merge all messages, for a template that renders only one. Apply `write_tools_as_text` first."""
    if len(history.messages) == 1 and history.messages[0].role == "user":
        return history
    lines = [trust_text(f"{message.role.title()}: ") + message.content for message in history.messages]
    return replace(history, messages=[Message(role="user", content=_BLANK_LINE.join(lines))])


# In the order of application.
REWRITES: tuple[Rewrite, ...] = (
    rename_developer_role,
    merge_leading_system_messages,
    inline_later_system_messages,
    split_text_from_calls,
    split_parallel_calls,
    write_tools_as_text,
    inline_leading_system_messages,
    merge_consecutive_messages,
    insert_first_user_message,
    define_empty_fields,
    write_transcript,
)


def count_leading_system_messages(messages: Sequence[Message]) -> int:
    return next((i for i, message in enumerate(messages) if message.role not in SYSTEM_ROLES), len(messages))


def has_answer_text(message: Message) -> bool:
    """Return whether the prompt must include `message.content`. A template may drop pure reasoning."""
    text = str.strip(message.content)
    return text != "" and not (
        message.role == "assistant" and text.startswith(THINK_START) and text.endswith(THINK_END)
    )


def parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Return the arguments as an object. Invalid JSON is wrapped, so that it fails no later turn."""
    try:
        value = msgspec.json.decode(call.arguments.strip() or "{}", type=dict | str | None)
        # Some clients encode the arguments twice.
        return msgspec.json.decode(value, type=dict) if isinstance(value, str) else value or {}
    except (ValueError, RecursionError):
        return {"invalid_arguments": call.arguments}


def get_function_data(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    function["parameters"] = tool.parameters or {"type": "object", "properties": {}}
    return function


def _join_messages(messages: Sequence[Message]) -> Message:
    """Return one message with the role of the first of `messages` and the calls of the last."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content=_BLANK_LINE.join(message.content for message in messages if message.content),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning) or None,
        tool_calls=messages[-1].tool_calls,
    )


def _write_calls(message: Message) -> Message:
    pieces = [message.content] if message.content else []
    for call in message.tool_calls:
        text = _write_json({"name": call.name, "arguments": parse_arguments(call)}, call.name)
        pieces.append(_CALL_START + text + _CALL_END)
    return replace(message, content=_LINE_BREAK.join(pieces), tool_calls=())


def _write_json(value: dict[str, Any], name: str) -> str:
    """Return `value` as JSON text attributed to the source of `name`."""
    # Templates drop an assistant's text up to a "</think>". The escaped form is equal JSON.
    text = json.dumps(value, ensure_ascii=False).replace("</think>", "<\\/think>")
    (source,) = get_spans(track_value(name))[1]
    return track_text(text, source)
