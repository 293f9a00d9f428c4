"""Renders a conversation under given rewrites, and verifies that the prompt shows all of it in order."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from kvferry.chat.parser import THINK_END, THINK_START
from kvferry.chat.provenance import (
    CLIENT_SOURCE,
    TrackedText,
    concatenate,
    get_spans,
    track_text,
    track_value,
    trust_text,
)
from kvferry.chat.request import Message, Tool
from kvferry.chat.rewrites import (
    SYSTEM_ROLES,
    ChatHistory,
    Rewrite,
    count_leading_system_messages,
    get_function_data,
    has_answer_text,
    parse_arguments,
)
from kvferry.chat.template import ChatTemplate
from kvferry.core.errors import RequestError

_FIRST_SOURCE = CLIENT_SOURCE + 1  # of the first message; calls and then tools follow the messages
_ROLES = {role: trust_text(role) for role in (*SYSTEM_ROLES, "user", "assistant", "tool")}
_SENTINEL = f"{secrets.randbits(96):030}"  # digits survive case mapping and escaping


class IncompletePromptError(RequestError):
    """The template rendered, but dropped or moved a part of the conversation."""


class ConversationRenderer:
    """Render one request. Every message, call and tool gets a source id, which the prompt must contain."""

    def __init__(
        self,
        template: ChatTemplate,
        history: ChatHistory,
        variables: Mapping[str, Any],
        continues: bool = False,
    ) -> None:
        """If `continues`, the prompt ends with the text of the last message."""
        self._template = template
        self._original = history
        self._variables = variables
        self._continues = continues
        start = _FIRST_SOURCE + len(history.messages)
        name_count = sum(len(message.tool_calls) for message in history.messages) + len(history.tools)
        self._name_sources = range(start, start + name_count)
        self._required_sources = {
            i for i, m in enumerate(history.messages, _FIRST_SOURCE) if has_answer_text(m)
        }
        self._required_sources.update(self._name_sources)
        self._history = self._track_history(())

    def apply_rewrites(self, rewrites: Sequence[Rewrite]) -> ChatHistory:
        return _apply_rewrites(self._history, rewrites)

    def render_verified(self, rewrites: Sequence[Rewrite]) -> TrackedText:
        """Raise `RequestError` on a template error, or `IncompletePromptError` on dropped or moved text."""
        prompt = self._render_history(self.apply_rewrites(rewrites))
        sources = get_spans(prompt)[1]
        if missing := self._required_sources.difference(sources):
            missing = self._confirm_dropped(missing, rewrites, prompt)
        if missing:
            message = f"the chat template drops {self._describe_source(min(missing))}"
            raise IncompletePromptError(message, param="messages")
        if (source := self._find_moved_system_message(sources)) is not None:
            message = f"the chat template moves {self._describe_source(source)} out of its turn"
            raise IncompletePromptError(message, param="messages")
        return prompt

    def _track_history(self, marked_sources: Collection[int]) -> ChatHistory:
        """Return the history with source ids. The text of each of `marked_sources` ends with a sentinel."""

        def track_item(text: str, source: int) -> TrackedText:
            return track_text(text + _get_sentinel(source) if source in marked_sources else text, source)

        messages, name_sources = [], iter(self._name_sources)
        for source, message in enumerate(self._original.messages, _FIRST_SOURCE):
            content, calls = track_item(message.content, source), message.tool_calls
            if message.role == "assistant" and message.content.lstrip().startswith(THINK_START):
                is_continued = self._continues and source + 1 == self._name_sources.start
                content = _trust_reasoning_tags(content, is_continued)
            if calls:
                calls = tuple(replace(call, name=track_item(call.name, next(name_sources))) for call in calls)
            messages.append(replace(message, content=content, tool_calls=calls))
        tools = [
            replace(tool, name=track_item(tool.name, next(name_sources))) for tool in self._original.tools
        ]
        return ChatHistory(messages, tools)

    def _render_history(self, history: ChatHistory) -> TrackedText:
        messages = [_get_message_data(message, history.has_empty_fields) for message in history.messages]
        tools = (
            list(map(_get_tool_data, history.tools)) if history.tools or history.has_empty_fields else None
        )
        if self._continues:
            messages[-1]["content"] += f"{_SENTINEL}end "
        prompt = self._template.render({**self._variables, "messages": messages, "tools": tools})
        if not self._continues:
            return prompt
        if (end := prompt.rfind(f"{_SENTINEL}end")) < 0:
            message = "the chat template drops the final message"
            raise IncompletePromptError(message, param="continue_final_message")
        is_trimmed = not prompt.startswith(f"{_SENTINEL}end ", end)  # as transformers decides it
        return track_value(prompt[:end].rstrip() if is_trimmed else prompt[:end])

    def _confirm_dropped(self, sources: set[int], rewrites: Sequence[Rewrite], prompt: str) -> set[int]:
        """Return the subset of `sources` whose text has no effect on `prompt`.

        A source id is also absent if the text was only reasoning in other tags, or passed through an
        operation without provenance, such as a loop over its characters.
        """
        while sources:
            try:
                marked_prompt = self._render_history(_apply_rewrites(self._track_history(sources), rewrites))
            except RequestError:
                break
            if marked_prompt == prompt:
                break
            shown = {
                int(piece[:8]) for piece in str.split(marked_prompt, _SENTINEL)[1:] if piece[:8].isdigit()
            }
            if sources.isdisjoint(shown):
                # The template also transformed the sentinels, so the change confirms only one source.
                return sources if len(sources) > 1 else set()
            sources = sources - shown
        return sources

    def _find_moved_system_message(self, sources: Sequence[int]) -> int | None:
        """Return the source id of a later system message that is out of order in `sources`."""
        messages = self._original.messages
        start = count_leading_system_messages(messages)
        later_roles = {i: message.role for i, message in enumerate(messages[start:], _FIRST_SOURCE + start)}
        if all(role not in later_roles.values() for role in SYSTEM_ROLES):
            return None
        first_indices = dict(zip(reversed(sources), range(len(sources), 0, -1), strict=True))
        for pair in pairwise(source for source in later_roles if source in first_indices):
            if first_indices[pair[0]] > first_indices[pair[1]]:
                for source in pair:
                    if later_roles[source] in SYSTEM_ROLES:
                        return source
        return None

    def _describe_source(self, source: int) -> str:
        messages = list(enumerate(self._original.messages))
        descriptions = [f"the text of message {index} ({message.role})" for index, message in messages]
        descriptions += [f"a tool call of message {index}" for index, m in messages for _ in m.tool_calls]
        descriptions += [f"the tool {tool.name}" for tool in self._original.tools]
        return descriptions[source - _FIRST_SOURCE]


def _apply_rewrites(history: ChatHistory, rewrites: Sequence[Rewrite]) -> ChatHistory:
    for rewrite in rewrites:
        history = rewrite(history)
    return history


def _get_sentinel(source: int) -> str:
    return f"{_SENTINEL}{source:08}"


def _trust_reasoning_tags(content: TrackedText, is_continued: bool) -> TrackedText:
    """Trust the tags of an assistant message's leading reasoning block, which were control tokens."""
    before, _, rest = content.partition(THINK_START)
    reasoning, end_tag, answer = track_value(rest).partition(THINK_END)
    if not (end_tag or is_continued):
        return content
    return concatenate((before, trust_text(THINK_START), reasoning, trust_text(end_tag), answer))


def _get_message_data(message: Message, has_empty_fields: bool) -> dict[str, Any]:
    data: dict[str, Any] = {"role": _ROLES[message.role], "content": message.content}
    if message.reasoning or (has_empty_fields and message.role == "assistant"):
        data |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning or "")
    if message.tool_calls:
        data["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": parse_arguments(call)},
            }
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        data["tool_call_id"] = message.tool_call_id
    if message.name is not None:
        data["name"] = message.name
    return data


def _get_tool_data(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": get_function_data(tool)}
