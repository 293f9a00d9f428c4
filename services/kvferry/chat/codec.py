"""The chat layer's entry point, which converts a request to prompt tokens, sampling params and decoders."""

import asyncio
import re
from array import array
from collections.abc import Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvferry.chat.cache import CoalescingCache
from kvferry.chat.decoder import OutputDecoder
from kvferry.chat.defaults import read_generation_defaults
from kvferry.chat.encoder import CacheScope, PromptEncoder, make_context_overflow_error
from kvferry.chat.formats import hermes
from kvferry.chat.formats.base import ToolFormat
from kvferry.chat.grammar import GrammarSpec, GrammarWriter
from kvferry.chat.hints import add_hints
from kvferry.chat.parser import THINK_END, THINK_START, OutputShape, ThinkingState
from kvferry.chat.pooling import read_pooler_config
from kvferry.chat.prompt_builder import PromptBuilder, RenderedPrompt, resolve_thinking_mode
from kvferry.chat.request import GenerationRequest, Message
from kvferry.chat.sampling import (
    build_sampling_params,
    check_request,
    check_token_ids,
)
from kvferry.chat.scanner import Delimiters
from kvferry.chat.segments import LEAD_IN_PLACEHOLDER, SegmentSplicer
from kvferry.chat.template import ChatTemplate, read_templates
from kvferry.chat.tokenizer import ChatTokenizer
from kvferry.core.constraint import OutputConstraint, ReasoningConstraint
from kvferry.core.errors import RequestError
from kvferry.core.fair_executor import FairExecutor
from kvferry.core.messages import SamplingParams
from kvferry.core.segments import SegmentPlan, SegmentSpan
from kvferry.core.tokenizer_utils import load_grammar_tokenizer, read_special_tokens

MAX_GRAMMAR_BYTES = 2 << 20  # For the tools and the response format together.
MAX_COUNTED_TOKENS = 1 << 22
_GRAMMAR_CACHE_BYTES = 64 << 20
_GRAMMAR_EXECUTOR = FairExecutor(4)  # A separate pool, so that slow grammars do not block tokenization.
_MAX_INLINE_ITEMS = 300  # Rendering more messages, calls and tools than this would block the event loop.
_MAX_INLINE_CHARS = 1 << 20  # The same limit for text, as a template may split a message into many pieces.


class PreparedChoice(Struct):
    params: SamplingParams
    decoder: OutputDecoder


class PreparedRequest(Struct):
    tokens: "array[int]"
    choices: list[PreparedChoice]
    interventions: list[str]  # The names of the hints added to the prompt.
    segments: SegmentPlan | None = None
    tools_digest: bytes | None = None


class _TokenizedPrompt(Struct):
    tokens: "array[int]"
    tool_format: ToolFormat = hermes.FORMAT
    thinking: ThinkingState = "off"
    hints: list[str] = []
    spans: list[SegmentSpan] = []


class _JsonFingerprint(Struct):
    """The size and SHA-256 digest of a value's JSON encoding."""

    size: int
    digest: bytes

    @classmethod
    def from_value(cls, value: object) -> "_JsonFingerprint":
        try:
            encoded = msgspec.json.encode(value)
        except (RecursionError, UnicodeError) as error:
            raise RequestError("a schema is nested too deeply, or is not valid Unicode") from error
        return cls(len(encoded), sha256(encoded).digest())


class ChatCodec:
    """Use this from one event loop. It offloads slow work to threads internally."""

    def __init__(self, model_directory: str | Path) -> None:
        directory = Path(model_directory)
        self._tokenizer = tokenizer = ChatTokenizer(directory)
        self.token_bytes = tokenizer.token_bytes
        self.get_pooler_config = cache(partial(read_pooler_config, directory))
        self._get_tag = cache(tokenizer.get_tag)
        self._defaults = read_generation_defaults(directory)
        self._encoder = PromptEncoder(tokenizer)
        self.splicer = SegmentSplicer(tokenizer, self._encoder)
        self._control_tokens = re.compile(f"({tokenizer.control_pattern})")
        self._prompt_builders = {
            name: PromptBuilder(
                ChatTemplate(source, read_special_tokens(directory), tokenizer.control_pattern)
            )
            for name, source in read_templates(directory).items()
            if name in ("default", "tool_use")
        }
        self._grammar_writer = GrammarWriter(
            self._get_tag, cache(partial(load_grammar_tokenizer, directory, tokenizer.vocab_size))
        )
        self._grammar_cache: CoalescingCache[tuple[CacheScope, bytes], str] = CoalescingCache(
            _GRAMMAR_CACHE_BYTES, lambda key, grammar: len(key[0][1]) + len(grammar) + 300, _GRAMMAR_EXECUTOR
        )

    async def prepare(
        self, request: GenerationRequest, max_model_len: int, vocab_size: int
    ) -> PreparedRequest:
        """Validate and tokenize `request`. Raise `RequestError` before any worker receives invalid input."""
        prompt = await self._build_prompt(request, max_model_len, vocab_size)
        if not prompt.tokens:
            raise RequestError("the prompt is empty", param="prompt")
        if len(prompt.tokens) >= max_model_len:
            raise make_context_overflow_error(str(len(prompt.tokens)), max_model_len)
        shape = _get_output_shape(request, prompt)
        tags = [*(shape.tool_format.tags if shape.tool_format else ())]
        tags += [THINK_START, THINK_END] if shape.thinking != "off" else []
        delimiters = Delimiters(map(self._get_tag, tags))
        tools = _JsonFingerprint.from_value(request.tools)
        all_params = build_sampling_params(
            request,
            defaults=self._defaults,
            eos_token_ids=tuple(i for i in self._tokenizer.eos_token_ids if i < vocab_size),
            num_remaining_tokens=max_model_len - len(prompt.tokens),
            vocab_size=vocab_size,
            constraint=await self._build_constraint(request, shape, prompt.tool_format, tools),
        )
        choices = [
            PreparedChoice(params, OutputDecoder(self._tokenizer, request, params, shape, delimiters, i))
            for i, params in enumerate(all_params)
        ]
        plan = None
        if request.segment_reuse:
            lead_in = self._get_prompt_builder(request).render(
                GenerationRequest(), [Message(role="user", content=LEAD_IN_PLACEHOLDER)]
            )
            plan = await self.splicer.build_plan(request.segment_reuse, prompt.spans, lead_in.parts)
        return PreparedRequest(
            prompt.tokens, choices, prompt.hints, plan, tools.digest if request.tools else None
        )

    async def tokenize(self, request: GenerationRequest, add_special_tokens: bool = True) -> "array[int]":
        """Return the prompt's tokens, ignoring the context length.

        `add_special_tokens` applies to raw prompts only.
        """
        return (
            await self._build_prompt(
                request, MAX_COUNTED_TOKENS, self._tokenizer.vocab_size, add_special_tokens
            )
        ).tokens

    def detokenize(self, ids: Sequence[int]) -> str:
        check_token_ids(ids, self._tokenizer.vocab_size, "tokens")
        return self._tokenizer.decode(ids)

    async def _build_prompt(
        self, request: GenerationRequest, limit: int | None, vocab_size: int, add_special_tokens: bool = True
    ) -> _TokenizedPrompt:
        check_request(request)
        tokenizer, scope = self._tokenizer, (request.tenant, request.cache_salt)
        if isinstance(request.prompt, str):  # A raw prompt may contain control tokens.
            pieces = tokenizer.split_prompt(self._control_tokens.split(request.prompt, limit or 0))
            prompt = _TokenizedPrompt(await self._encoder.encode(pieces, scope, limit))
            if add_special_tokens:
                prompt.tokens = tokenizer.add_special_tokens(prompt.tokens)
        elif request.prompt is not None:
            check_token_ids(request.prompt, vocab_size, "prompt")
            return _TokenizedPrompt(array("i", request.prompt))
        else:
            prompt_builder = self._get_prompt_builder(request)
            if _is_slow_to_render(request):
                rendered, hints = await asyncio.to_thread(_render_prompt, prompt_builder, request)
            else:
                rendered, hints = _render_prompt(prompt_builder, request)
            parts = rendered.parts
            tokens, spans = await self.splicer.encode(parts, request.segment_contents, scope, limit)
            thinking = (
                "off"
                if request.continue_final_message
                else _get_thinking_state(prompt_builder.template, parts)
            )
            prompt = _TokenizedPrompt(tokens, rendered.tool_format, thinking, hints, spans)
        if tokenizer.vocab_size > vocab_size:  # The tokenizer has ids outside the model's vocabulary.
            check_token_ids(prompt.tokens, vocab_size, "prompt")
        return prompt

    def _get_prompt_builder(self, request: GenerationRequest) -> PromptBuilder:
        name = "tool_use" if request.tools and "tool_use" in self._prompt_builders else "default"
        if name not in self._prompt_builders:
            raise RequestError("this model has no chat template; send a raw prompt instead", param="messages")
        return self._prompt_builders[name]

    async def _build_constraint(
        self, request: GenerationRequest, shape: OutputShape, tool_format: ToolFormat, tools: _JsonFingerprint
    ) -> OutputConstraint | None:
        budget = 0 if resolve_thinking_mode(request) is False else request.thinking_budget
        thinking = None
        if shape.thinking != "off" and (budget is not None or request.loop_watchdog):
            start = self._get_tag(THINK_START) if shape.thinking == "optional" else None
            thinking = ReasoningConstraint(start=start, end=self._get_tag(THINK_END), budget=budget)
        if not (request.tools or request.output_format or thinking):
            return OutputConstraint(loop_watchdog=True) if request.loop_watchdog else None
        spec = GrammarSpec(
            thinking=shape.thinking,
            tools=tuple(shape.tools.values()),
            calls_forbidden=bool(request.tools) and not shape.tools,
            call_required=request.tool_choice == "required",
            single_call=shape.single_call,
            output_format=request.output_format,
        )
        spec_fingerprint = _JsonFingerprint.from_value(
            (tool_format.name, replace(spec, tools=()), [*shape.tools])
        )
        if (size := tools.size + spec_fingerprint.size) > MAX_GRAMMAR_BYTES:
            raise RequestError(
                f"tools and response format take {size} bytes; the limit is {MAX_GRAMMAR_BYTES}"
            )
        key = (request.tenant, request.cache_salt), tools.digest + spec_fingerprint.digest
        grammars = await self._grammar_cache.get_many(
            [key], lambda _: [self._grammar_writer.write(spec, tool_format)]
        )
        return OutputConstraint(grammar=grammars[key], thinking=thinking, loop_watchdog=request.loop_watchdog)


def _is_slow_to_render(request: GenerationRequest) -> bool:
    item_count = len(request.tools) + sum(1 + len(message.tool_calls) for message in request.messages)
    return item_count > _MAX_INLINE_ITEMS or sum(len(m.content) for m in request.messages) > _MAX_INLINE_CHARS


def _render_prompt(
    prompt_builder: PromptBuilder, request: GenerationRequest
) -> tuple[RenderedPrompt, list[str]]:
    messages, hints = (
        add_hints(request.messages, request.tools) if request.tool_error_hints else (request.messages, [])
    )
    return prompt_builder.render(request, messages), hints


def _get_thinking_state(template: ChatTemplate, parts: list[str]) -> ThinkingState:
    if THINK_END not in template.source and THINK_START not in template.source:
        return "off"
    tail = "".join(part[-64:] for part in parts[-3:]).rstrip()
    return "open" if tail.endswith(THINK_START) else "off" if tail.endswith(THINK_END) else "optional"


def _get_output_shape(request: GenerationRequest, prompt: _TokenizedPrompt) -> OutputShape:
    is_exact = request.output_format is not None and not request.output_format.is_json
    if not request.tools or request.tool_choice == "none":
        return OutputShape(thinking=prompt.thinking, is_exact=is_exact)
    return OutputShape(
        thinking=prompt.thinking,
        tool_format=prompt.tool_format,
        tools={tool.name: tool for tool in request.tools if request.tool_name in (None, tool.name)},
        single_call=bool(request.tool_name)
        or not request.parallel_tool_calls
        or prompt.tool_format.single_call,
        calls_precede_text=request.output_format is not None,
        is_exact=is_exact,
    )
