"""The body of a chat completion request, and its conversion to a `GenerationRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvferry.chat.request import GenerationRequest, Message, Tool, ToolCall
from kvferry.chat.segments import Segment
from kvferry.core.errors import RequestError
from kvferry.core.segments import Reuse
from kvferry.gateway.http.body import make_unsupported_error
from kvferry.gateway.http.call import JsonObject, encode_json
from kvferry.gateway.http.fields import (
    OPENAI_HINTS,
    ChoicesBody,
    ContentPart,
    describe_range,
    extract_text,
    filter_allowed_tools,
    make_unsupported_part_error,
)


class CalledFunction(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ChatToolCall(Struct):
    function: CalledFunction
    id: str | None = None

    def to_tool_call(self) -> ToolCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else encode_json(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    audio: Annotated[Any, Meta(description="Not supported.")] = None
    function_call: Annotated[Any, Meta(description="Not supported.")] = None

    def to_message(self, param: str) -> Message:
        if self.audio:
            raise make_unsupported_part_error("audio", param)
        if self.function_call:
            raise make_unsupported_error(f"{param}.function_call", "Use `tool_calls`.")
        return Message(
            role=self.role,
            content=extract_text(self.content or self.refusal, f"{param}.content"),
            reasoning=self.reasoning_content or self.reasoning or None,
            tool_calls=tuple(call.to_tool_call() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class Function(Struct):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str = "function"
    function: Function | None = None

    def to_tool(self, param: str) -> Tool:
        if self.type != "function":
            raise make_unsupported_error(param, f"Its type is `{self.type}`; only `function` works here.")
        if not (spec := self.function):
            raise RequestError(f"`{param}` has no `function`.", param=param)
        return Tool(
            name=spec.name, description=spec.description, parameters=spec.parameters, strict=bool(spec.strict)
        )


class NamedChoice(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatCompletionRequest(ChoicesBody, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: Annotated[int | None, describe_range("max_tokens", "Overrides `max_tokens`.")] = (
        None
    )
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int | None, describe_range("logprobs", "Needs `logprobs: true`.")] = None
    continue_final_message: Annotated[bool, Meta(description="Continue the last message.")] = False
    add_generation_prompt: Annotated[bool, Meta(description="False needs `continue_final_message`.")] = True
    segments: Annotated[dict[str, Segment], Meta(description="Each replaces its `{{name}}`.")] = {}
    segment_reuse: Reuse | None = None

    ignored_fields = OPENAI_HINTS | {"metadata", "store", "prediction"}
    neutral_values = ChoicesBody.neutral_values | {
        "modalities": (["text"], []),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
    }

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise make_unsupported_error(
                "add_generation_prompt", "It may be false only with `continue_final_message`."
            )
        return self.build_choices_request(
            **self.get_prompt_fields(),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            segment_reuse=self.segment_reuse,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def get_prompt_fields(self) -> JsonObject:
        """Return the `GenerationRequest` fields that determine the prompt."""
        tools = tuple(tool.to_tool(f"tools[{i}]") for i, tool in enumerate(self.tools))
        choice, name = self.tool_choice, None
        if isinstance(choice, NamedChoice):
            name, choice = choice.function.name, "required"
        elif isinstance(choice, AllowedChoice):
            allowed = choice.allowed_tools
            tools = filter_allowed_tools(tools, [tool.to_tool("tool_choice").name for tool in allowed.tools])
            choice = allowed.mode
        return {
            "messages": tuple(item.to_message(f"messages[{i}]") for i, item in enumerate(self.messages)),
            "continue_final_message": self.continue_final_message,
            "segments": self.segments,
            "tools": tools,
            "tool_choice": choice,
            "tool_name": name,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
        }
