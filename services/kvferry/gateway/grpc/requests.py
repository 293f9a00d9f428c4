"""Converts a `kvferry.v1.ChatRequest` to a `GenerationRequest`."""

from typing import Any, Literal

from google.protobuf.message import Message as ProtoMessage

from kvferry.chat.request import GenerationRequest, Message, OutputFormat, Tool, ToolCall
from kvferry.chat.sampling import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS
from kvferry.core.errors import RequestError
from kvferry.gateway.grpc.segments import to_segment_reuse, to_segments
from kvferry.gateway.limits import decode_json
from kvferry.v1 import chat_pb2 as pb

MAX_TOOL_CALLS = 100_000  # Summed over all messages.
_ROLES: dict[int, Literal["system", "developer", "user", "assistant", "tool"]] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_DEVELOPER: "developer",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
_TOOL_CHOICES: dict[int, Literal["auto", "none", "required"]] = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}


def to_request(chat: pb.ChatRequest, tenant: str) -> GenerationRequest:
    _check_count(len(chat.tools), MAX_TOOLS, "tools")
    _check_count(len(chat.messages), MAX_MESSAGES, "messages")
    _check_count(sum(len(message.tool_calls) for message in chat.messages), MAX_TOOL_CALLS, "tool_calls")
    _check_count(len(chat.stop_token_ids), MAX_STOPS, "stop_token_ids")
    sampling, reasoning = chat.sampling, chat.reasoning
    return GenerationRequest(
        model=chat.model or None,
        messages=tuple(
            _convert_message(message, f"messages[{i}]") for i, message in enumerate(chat.messages)
        ),
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=_parse_json_object(chat.chat_template_kwargs_json, "chat_template_kwargs_json")
        or {},
        tools=tuple(_convert_tool(tool, f"tools[{i}]") for i, tool in enumerate(chat.tools)),
        tool_choice=_convert_tool_choice(chat),
        tool_name=chat.tool_name or None,
        parallel_tool_calls=_get_optional_field(chat, "parallel_tool_calls", True),
        output_format=_convert_output_format(chat.output_format),
        thinking=_get_optional_field(reasoning, "enabled"),
        thinking_budget=_get_optional_field(reasoning, "budget_tokens"),
        reasoning_effort=reasoning.effort or None,
        n=_get_optional_field(chat, "n", 1),
        max_tokens=_get_optional_field(chat, "max_tokens"),
        stop=tuple(chat.stop),
        stop_token_ids=tuple(chat.stop_token_ids),
        ignore_eos=chat.ignore_eos,
        seed=_get_optional_field(sampling, "seed"),
        temperature=_get_optional_field(sampling, "temperature"),
        top_p=_get_optional_field(sampling, "top_p"),
        top_k=_get_optional_field(sampling, "top_k"),
        min_p=_get_optional_field(sampling, "min_p"),
        presence_penalty=_get_optional_field(sampling, "presence_penalty"),
        frequency_penalty=_get_optional_field(sampling, "frequency_penalty"),
        repetition_penalty=_get_optional_field(sampling, "repetition_penalty"),
        logit_bias=dict(sampling.logit_bias),
        logprobs=_get_optional_field(chat, "logprobs"),
        return_token_ids=chat.return_token_ids,
        segments=to_segments(chat),
        segment_reuse=to_segment_reuse(chat),
        loop_watchdog=chat.loop_watchdog,
        tool_error_hints=chat.tool_error_hints,
        cache_salt=chat.cache_salt,
        priority=chat.priority,
        tenant=tenant,
    )


def _check_count(count: int, limit: int, field: str) -> None:
    if count > limit:
        raise RequestError(f"The request has {count} {field}; the limit is {limit}.", param=field)


def _get_optional_field(message: ProtoMessage, field: str, default: Any = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default


def _parse_json_object(text: str, field: str) -> dict[str, Any] | None:
    try:
        return decode_json(text, dict[str, Any], field) if text else None
    except RequestError as error:
        error.param = field
        raise


def _convert_message(message: pb.Message, field: str) -> Message:
    if message.role not in _ROLES:
        names = ", ".join(pb.Role.Name(role) for role in _ROLES)
        raise RequestError(f"{field}.role must be one of {names}.", param=f"{field}.role")
    return Message(
        role=_ROLES[message.role],
        content=message.content,
        reasoning=message.reasoning or None,
        tool_calls=tuple(ToolCall(call.id, call.name, call.arguments_json) for call in message.tool_calls),
        tool_call_id=message.tool_call_id or None,
        name=message.name or None,
        is_error=message.is_error,
    )


def _convert_tool(tool: pb.Tool, field: str) -> Tool:
    return Tool(
        name=tool.name,
        description=tool.description or None,
        parameters=_parse_json_object(tool.parameters_json, f"{field}.parameters_json"),
        strict=tool.strict,
    )


def _convert_tool_choice(chat: pb.ChatRequest) -> Literal["auto", "none", "required"]:
    if chat.tool_choice not in _TOOL_CHOICES:
        raise RequestError(f"tool_choice {chat.tool_choice} is not a known ToolChoice.", param="tool_choice")
    if not chat.tool_name:
        return _TOOL_CHOICES[chat.tool_choice]
    if chat.tool_choice not in (pb.TOOL_CHOICE_UNSPECIFIED, pb.TOOL_CHOICE_REQUIRED):
        raise RequestError(
            "tool_name forces a call, so tool_choice must be unset or TOOL_CHOICE_REQUIRED.",
            param="tool_choice",
        )
    return "required"


def _convert_output_format(output: pb.OutputFormat) -> OutputFormat | None:
    match kind := output.WhichOneof("kind"):
        case "json_object" if output.json_object:
            return OutputFormat("json")
        case "choice":
            return OutputFormat("choice", tuple(output.choice.texts))
        case "json_schema" | "regex" | "lark" | "gbnf":
            return OutputFormat(kind, getattr(output, kind))
    return None
