"""Optional hints appended to tool results, after a failure or after many calls that wrote nothing.

A hint depends only on the tools and the messages before it, so earlier turns always render the same.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvferry.chat.request import Message, Tool, ToolCall

TOOL_ERROR_HINT = "tool_error_hint"
NOTHING_WRITTEN_HINT = "nothing_written_hint"
_SCANNED_CHARS = 2000  # At each end of a result; the middle of a long result is content, not status.


class _HintRule(NamedTuple):
    trigger: str
    advice: str
    escalated_advice: str
    escalate_after: int = 3  # consecutive failures


_RULES = (
    _HintRule(
        r"EISDIR|[Ii]llegal operation on a directory|Is a directory",
        "That path is a directory. Give the path of a file.",
        "Stop passing directories to this tool. Write the file through the shell.",
    ),
    _HintRule(
        r"(?s)\A(?=.*(ENOENT|No such file))(?=.*\b(read|open))",
        "That file does not exist. Check the path.",
        "Stop guessing paths. List the directory or search for the file.",
    ),
    _HintRule(
        r"old_string|not found in file|not unique|No match found",
        "The text to replace must match exactly once. Read the file again and copy it from there.",
        "Edits keep missing. Write the whole file instead.",
    ),
    _HintRule(
        r"agent type",
        "That agent is not available. Use the other tools directly.",
        "Stop delegating, and do the work with the other tools.",
        escalate_after=2,
    ),
    _HintRule(
        r"ENOENT|No such file or directory",
        "Part of that path is missing. Create the parent directory first.",
        "The path is still missing. Create its directories before anything else.",
    ),
    _HintRule(
        r"command not found|[Ee]xit code 127|: not found",
        "That program is not installed, so running it again will not help.",
        "Stop running it, and tell the user which program is missing.",
        escalate_after=2,
    ),
)
_FALLBACK_RULE = _HintRule(
    r"(?m)\A\s*[Ee]rror\b|^\w*(Error|Exception|error|ERROR|FATAL|fatal):"
    r"|(?<!\b0 )\bfailed\b|Permission denied",
    "The call failed. Read the error, and do not repeat the call unchanged.",
    "Calls keep failing. Try a different approach.",
)
_WRITE_TOOL_PATTERN = re.compile(r"(?i)write|edit|patch|replace|create_?file|insert")  # in a tool's name
_WRITE_COMMAND_PATTERN = re.compile(
    r"\b(apply_patch|sed -i|tee|git (apply|commit)|make|cmake|gcc|tsc|pytest|str_replace"
    r"|(cargo|go|npm|pnpm|yarn) (build|run|test))\b|\s>>?\s*(?!/dev/null)[\w./~]"
)
_NO_WRITE_HINTS = {  # by the number of calls since anything was written
    5: "Several calls have written nothing. If the task needs a change, make it now.",
    9: "Still nothing is written. Stop exploring: make the change, or give your answer.",
}


def add_hints(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[str]]:
    """Return `messages` with hints appended, and the names of the hint types that were added."""
    can_write = any(_WRITE_TOOL_PATTERN.search(tool.name) for tool in tools)
    hinted_messages: list[Message] = []
    hint_names: set[str] = set()
    num_failures = num_calls_without_write = 0
    has_written = False  # Whether the latest assistant message has a write call.
    for message in messages:
        advice = []
        if message.role == "user":
            num_calls_without_write = 0
        elif message.role == "assistant":
            has_written = any(map(_is_write_call, message.tool_calls))
        elif message.role == "tool":
            rule = _find_rule(message)
            num_failures = num_failures + 1 if rule else 0
            num_calls_without_write = 0 if has_written else num_calls_without_write + 1
            if rule:
                advice.append(rule.escalated_advice if num_failures >= rule.escalate_after else rule.advice)
                hint_names.add(TOOL_ERROR_HINT)
            if can_write and num_calls_without_write in _NO_WRITE_HINTS:
                advice.append(_NO_WRITE_HINTS[num_calls_without_write])
                hint_names.add(NOTHING_WRITTEN_HINT)
        if advice:
            message = replace(message, content=f"{message.content}\n\n[Hint: {' '.join(advice)}]")
        hinted_messages.append(message)
    return hinted_messages, sorted(hint_names)


def _is_write_call(call: ToolCall) -> bool:
    return bool(
        _WRITE_TOOL_PATTERN.search(call.name)
        or _WRITE_COMMAND_PATTERN.search(call.arguments, 0, _SCANNED_CHARS)
    )


def _find_rule(result: Message) -> _HintRule | None:
    text = result.content
    if len(text) > 2 * _SCANNED_CHARS:
        text = f"{text[:_SCANNED_CHARS]}\n{text[-_SCANNED_CHARS:]}"
    matches = (rule for rule in (*_RULES, _FALLBACK_RULE) if re.search(rule.trigger, text))
    return next(matches, _FALLBACK_RULE if result.is_error else None)
