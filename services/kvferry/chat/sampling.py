"""Request validation and conversion to `SamplingParams`."""

import re
import secrets
from collections.abc import Collection
from hashlib import sha256

from kvferry.chat.defaults import MAX_LOGIT_BIAS, SAMPLING_RANGES, GenerationDefaults
from kvferry.chat.request import GenerationRequest
from kvferry.core.constraint import OutputConstraint
from kvferry.core.errors import RequestError
from kvferry.core.messages import MAX_TOP_LOGPROBS, SamplingParams

DEFAULT_COMPLETION_TOKENS = 16  # For a raw prompt, as in OpenAI's Completions API.
MAX_CHOICES = 128
MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
MAX_ARGUMENT_MARKS = 500_000  # brackets and commas in earlier calls, whose arguments are parsed as JSON
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024

_INT_MAX = 2**63 - 1
PARAMETER_RANGES = SAMPLING_RANGES | {
    "n": (1, MAX_CHOICES),
    "max_tokens": (1, _INT_MAX),
    "thinking_budget": (0, _INT_MAX),
    "logprobs": (0, MAX_TOP_LOGPROBS),
}
_MAX_COUNTS = {"messages": MAX_MESSAGES, "tools": MAX_TOOLS, "stop": MAX_STOPS, "stop_token_ids": MAX_STOPS}
_MIN_SAMPLING_TEMPERATURE = 1e-5  # Dividing logits by a smaller value would overflow.
_TOOL_NAME_PATTERN = re.compile(r"[\w.:/-]{1,128}")


def check_request(request: GenerationRequest) -> None:
    for name, (low, high) in PARAMETER_RANGES.items():
        value = getattr(request, name)
        if value is not None and not low <= value <= high:  # NaN fails too
            bounds = f"at least {low} and below 2**63" if high == _INT_MAX else f"between {low} and {high}"
            raise RequestError(f"{name} must be {bounds}, not {value}", param=name)
    for name, max_count in _MAX_COUNTS.items():
        if (count := len(getattr(request, name))) > max_count:
            raise RequestError(f"{name} has {count} entries; the limit is {max_count}", param=name)
    if any(len(stop) > MAX_STOP_CHARS for stop in request.stop):
        raise RequestError(f"a stop string may have at most {MAX_STOP_CHARS} characters", param="stop")
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise RequestError(f"cache_salt may have at most {MAX_SALT_CHARS} characters", param="cache_salt")
    if not all(abs(bias) <= MAX_LOGIT_BIAS for bias in request.logit_bias.values()):
        raise RequestError(
            f"logit_bias values must be between -{MAX_LOGIT_BIAS} and {MAX_LOGIT_BIAS}", param="logit_bias"
        )
    _check_prompt(request)
    _check_calls(request)
    _check_tools(request)


def _check_prompt(request: GenerationRequest) -> None:
    if request.prompt is None and not request.messages:
        raise RequestError("messages must not be empty", param="messages")
    if request.prompt is not None and (request.messages or request.tools or request.continue_final_message):
        raise RequestError("a raw prompt cannot be combined with messages or tools", param="prompt")
    if request.continue_final_message:
        if request.messages[-1].role != "assistant" or request.messages[-1].tool_calls:
            problem = "needs a last message from the assistant, without tool calls"
        elif request.output_format and request.messages[-1].content:
            problem = "cannot be combined with a response format"
        else:
            return
        raise RequestError(f"continue_final_message {problem}", param="continue_final_message")


def _check_calls(request: GenerationRequest) -> None:
    texts = [call.arguments for message in request.messages for call in message.tool_calls]
    if sum(map(len, texts)) > MAX_ARGUMENT_MARKS < sum(map("".join(texts).count, "[{,")):
        message = f"the tool calls' arguments have more than {MAX_ARGUMENT_MARKS} brackets and commas"
        raise RequestError(message, code="too_many", param="messages")


def _check_tools(request: GenerationRequest) -> None:
    names: set[str] = set()
    for tool in request.tools:
        if not _TOOL_NAME_PATTERN.fullmatch(tool.name):
            raise RequestError(
                f"the tool name {tool.name[:140]!r} must be 1 to 128 letters, digits or any of _-.:/",
                param="tools",
            )
        if tool.name in names:
            raise RequestError(f"two tools are named {tool.name!r}", param="tools")
        names.add(tool.name)
    if request.tool_name is not None and request.tool_name not in names:
        raise RequestError(
            f"tool_choice names {request.tool_name!r}, which is not in tools", param="tool_choice"
        )
    if request.tool_choice == "required" and not names:
        raise RequestError("tool_choice requires a call, but there are no tools", param="tool_choice")


def check_token_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param} has token id {token}; valid ids are 0 to {vocab_size - 1}", param=param
            )


def _get_default_max_tokens(request: GenerationRequest, defaults: GenerationDefaults) -> int | None:
    if request.prompt is None:
        return defaults.max_tokens
    return min(defaults.max_tokens or DEFAULT_COMPLETION_TOKENS, DEFAULT_COMPLETION_TOKENS)


def build_sampling_params(
    request: GenerationRequest,
    *,
    defaults: GenerationDefaults,
    eos_token_ids: tuple[int, ...],
    num_remaining_tokens: int,
    vocab_size: int,
    constraint: OutputConstraint | None,
) -> list[SamplingParams]:
    """Return the params of each choice. `num_remaining_tokens` is the context length minus the prompt's.

    Also sets an empty `request.stop` to the default, for the request's decoders.
    """
    check_token_ids(request.stop_token_ids, vocab_size, "stop_token_ids")
    check_token_ids(request.logit_bias, vocab_size, "logit_bias")
    request.stop = request.stop or defaults.stop
    logit_bias = request.logit_bias
    if defaults.logit_bias:
        logit_bias = {i: bias for i, bias in defaults.logit_bias.items() if i < vocab_size} | logit_bias
    max_tokens = request.max_tokens or _get_default_max_tokens(request, defaults) or num_remaining_tokens
    values = defaults.sampling | {
        name: v for name in SAMPLING_RANGES if (v := getattr(request, name)) is not None
    }
    if not 0 < values.get("top_k", 0) < vocab_size:
        values["top_k"] = 0
    if values.get("temperature", 1) < _MIN_SAMPLING_TEMPERATURE or values.get("top_p") == 0:
        values |= {"temperature": 0.0, "top_p": 1.0}
    seed = secrets.randbits(63) if request.seed is None else request.seed
    return [
        SamplingParams(
            max_tokens=min(max_tokens, num_remaining_tokens),
            seed=int.from_bytes(sha256(b"%x/%d" % (seed, choice)).digest()[:8]) >> 1,
            logit_bias=logit_bias,
            logprobs=request.logprobs,
            stop_token_ids=request.stop_token_ids + (() if request.ignore_eos else eos_token_ids),
            constraint=constraint,
            readout=request.readout,
            adapter=request.adapter,
            **values,
        )
        for choice in range(request.n)
    ]
