"""The body of a Messages request, and its conversion to a `GenerationRequest`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self, cast

from msgspec import Meta, Struct
from msgspec.structs import replace

from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from kvferry.core.errors import RequestError
from kvferry.gateway.http.body import make_unsupported_error
from kvferry.gateway.http.call import JsonObject, encode_json
from kvferry.gateway.http.fields import (
    ContentPart,
    GenerationBody,
    describe_range,
    extract_text,
    make_schema_format,
)
from kvferry.gateway.http.messages.signatures import decode_signature
from kvferry.gateway.http.messages.tool_inputs import extract_tool_inputs
from kvferry.gateway.limits import convert_json

# Claude Code starts its system prompt with this line. It changes with every request, which would
# defeat prefix caching, and it has no meaning for the model.
_BILLING_LINE = "x-anthropic-billing-header:"
# These tools run on Anthropic's servers, so they are omitted from the prompt.
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_")


class ContentBlock(ContentPart):
    """A block of type `text`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    status: str | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None

    def to_messages(self, param: str) -> Iterator[Message]:
        blocks = [ContentBlock(text=self.content)] if isinstance(self.content, str) else self.content or []
        texts, reasoning_texts, calls, results = [], [], [], []
        for block in blocks:
            match self.role, block.type:
                case "assistant", "thinking" | "redacted_thinking":
                    reasoning_texts.append(block.thinking or decode_signature(block.signature or ""))
                case "assistant", "tool_use":
                    if not block.name:
                        raise RequestError(f"A `tool_use` block in `{param}` has no name.", param=param)
                    calls.append(
                        ToolCall(block.id or "", block.name, encode_json(block.input or {}).decode())
                    )
                case "user", "tool_result":
                    results.append(_build_tool_message(block, param))
                case _:
                    texts.append(block)
        yield from results
        if texts or not results:
            yield Message(
                role=self.role,
                content=extract_text(texts, param),
                reasoning="\n".join(filter(None, reasoning_texts)) or None,
                tool_calls=tuple(calls),
            )


def _build_tool_message(block: ContentBlock, param: str) -> Message:
    content_type: Any = str | list[ContentPart] | None
    content = extract_text(convert_json(block.content, content_type, f"`tool_result` in `{param}`"), param)
    is_error = block.is_error or block.status == "failed"
    return Message(role="tool", content=content, tool_call_id=block.tool_use_id, is_error=is_error)


class MessagesTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None

    def to_tool(self, param: str) -> Tool:
        if self.type not in (None, "custom"):
            raise make_unsupported_error(
                param, f"Its type is `{self.type}`; give the tool an `input_schema` instead."
            )
        description = self.description
        if self.input_examples:
            description = f"{description or ''}\nExample inputs: {encode_json(self.input_examples).decode()}"
        return Tool(
            name=self.name, description=description, parameters=self.input_schema, strict=bool(self.strict)
        )


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int | None, describe_range("thinking_budget", "Maximum reasoning tokens.")] = (
        None
    )
    display: Annotated[str | None, Meta(description="`omitted` moves the text into `signature`.")] = None


class SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    effort: str | None = None
    format: SchemaFormat | None = None


class ContextEdit(Struct):
    type: str


class ContextManagement(Struct):
    """Only `clear_thinking` edits are accepted. The chat template decides which reasoning stays."""

    edits: list[ContextEdit] | None = None


class MessagesRequest(GenerationBody, kw_only=True):
    messages: list[Turn]
    system: str | list[ContentPart] = ""
    max_tokens: Annotated[
        int | None,
        describe_range("max_tokens", "0 only caches the prompt. Default: as in chat completions.", minimum=0),
    ] = None
    stop_sequences: tuple[str, ...] = ()
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None
    context_management: ContextManagement | None = None

    ignored_fields = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"}
        | {"user_profile_id", "workspace_id"}
    )
    neutral_values = {"mcp_servers": ([],)}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse `data`. A `tool_use.input` is model output, so it may exceed the float and depth limits."""
        try:
            return super().parse(data)
        except RequestError as error:
            if error.code not in ("invalid_json", "too_deep") or not (extracted := extract_tool_inputs(data)):
                raise
        remaining_data, tool_inputs = extracted
        body = super().parse(remaining_data)
        for (turn_index, block_index), tool_input in tool_inputs.items():
            blocks = cast(list[ContentBlock], body.messages[turn_index].content)
            blocks[block_index].input = cast(JsonObject, tool_input)  # `encode_json` copies it verbatim.
        return body

    @property
    def is_thinking_requested(self) -> bool:
        if self.thinking is not None:
            return self.thinking.type != "disabled"
        variables = self.chat_template_kwargs
        return bool(
            variables.get("enable_thinking") or variables.get("thinking") or self.thinking_token_budget
        )

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def to_request(self) -> GenerationRequest:
        for edit in (self.context_management and self.context_management.edits) or ():
            if not edit.type.startswith("clear_thinking"):
                raise make_unsupported_error(
                    "context_management", f"This server makes no `{edit.type}` edits."
                )
        choice, config = self.tool_choice or MessagesToolChoice(), self.output_config or OutputConfig()
        if choice.type == "tool" and not choice.name:
            raise RequestError("A `tool_choice` of type `tool` needs a name.", param="tool_choice")
        messages, schema_format = tuple(self._convert_messages()), config.format or self.output_format
        budget = self.thinking.budget_tokens if self.thinking and self.is_thinking_requested else None
        return self.build_base_request(
            make_schema_format(schema_format.schema, "output_config") if schema_format else None,
            messages=messages,
            continue_final_message=_ends_in_prefill(messages),
            tools=tuple(
                tool.to_tool(f"tools[{i}]")
                for i, tool in enumerate(self.tools)
                if not (tool.type or "").startswith(_HOSTED_TOOLS)
            ),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.is_thinking_requested,
            thinking_budget=self.thinking_token_budget if budget is None else budget,
            reasoning_effort=config.effort,
            max_tokens=self.max_tokens,
            prewarm=self.max_tokens == 0,
            stop=self.stop_sequences,
        )

    def _convert_messages(self) -> Iterator[Message]:
        if not self.messages:
            raise RequestError("`messages` must not be empty.", param="messages")
        system = extract_text(self.system, "system")
        if system.startswith(_BILLING_LINE):
            system = system.partition("\n")[2]
        if system:
            yield Message(role="system", content=system)
        yield from _merge_system_messages(
            message
            for i, turn in enumerate(self.messages)
            for message in turn.to_messages(f"messages[{i}].content")
        )


def _merge_system_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge each system message into the preceding user or tool message.

    Earlier turns then render unchanged, and no prompt ends with a system turn, which is rare in training.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "system" and groups and groups[-1][0].role in ("user", "tool"):
            groups[-1].append(message)
        else:
            groups.append([message])
    return (replace(group[0], content="\n\n".join(part.content for part in group)) for group in groups)


def _ends_in_prefill(messages: tuple[Message, ...]) -> bool:
    """Return whether the last message is an assistant prefill, which the response continues."""
    return messages[-1].role == "assistant" and not messages[-1].tool_calls
