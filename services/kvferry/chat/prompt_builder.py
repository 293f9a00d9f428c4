"""Renders a request's messages with the fewest rewrites under which the template includes all of them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvferry.chat.effort import EffortMapper
from kvferry.chat.formats import detect_tool_format, hermes
from kvferry.chat.formats.base import ToolFormat
from kvferry.chat.provenance import TrackedText
from kvferry.chat.renderer import ConversationRenderer, IncompletePromptError
from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from kvferry.chat.rewrites import (
    REWRITES,
    ChatHistory,
    Rewrite,
    has_answer_text,
    rename_developer_role,
    write_tools_as_text,
    write_transcript,
)
from kvferry.chat.template import ChatTemplate
from kvferry.core.errors import RequestError

_Outline = tuple[tuple[Any, bool, int], ...]  # each message's role, whether it has text, and its call count
_MAX_OUTLINE_MESSAGES = 64
_MAX_OUTLINE_CALLS = 2
_CACHED_OUTLINES = 1024


class RenderedPrompt(Struct):
    parts: list[str]  # text, control token, text, ..., text
    tool_format: ToolFormat
    rewrites: tuple[Rewrite, ...]


class PromptBuilder:
    """Every prompt is verified: a template cannot drop a message, a call or a tool unnoticed."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._effort_mapper = EffortMapper(template)
        self._native_format = detect_tool_format(template.source)
        self._required_rewrites: list[Rewrite] = []
        if "developer" not in template.constants:  # the template would drop the role, or print it verbatim
            self._required_rewrites.append(rename_developer_role)
        if self._native_format is None:  # the model's calls could not be parsed
            self._required_rewrites.append(write_tools_as_text)
        self._predict_rewrites = lru_cache(_CACHED_OUTLINES)(self._select_rewrites_for_outline)

    def render(self, request: GenerationRequest, messages: Sequence[Message]) -> RenderedPrompt:
        history = ChatHistory(_sort_results([*map(_add_error_prefix, messages)]), request.tools)
        continues = request.continue_final_message
        renderer = ConversationRenderer(self.template, history, self._get_variables(request), continues)
        rewrites = self._predict_rewrites(_get_outline(history.messages), bool(request.tools), continues)
        try:
            prompt = renderer.render_verified(rewrites)
        except RequestError:
            rewrites, prompt = self._select_rewrites(renderer, continues)
        native_format = None if write_tools_as_text in rewrites else self._native_format
        return RenderedPrompt(
            self.template.split_control_tokens(prompt), native_format or hermes.FORMAT, rewrites
        )

    def _get_variables(self, request: GenerationRequest) -> dict[str, Any]:
        overrides = request.chat_template_kwargs
        if reserved := self.template.reserved_names.intersection(overrides):
            raise RequestError(
                f"chat_template_kwargs may not set {min(reserved)}", param="chat_template_kwargs"
            )
        variables: dict[str, Any] = {
            "add_generation_prompt": request.add_generation_prompt and not request.continue_final_message
        }
        if (thinking := resolve_thinking_mode(request)) is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        is_thinking = overrides.get("enable_thinking", thinking) is not False
        return (
            variables | self._effort_mapper.get_variables(request.reasoning_effort, is_thinking) | overrides
        )

    def _select_rewrites_for_outline(
        self, outline: _Outline, has_tools: bool, continues: bool
    ) -> tuple[Rewrite, ...]:
        """Search on a short synthetic history, so that a long conversation is normally rendered once."""
        call = ToolCall("call00001", "name", "{}")
        messages = [
            Message(
                role=role,
                content="text" * has_text,
                tool_calls=(call,) * call_count,
                tool_call_id=call.id if role == "tool" else None,
            )
            for role, has_text, call_count in outline
        ]
        history = ChatHistory(messages, [Tool(name=call.name, description="text")] * has_tools)
        renderer = ConversationRenderer(
            self.template, history, {"add_generation_prompt": not continues}, continues
        )
        try:
            return self._select_rewrites(renderer, continues)[0]
        except RequestError:
            return _sort_rewrites(self._required_rewrites)

    def _select_rewrites(
        self, renderer: ConversationRenderer, continues: bool
    ) -> tuple[tuple[Rewrite, ...], TrackedText]:
        """Add rewrites until the prompt is complete, then remove each one that is not needed."""
        selected = _sort_rewrites(self._required_rewrites)
        errors: list[RequestError] = []
        for rewrite in (None, *REWRITES):
            drops_text = any(isinstance(error, IncompletePromptError) for error in errors)
            if rewrite is write_transcript and (continues or not drops_text):
                continue  # An error that the template raises is reported, not bypassed.
            if rewrite is not None:
                extended = _sort_rewrites([*selected, rewrite])
                if renderer.apply_rewrites(extended) == renderer.apply_rewrites(selected):
                    continue
                selected = extended
            try:
                prompt = renderer.render_verified(selected)
                break
            except RequestError as error:
                errors.append(error)
        else:
            raise errors[0]
        for rewrite in reversed(selected):
            if rewrite not in self._required_rewrites and len(errors) > 1:
                reduced = tuple(other for other in selected if other is not rewrite)
                with suppress(RequestError):
                    selected, prompt = reduced, renderer.render_verified(reduced)
        return selected, prompt


def resolve_thinking_mode(request: GenerationRequest) -> bool | None:
    """Return whether thinking is enabled, or None for the template's default."""
    if request.thinking is None and request.reasoning_effort is not None:
        return request.reasoning_effort != "none"
    return request.thinking


def _sort_rewrites(rewrites: Collection[Rewrite]) -> tuple[Rewrite, ...]:
    return tuple(rewrite for rewrite in REWRITES if rewrite in rewrites)


def _get_outline(messages: Sequence[Message]) -> _Outline:
    """Return the structure of `messages` without repeated turns. Each assistant message starts a turn."""
    turns: list[list[tuple[Any, bool, int]]] = [[]]
    for message in messages:
        if message.role == "assistant":
            turns.append([])
        turns[-1].append(
            (message.role, has_answer_text(message), min(len(message.tool_calls), _MAX_OUTLINE_CALLS))
        )
    outline = [entry for turn in dict.fromkeys(map(tuple, turns[:-1])) for entry in turn] + turns[-1]
    return tuple(outline[:_MAX_OUTLINE_MESSAGES])


def _add_error_prefix(message: Message) -> Message:
    """Mark a failed tool result in its text, as templates have no field for `is_error`."""
    if message.is_error and "error" not in message.content[:32].lower():
        return replace(message, content=f"Error: {message.content}")
    return message


def _sort_results(messages: Sequence[Message]) -> list[Message]:
    """Sort tool results into call order, as templates omit call ids and match results by index."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        results = list(group)
        if is_result and ordered and len(results) > 1:
            indices: dict[str | None, int] = {call.id: i for i, call in enumerate(ordered[-1].tool_calls)}
            if all(result.tool_call_id in indices for result in results):
                results = sorted(results, key=lambda result: indices[result.tool_call_id])
        ordered += results
    return ordered
