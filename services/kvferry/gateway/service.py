"""`ChatService`, the protocol-independent entry point of all APIs."""

import asyncio
import secrets
from collections.abc import Sequence as Many
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvferry.chat.codec import ChatCodec, PreparedRequest
from kvferry.chat.request import GenerationRequest
from kvferry.chat.sampling import MAX_CHOICES
from kvferry.core import logs
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import RequestError
from kvferry.core.lora import LoraRequest
from kvferry.core.messages import WorkerOutputs
from kvferry.core.token_values import TokenValues
from kvferry.core.trace import now_us
from kvferry.gateway.admission import AdmissionController, AdmissionPermit
from kvferry.gateway.caller import CallerInfo, get_caller_info
from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.generation import ChoiceStream, GenerationOutcome
from kvferry.gateway.generation import Generation as Generation
from kvferry.gateway.lora_registry import LoraRegistry
from kvferry.gateway.observability.observer import GatewayObserver
from kvferry.gateway.storage.segment_cache import SegmentResponseCache
from kvferry.router.router import Router, RouterListener

MAX_INPUTS = 2048  # Per embedding or scoring request.
MAX_PROMPT_TOKENS = 1 << 22  # Summed over all choices, as each is sent to a worker separately.
MAX_SCORES = 1 << 20  # Per response: prompt tokens times (1 + top logprobs).
_SCORE_BYTES = 768  # The peak memory of one prompt logprob while a response is built.
_BIAS_ENTRY_BYTES = 192  # In the parsed body and the request; a worker holds 8 more.
_PROMPTS_PER_YIELD = 16  # Prompts that are submitted between two yields to the event loop.
_BURST_US = 2000  # The time between yields during prompt preparation, whose cost varies widely.
_MAX_PRIORITY = 2**31 - 1


def _build_cache_salt(request: GenerationRequest) -> bytes:
    """Join the tenant and `cache_salt` with a NUL, which no tenant name contains, to isolate tenants."""
    return f"{request.tenant}\0{request.cache_salt}".encode()


def _count_scores(requests: Many[GenerationRequest], prompts: Many[PreparedRequest]) -> int:
    count = sum(
        len(readout.get_output_positions(len(prompt.tokens))) * (1 + readout.top) * request.n
        for request, prompt in zip(requests, prompts, strict=True)
        if (readout := request.readout) and not readout.pooling
    )
    if count > MAX_SCORES:
        message = f"A response may hold {MAX_SCORES} logprobs of prompts, alternatives included, not {count}."
        raise RequestError(message, code="too_many", param="logprobs")
    return count


def _count_bias_bytes(requests: Many[GenerationRequest]) -> int:
    sizes = {id(request.logit_bias): len(request.logit_bias) for request in requests}
    return sum(sizes.values()) * _BIAS_ENTRY_BYTES


def _count_grammar_bytes(prompts: Many[PreparedRequest]) -> int:
    """llguidance keeps a copy of the grammar's text in each choice's matcher."""
    constraints = (choice.params.constraint for prompt in prompts for choice in prompt.choices)
    return sum(len(constraint.grammar or "") for constraint in constraints if constraint)


class _WorkerReportListener(RouterListener):
    """Forward worker reports from the router to `observer`."""

    def __init__(self, observer: GatewayObserver) -> None:
        self._observer = observer

    def on_report(self, message: WorkerOutputs) -> None:
        self._observer.record_worker_report(message)


class ChatService:
    def __init__(
        self,
        config: GatewayConfig,
        codec: ChatCodec,
        info: ClusterInfo,
        observer: GatewayObserver,
        admission: AdmissionController,
    ) -> None:
        self.admission = admission
        self.model_name = config.model_name
        self.codec = codec
        self.observer = observer
        self.metrics = observer.metrics
        self.max_model_len = min(worker.max_model_len for worker in info.workers)
        self.vocab_size = info.workers[0].vocab_size
        self._has_head = info.workers[0].has_head
        self.created = now_us() // 1_000_000
        self.router = Router(info)
        self.adapters = LoraRegistry(config, info, self.router)
        self.segment_cache = SegmentResponseCache(codec.splicer, info)
        self.router.add_listener(_WorkerReportListener(observer))

    @property
    def is_ready(self) -> bool:
        return self.router.is_ready and not self.admission.is_draining

    def get_cluster_status(self) -> dict[str, Any]:
        status = self.router.get_cluster_status()
        status["ready"] = self.is_ready
        for spill in status["recent_spills"]:
            spill["last_block_hash"] = self.observer.rekey_digest(spill["last_block_hash"])
        return status

    async def resolve_model(self, name: str | None) -> LoraRequest | None:
        """Return the LoRA adapter called `name`, or None for the base model."""
        if not name or name == self.model_name:
            return None
        if entry := await self.adapters.find_adapter(name):
            return entry.adapter
        message = f"The model `{name[:200]}` does not exist. This server has `{self.model_name}`."
        raise RequestError(message, status=404, code="model_not_found", param="model")

    async def start_generation(
        self, *requests: GenerationRequest, permit: AdmissionPermit, api: str, id_prefix: str
    ) -> Generation:
        """Submit one response or raise `RequestError`. Choices are numbered consecutively over `requests`.

        `api` is a metric label, so it must not come from the client.
        """
        received_us = now_us()
        try:
            caller = get_caller_info()
            self._validate_requests(requests)
            permit.reserve_sequences(sum(request.n for request in requests))
            permit.reserve_bytes(_count_bias_bytes(requests))
            permit.check_token_rate()
            prompts = await self._prepare_prompts(requests, permit)
            permit.check_token_rate()  # Other requests may have consumed the tokens meanwhile.
        except RequestError:
            self.metrics.record_rejection(api)
            raise
        permit.consume_tokens(sum(len(prompt.tokens) for prompt in prompts))
        on_end = partial(self._record_response, api, requests, caller, permit)
        generation = Generation(id_prefix + secrets.token_hex(16), received_us, on_end)
        logs.current_request_id.set(generation.id)
        generation.tools_digest = prompts[0].tools_digest
        generation.model, sequences = requests[0].model or self.model_name, generation.sequences
        try:
            for prompt_index, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
                if prompt_index and prompt_index % _PROMPTS_PER_YIELD == 0:
                    await asyncio.sleep(0)
                generation.prompts.append(prompt.tokens)
                first_choice, salt, priority = (
                    len(sequences),
                    _build_cache_salt(request),
                    permit.clamp_priority(request.priority),
                )
                for choice in prompt.choices:
                    request_id = f"{generation.id}-{len(sequences)}"
                    recorder = (
                        None
                        if sequences
                        else self.segment_cache.create_recorder(request, generation.id, choice)
                    )
                    params = recorder.params if recorder else choice.params
                    stream = self.router.submit(
                        request_id,
                        prompt.tokens,
                        params,
                        salt=salt,
                        tenant=permit.scheduling_tenant,
                        priority=priority,
                        segments=prompt.segments,
                    )
                    sequences.append(
                        ChoiceStream(stream, choice.decoder, prompt_index, first_choice, recorder)
                    )
                sequences[first_choice].stream.trace.interventions += prompt.interventions
        except BaseException as error:
            generation.close("failed" if isinstance(error, Exception) else "aborted")
            raise
        generation.routed_us = now_us()
        return generation

    async def _prepare_prompts(
        self, requests: Many[GenerationRequest], permit: AdmissionPermit
    ) -> list[PreparedRequest]:
        prompts: list[PreparedRequest] = []
        num_tokens, max_tokens = 0, max(MAX_PROMPT_TOKENS, self.max_model_len)
        adapters = {name: await self.resolve_model(name) for name in {request.model for request in requests}}
        packed_biases: dict[int, TokenValues] = {}
        yielded_us = now_us()
        for request in requests:
            request.adapter = adapters[request.model]
            if prompts and now_us() - yielded_us > _BURST_US:  # Short prompts are prepared without yielding.
                await asyncio.sleep(0)
                yielded_us = now_us()
            await self.segment_cache.resolve_segments(request)
            prompts.append(await self._prepare_prompt(request, packed_biases))
            num_tokens += len(prompts[-1].tokens) * request.n
            if num_tokens > max_tokens:
                message = (
                    f"The prompts of a response's choices may have at most {max_tokens} tokens together."
                )
                raise RequestError(message, param="n")
        score_bytes = _count_scores(requests, prompts) * _SCORE_BYTES
        permit.reserve_bytes(
            num_tokens * prompts[0].tokens.itemsize + score_bytes + _count_grammar_bytes(prompts)
        )
        return prompts

    async def _prepare_prompt(
        self, request: GenerationRequest, packed_biases: dict[int, TokenValues]
    ) -> PreparedRequest:
        """The prompts of a response share a logit bias, which is checked and packed only for the first.

        `packed_biases` is keyed by the id of the dict.
        """
        logit_bias = request.logit_bias
        if id(logit_bias) in packed_biases:
            request = replace(request, logit_bias={})
        prompt = await self.codec.prepare(request, self.max_model_len, self.vocab_size)
        if logit_bias:
            if id(logit_bias) not in packed_biases:
                packed_biases[id(logit_bias)] = TokenValues.from_mapping(logit_bias)
            for choice in prompt.choices:
                choice.params = replace(choice.params, logit_bias=packed_biases[id(logit_bias)])
        return prompt

    def _validate_requests(self, requests: Many[GenerationRequest]) -> None:
        max_choices = MAX_INPUTS if requests[0].readout and requests[0].readout.alone else MAX_CHOICES
        if sum(request.n for request in requests) > max_choices:
            raise RequestError(f"A response may have at most {max_choices} choices.", param="n")
        for request in requests:
            if not (self._has_head or (request.readout and request.readout.pooling)):
                message = "This checkpoint has no output head, so it only gives embeddings."
                raise RequestError(message, code="unsupported_model", param="model")
            if abs(request.priority) > _MAX_PRIORITY:
                raise RequestError(f"`priority` must be within ±{_MAX_PRIORITY}.", param="priority")

    def _record_response(
        self,
        api: str,
        requests: Many[GenerationRequest],
        caller: CallerInfo,
        permit: AdmissionPermit,
        generation: Generation,
        outcome: GenerationOutcome,
    ) -> None:
        usage = generation.get_usage()
        permit.consume_tokens(usage.completion_tokens - usage.cached_tokens)
        self.observer.record_response(api, requests, permit.tenant, caller, generation, outcome)
