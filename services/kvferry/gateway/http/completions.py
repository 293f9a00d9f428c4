"""OpenAI's text completions: raw prompts, with no chat template."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta, Raw
from msgspec.structs import replace

from kvferry.chat.events import FinishEvent, Logprob, TextDelta, TokensEvent, UsageEvent
from kvferry.chat.offsets import align_tokens
from kvferry.chat.request import GenerationRequest
from kvferry.chat.sampling import DEFAULT_COMPLETION_TOKENS, MAX_CHOICES
from kvferry.core.errors import RequestError
from kvferry.core.pooling import PoolingParams
from kvferry.gateway.aggregation import aggregate_events
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.body import make_unsupported_error
from kvferry.gateway.http.call import (
    JSON_OR_EVENTS,
    CallContext,
    EventStream,
    JsonObject,
    Operation,
    encode_data_event,
    encode_json,
)
from kvferry.gateway.http.choices import (
    build_envelope,
    encode_error_event,
    encode_final_events,
    format_usage,
    get_running_usage,
)
from kvferry.gateway.http.fields import OPENAI_HINTS, ChoicesBody, decode_token_text, describe_range
from kvferry.gateway.http.tokens import decode_tokens
from kvferry.gateway.limits import convert_json
from kvferry.gateway.pooling import PREFILL_ONLY, PromptInput, iter_prompt_logprobs, make_scoring_params

Prompts = Annotated[
    str | list[int | PromptInput], Meta(description="A text, token ids, or a list of several such prompts.")
]


def split_prompts(value: Prompts, description: str) -> list[PromptInput]:
    if isinstance(value, str):
        return [value]
    if not value or isinstance(value[0], int):
        return [convert_json(value, tuple[int, ...], description)]
    return convert_json(value, list[PromptInput], description)


class CompletionRequest(ChoicesBody, kw_only=True):
    prompt: Prompts
    max_tokens: Annotated[
        int | None,
        describe_range(
            "max_tokens",
            "0 needs `echo` or `prompt_logprobs`. generation_config.json may lower the default.",
            minimum=0,
            default=DEFAULT_COMPLETION_TOKENS,
        ),
    ] = None
    logprobs: Annotated[int | None, describe_range("logprobs", "Alternatives to report for each token.")] = (
        None
    )
    echo: Annotated[bool, Meta(description="Put the prompt before the text, and before its `logprobs`.")] = (
        False
    )
    prompt_logprobs: Annotated[
        int | None, describe_range("logprobs", "Score the prompt, with this many alternatives.")
    ] = None

    ignored_fields = OPENAI_HINTS
    neutral_values = ChoicesBody.neutral_values | {"suffix": ("",), "add_special_tokens": (True,)}

    def get_pooling_params(self) -> PoolingParams | None:
        top_by_param = {
            "logprobs": self.logprobs if self.echo else None,
            "prompt_logprobs": self.prompt_logprobs,
        }
        is_prefill_only = self.max_tokens == 0
        readouts = [
            make_scoring_params(top, name, alone=is_prefill_only)
            for name, top in top_by_param.items()
            if top is not None
        ]
        default_params = PREFILL_ONLY if is_prefill_only and self.echo else None
        return max(readouts, key=lambda readout: readout.top, default=default_params)

    def to_requests(self) -> list[GenerationRequest]:
        if self.thinking_token_budget is not None:
            raise make_unsupported_error(
                "thinking_token_budget", "The output of a raw prompt is not parsed for reasoning."
            )
        prompts, readout = split_prompts(self.prompt, "`prompt`"), self.get_pooling_params()
        if len(prompts) > MAX_CHOICES:
            raise RequestError(f"`prompt` may list at most {MAX_CHOICES} prompts.", param="prompt")
        max_tokens = 1 if readout and readout.alone else self.max_tokens
        base_request = self.build_choices_request(
            max_tokens=max_tokens, logprobs=self.logprobs, readout=readout
        )
        return [replace(base_request, prompt=prompt) for prompt in prompts]


class _ChoiceFormatter:
    """Formats complete choices or their streamed chunks."""

    def __init__(
        self,
        body: CompletionRequest,
        generation: Generation,
        echoes: list[str],
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._token_bytes = token_bytes
        self._body, self._generation, self._echoes = body, generation, echoes
        self._started_choices: set[int] = set()

    async def format_choice(
        self, index: int, text: str, tokens: TokensEvent | None, finish_reason: str | None
    ) -> JsonObject:
        body = self._body
        choice: JsonObject = {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}
        echo = self._echoes[index // body.n] if body.echo else ""
        if index not in self._started_choices:
            self._started_choices.add(index)
            choice["text"] = echo + text
            if body.prompt_logprobs is not None or (body.echo and body.logprobs is not None):
                choice |= await asyncio.to_thread(self._format_prompt_logprobs, index)
            if body.return_token_ids:
                choice["prompt_token_ids"] = self._generation.prompts[index // body.n].tolist()
        if tokens and body.return_token_ids:
            choice["token_ids"] = tokens.ids
        if tokens and body.logprobs is not None:
            entries = tokens.logprobs or []
            new_logprobs = self._format_logprobs(
                entries, [len(echo) + entry.text_offset for entry in entries]
            )
            prompt_logprobs = choice["logprobs"] or {}
            choice["logprobs"] = {
                key: prompt_logprobs.get(key, []) + values for key, values in new_logprobs.items()
            }
        return choice

    def _format_prompt_logprobs(self, index: int) -> JsonObject:
        """Return choice `index`'s prompt logprob fields. The first token has no logprob, so it is null."""
        body, readout, sequence = (
            self._body,
            self._body.get_pooling_params(),
            self._generation.sequences[index],
        )
        assert readout and sequence.pooling_output
        tokens, fields = self._generation.prompts[sequence.prompt_index], dict[str, Any]()
        iter_scores = partial(
            iter_prompt_logprobs, sequence.pooling_output, tokens, readout, self._token_bytes
        )
        if (top := body.prompt_logprobs) is not None:
            ranked = ([*enumerate(entry.top[:top], 1), (rank, entry)] for rank, entry in iter_scores())
            fields["prompt_logprobs"] = [None, *map(_encode_logprobs_by_token_id, ranked)]
        if body.echo and body.logprobs is not None:
            first = Logprob(tokens[0], self._token_bytes(tokens[0]), 0.0)
            offsets = align_tokens(map(self._token_bytes, tokens), self._echoes[sequence.prompt_index])
            fields["logprobs"] = logprobs = self._format_logprobs(
                chain([first], (e for _, e in iter_scores())), offsets
            )
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return fields

    def _format_logprobs(self, entries: Iterable[Logprob], offsets: list[int]) -> JsonObject:
        texts, values, tops = [], [], []
        for entry in entries:
            texts.append(decode_token_text(entry))
            values.append(entry.logprob)
            tops.append(_encode_logprobs_by_text([*entry.top[: self._body.logprobs], entry]))
        return {"tokens": texts, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}


def _encode_logprobs_by_text(entries: list[Logprob]) -> Raw:
    """Key logprobs by text. If partial characters collide, keep the likelier, as clients take the maximum."""
    top: JsonObject = {}
    for entry in entries:
        top.setdefault(decode_token_text(entry), entry.logprob)
    return Raw(encode_json(top))


def _encode_logprobs_by_token_id(ranked: list[tuple[int, Logprob]]) -> Raw:
    """Key logprobs by token ID, as vLLM does. Encoding immediately takes a fraction of the memory."""
    top = {
        str(entry.token_id): {
            "logprob": entry.logprob,
            "rank": rank,
            "decoded_token": decode_token_text(entry),
        }
        for rank, entry in ranked
    }
    return Raw(encode_json(top))


async def _stream_chunks(
    generation: Generation, envelope: JsonObject, formatter: _ChoiceFormatter, body: CompletionRequest
) -> AsyncGenerator[bytes, None]:
    async for events in generation:
        text, tokens, reason, final_events = "", None, None, b""
        for event in events:
            if isinstance(event, UsageEvent):
                final_events = encode_final_events(envelope, event, body.include_usage)
                continue
            index = event.choice
            if isinstance(event, TextDelta):
                text += event.text
            elif isinstance(event, TokensEvent):
                tokens = event
            elif isinstance(event, FinishEvent):
                reason = event.reason
        usage = get_running_usage(generation, body.continuous_usage)
        yield (
            encode_data_event(
                {**envelope, "choices": [await formatter.format_choice(index, text, tokens, reason)], **usage}
            )
            + final_events
        )


async def create_completion(call: CallContext, body: CompletionRequest) -> JsonObject | EventStream:
    """Continue raw text, with OpenAI's Completions API."""
    requests = await call.run_sized_task(body.to_requests)
    generation = await call.start_generation(*requests, api="completions", id_prefix="cmpl-")
    echoes = [
        prompt if isinstance(prompt := request.prompt or "", str) else decode_tokens(call.service, prompt)
        for request in (requests if body.echo else ())
    ]
    envelope = build_envelope(generation, "text_completion")
    formatter = _ChoiceFormatter(body, generation, echoes, call.service.codec.token_bytes)
    if body.stream:
        return EventStream(_stream_chunks(generation, envelope, formatter, body), encode_error_event)
    reply = await aggregate_events(generation)
    choices = [
        await formatter.format_choice(
            index, choice.text, TokensEvent(index, choice.token_ids, choice.logprobs), choice.finish_reason
        )
        for index, choice in enumerate(reply.choices)
    ]
    return envelope | {"choices": choices, "usage": format_usage(reply.usage)}


OPERATIONS = [
    Operation("POST", "/v1/completions", create_completion, CompletionRequest, replies=JSON_OR_EVENTS)
]
