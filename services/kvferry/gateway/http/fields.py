"""Request fields that several APIs share."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvferry.chat.events import Logprob
from kvferry.chat.request import GenerationRequest, OutputFormat, Tool
from kvferry.chat.sampling import MAX_SALT_CHARS, MAX_STOP_CHARS, MAX_STOPS, PARAMETER_RANGES
from kvferry.core.errors import RequestError
from kvferry.gateway.http.body import RequestBody, make_unsupported_error
from kvferry.gateway.http.call import JsonObject, encode_json
from kvferry.gateway.limits import decode_json
from kvferry.gateway.pooling import PREFILL_ONLY
from kvferry.gateway.storage import MAX_METADATA_PAIRS

# Labels and hints for a hosted service's billing, routing and caches.
OPENAI_HINTS = frozenset(
    {"user", "safety_identifier", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)] | None],
    Meta(max_length=MAX_METADATA_PAIRS),
]
CacheSalt = Annotated[
    str,
    Meta(
        description="Share KV only with requests of the same salt.",
        extra_json_schema={"maxLength": MAX_SALT_CHARS},
    ),
]
StopStrings = Annotated[
    str | tuple[str, ...],
    Meta(description=f"Up to {MAX_STOPS} strings of {MAX_STOP_CHARS} characters; special tokens match too."),
]
_TEXT_PARTS = {"text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"}


def describe_range(
    name: str, description: str, minimum: int | None = None, default: float | None = None
) -> Meta:
    """Document a field with the range that `check_request` enforces on the `GenerationRequest` field `name`.

    `default` is the value that applies later to a field that is parsed as None.
    """
    low, high = PARAMETER_RANGES[name]
    keywords = {
        "minimum": low if minimum is None else minimum,
        "maximum": high if high < 2**53 else None,
        "x-default": default,
    }
    return Meta(
        description=description, extra_json_schema={k: v for k, v in keywords.items() if v is not None}
    )


def _describe_sampling(name: str, description: str, default: float) -> Meta:
    return describe_range(
        name, f"{description} generation_config.json may change the default.", default=default
    )


MaxTokens = Annotated[
    int | None,
    describe_range(
        "max_tokens",
        "Maximum output tokens, reasoning included. "
        "Default: generation_config.json's `max_new_tokens`, else the rest of the context window.",
    ),
]


class ContentPart(Struct):
    """One content part of a message. Only text is supported."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def make_unsupported_part_error(kind: str, param: str) -> RequestError:
    message = f"Content of type `{kind}` in `{param}` is not supported: this server reads text only."
    return RequestError(message, code="unsupported_content", param=param)


def extract_text(content: str | Iterable[ContentPart] | None, param: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise make_unsupported_part_error(part.type, param)
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise RequestError(f"A `{part.type}` part in `{param}` has no text.", param=param)
        texts.append(text)
    return "\n".join(texts)


def make_schema_format(schema: JsonObject | bool | str | None, param: str) -> OutputFormat:
    if schema is None:
        raise RequestError(f"`{param}` asks for a JSON Schema but holds none.", param=param)
    if not isinstance(schema, str):
        return OutputFormat("json_schema", encode_json(schema).decode())
    try:
        decode_json(schema, object, f"`{param}`")  # JSON inside a string has the same limits as the body
    except RequestError as error:
        error.param = param
        raise
    return OutputFormat("json_schema", schema)


def parse_openai_format(kind: str, schema: JsonObject | bool | None, param: str) -> OutputFormat | None:
    if kind == "json_schema":
        return make_schema_format(schema, param)
    if kind == "json_object":
        return OutputFormat("json") if schema is None else make_schema_format(schema, param)
    if schema is not None:
        raise RequestError(f"`{param}` has a schema, but its type is `{kind}`.", param=param)
    return None


def filter_allowed_tools(tools: tuple[Tool, ...], names: list[str]) -> tuple[Tool, ...]:
    allowed = set(names)
    if missing := allowed - {tool.name for tool in tools}:
        message = f"`tool_choice` allows `{min(missing)}`, which is not in `tools`."
        raise RequestError(message, param="tool_choice")
    return tuple(tool for tool in tools if tool.name in allowed)


def decode_token_text(entry: Logprob) -> str:
    return entry.token.decode(errors="replace")


def format_logprobs(entries: list[Logprob]) -> list[JsonObject]:
    def format_entry(entry: Logprob) -> JsonObject:
        return {"token": decode_token_text(entry), "logprob": entry.logprob, "bytes": [*entry.token]}

    return [format_entry(entry) | {"top_logprobs": [*map(format_entry, entry.top)]} for entry in entries]


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """Constrains the answer. Set one field. `grammar` is GBNF if it has a `root ::=` rule, else Lark."""

    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None

    def iter_output_formats(self) -> Iterable[OutputFormat]:
        if self.json is not None:
            yield make_schema_format(self.json, "structured_outputs")
        if self.json_object:
            yield OutputFormat("json")
        if self.regex is not None:
            yield OutputFormat("regex", self.regex)
        if self.choice is not None:
            yield OutputFormat("choice", self.choice)
        if self.grammar is not None:
            is_gbnf = re.search(r"^[ \t]*root\s*::=", self.grammar, re.MULTILINE)
            yield OutputFormat("gbnf" if is_gbnf else "lark", self.grammar)


class GenerationBody(RequestBody, kw_only=True):
    """The sampling parameters and extensions that every generation endpoint accepts."""

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float | None, _describe_sampling("temperature", "0 is greedy decoding.", 1)] = None
    top_p: Annotated[float | None, _describe_sampling("top_p", "Nucleus sampling.", 1)] = None
    top_k: Annotated[int | None, _describe_sampling("top_k", "0 or -1 keeps all tokens.", 0)] = None
    min_p: Annotated[float | None, _describe_sampling("min_p", "Relative to the top probability.", 0)] = None
    seed: Annotated[int | None, Meta(description="Default: random.")] = None
    presence_penalty: Annotated[float | None, _describe_sampling("presence_penalty", "Additive.", 0)] = None
    frequency_penalty: Annotated[float | None, _describe_sampling("frequency_penalty", "Additive.", 0)] = None
    repetition_penalty: Annotated[float | None, _describe_sampling("repetition_penalty", "A factor.", 1)] = (
        None
    )
    logit_bias: Annotated[dict[int, float], Meta(description="By token id, from -100 to 100.")] = {}
    stop_token_ids: Annotated[tuple[int, ...], Meta(extra_json_schema={"maxItems": MAX_STOPS})] = ()
    ignore_eos: Annotated[bool, Meta(description="Generate until the token limit.")] = False
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: Annotated[JsonObject, Meta(description="Variables for the chat template.")] = {}
    thinking_token_budget: Annotated[
        int | None, describe_range("thinking_budget", "Maximum reasoning tokens.")
    ] = None
    loop_watchdog: Annotated[bool, Meta(description="Interrupt repetition loops.")] = False
    tool_error_hints: Annotated[bool, Meta(description="Add advice to failed tools' results.")] = False
    cache_salt: CacheSalt = ""
    priority: Annotated[int, Meta(description="Lower values are scheduled first.")] = 0

    def build_base_request(
        self, output_format: OutputFormat | None, prewarm: bool = False, **fields: Any
    ) -> GenerationRequest:
        """Build a request from the shared parameters and the endpoint-specific `fields`."""
        if prewarm:
            fields |= {"max_tokens": 1, "readout": PREFILL_ONLY}
        formats = [output_format] if output_format else []
        formats += self.structured_outputs.iter_output_formats() if self.structured_outputs else ()
        if len(formats) > 1:
            message = "`structured_outputs` and the response format may set only one constraint in all."
            raise RequestError(message, param="structured_outputs")
        shared_fields = {name: getattr(self, name) for name in _PASSTHROUGH_FIELDS}
        shared_fields["thinking_budget"] = self.thinking_token_budget
        return GenerationRequest(output_format=formats[0] if formats else None, **shared_fields | fields)


_PASSTHROUGH_FIELDS = set(GenerationBody.__struct_fields__) & set(GenerationRequest.__struct_fields__)


class _JsonSchema(Struct):
    schema: JsonObject | bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: Annotated[
        JsonObject | None, Meta(description="llama.cpp's spelling of `json_schema.schema`.")
    ] = None


class StreamOptions(Struct):
    include_usage: Annotated[bool | None, Meta(description="End with a chunk that has only `usage`.")] = None
    continuous_usage_stats: Annotated[bool | None, Meta(description="Put `usage` in every chunk.")] = None


class ChoicesBody(GenerationBody, kw_only=True):
    """The fields that chat completions and text completions share."""

    n: Annotated[int, describe_range("n", "Number of choices for each prompt.")] = 1
    max_tokens: MaxTokens = None
    stop: StopStrings = ()
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: Annotated[bool, Meta(description="Add `token_ids` and `prompt_token_ids`.")] = False
    best_of: Annotated[int | None, Meta(description="Only 1, or the same as `n`.")] = None

    neutral_values = {
        "min_tokens": (0,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
    }

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def continuous_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.continuous_usage_stats)

    def build_choices_request(self, **fields: Any) -> GenerationRequest:
        if self.best_of not in (None, 1, self.n):
            raise make_unsupported_error("best_of", "Ask for `n` choices with `logprobs`, and pick one.")
        response_format = self.response_format or ResponseFormat("text")
        schema = response_format.json_schema.schema if response_format.json_schema else response_format.schema
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        return self.build_base_request(
            parse_openai_format(response_format.type, schema, "response_format"),
            n=self.n,
            stop=stop,
            return_token_ids=self.return_token_ids,
            **fields,
        )
