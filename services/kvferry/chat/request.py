"""The request type to which every API's requests are converted."""

from typing import Any, Literal

from msgspec import Struct

from kvferry.chat.segments import Segment, SegmentContent
from kvferry.core.lora import LoraRequest
from kvferry.core.pooling import PoolingParams
from kvferry.core.segments import Reuse


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text, as the model generated it.


class Message(Struct, frozen=True, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False  # For a tool result, if the API has such a flag.


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # A JSON Schema, unmodified.
    strict: bool = False


class OutputFormat(Struct, frozen=True):
    """`spec` is a JSON Schema's text, a regex, a grammar, or the choices."""

    kind: Literal["json", "json_schema", "regex", "choice", "lark", "gbnf"]
    spec: str | tuple[str, ...] = ""

    @property
    def is_json(self) -> bool:
        return self.kind in ("json", "json_schema")


class GenerationRequest(Struct, kw_only=True):
    """An unvalidated request. None means that the client left a field unset."""

    model: str | None = None
    messages: tuple[Message, ...] = ()
    prompt: str | tuple[int, ...] | None = None  # A raw completion prompt, instead of `messages`.
    continue_final_message: bool = False
    add_generation_prompt: bool = True  # Some embedding models render the template without it.
    chat_template_kwargs: dict[str, Any] = {}

    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # With "required", the only tool that may be called.
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    reasoning_effort: str | None = None

    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # The number of top logprobs to report for each token.
    return_token_ids: bool = False
    readout: PoolingParams | None = None

    segments: dict[str, Segment] = {}
    segment_reuse: Reuse | None = None
    segment_contents: dict[str, SegmentContent] = {}  # Set by the server.

    loop_watchdog: bool = False
    tool_error_hints: bool = False
    cache_salt: str = ""
    priority: int = 0
    tenant: str = ""  # Set by the server, never by the client.
    adapter: LoraRequest | None = None  # Set by the server, from `model`.
