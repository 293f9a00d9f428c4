"""The body of a Responses request, and its conversion to a `GenerationRequest`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from kvferry.chat.request import GenerationRequest, Message
from kvferry.core.errors import RequestError
from kvferry.gateway.http.call import JsonObject
from kvferry.gateway.http.fields import (
    OPENAI_HINTS,
    GenerationBody,
    MaxTokens,
    Metadata,
    describe_range,
    parse_openai_format,
)
from kvferry.gateway.http.items import Item, to_messages
from kvferry.gateway.http.responses.tools import ToolChoice, ToolSet
from kvferry.gateway.limits import convert_json


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextConfig(Struct):
    """`verbosity` is ignored: only OpenAI's models are trained on it, but coding agents always send it."""

    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    """Reasoning is returned in full, as `reasoning_text`. There are no summaries."""

    effort: str | None = None


class CacheOptions(Struct):
    """`prewarm` only caches the prompt. The other options are ignored."""

    prewarm: bool | None = None


class ConversationId(Struct):
    id: str


class ResponsesRequest(GenerationBody, kw_only=True):
    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | ConversationId | None = None
    store: Annotated[bool | None, Meta(description="Unset: stored if the server has Redis.")] = None
    metadata: Metadata = {}
    tools: Annotated[list[JsonObject], Meta(description="`function`, `custom` or `namespace` tools.")] = []
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: MaxTokens = None
    include: Annotated[list[str], Meta(description="`message.output_text.logprobs` adds logprobs.")] = []
    top_logprobs: Annotated[int | None, describe_range("logprobs", "Alternatives for each token.")] = None
    prompt_cache_options: CacheOptions | None = None

    # `max_tool_calls` limits hosted tools only.
    ignored_fields = OPENAI_HINTS | {"stream_options", "client_metadata", "max_tool_calls"}
    neutral_values = {"background": (False,), "truncation": ("disabled",), "context_management": ([],)}

    def __post_init__(self) -> None:
        if self.conversation and self.previous_response_id:
            raise RequestError(
                "Send `conversation` or `previous_response_id`, not both.", param="conversation"
            )

    @property
    def conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, ConversationId) else self.conversation

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def to_request(self, items: list[JsonObject], tool_set: ToolSet) -> GenerationRequest:
        """Build the request from `items`, which are the history followed by the new input."""
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        if not (system or items):
            raise RequestError("`input` must not be empty.", param="input")
        choice, text_format = self.tool_choice, self._get_text_format()
        needs_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.build_base_request(
            parse_openai_format(text_format.type, text_format.schema, "text.format"),
            messages=(*system, *to_messages(items)),
            **tool_set.get_request_fields(
                choice if isinstance(choice, str) else convert_json(choice, ToolChoice, "`tool_choice`")
            ),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            max_tokens=self.max_output_tokens,
            prewarm=bool(self.prompt_cache_options and self.prompt_cache_options.prewarm),
            logprobs=(self.top_logprobs or 0) if needs_logprobs else None,
        )

    def get_echoed_fields(self) -> JsonObject:
        """Return the request fields that the response object echoes."""
        return {name: getattr(self, name) for name in _ECHOED_FIELDS} | {
            "conversation": {"id": self.conversation_id} if self.conversation_id else None,
            "reasoning": {"effort": self.reasoning.effort if self.reasoning else None, "summary": None},
            "text": {"format": to_builtins(self._get_text_format())},
            "background": False,
            "truncation": "disabled",
        }

    def _get_text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")


_ECHOED_FIELDS = (
    *("instructions", "previous_response_id", "metadata", "tools", "tool_choice", "parallel_tool_calls"),
    *("max_output_tokens", "temperature", "top_p", "top_logprobs"),
)
