"""Handles the admitted calls of `ReadoutService`."""

import asyncio
from functools import partial

from msgspec.structs import replace

from kvferry.chat.request import GenerationRequest
from kvferry.core.errors import RequestError
from kvferry.gateway import pooling
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.grpc.responses import to_logprob, to_usage
from kvferry.gateway.grpc.status import Context
from kvferry.gateway.grpc.transport import read_message
from kvferry.gateway.limits import MAX_VALUES
from kvferry.gateway.pooling import PromptInput
from kvferry.gateway.service import ChatService
from kvferry.v1 import readouts_pb2 as pb


def _parse_inputs(call: pb.EmbedRequest | pb.ScoreRequest) -> list[PromptInput]:
    pooling.check_input_count(len(call.inputs), "inputs")
    if sum(len(item.token_ids) for item in call.inputs) > MAX_VALUES:
        raise RequestError(
            f"The inputs have more than {MAX_VALUES} token ids.", code="too_many", param="inputs"
        )
    if any(item.text and item.token_ids for item in call.inputs):
        raise RequestError("An input has both `text` and `token_ids`.", param="inputs")
    return [item.text or tuple(item.token_ids) for item in call.inputs]


def _build_base_request(call: pb.EmbedRequest | pb.ScoreRequest, tenant: str) -> GenerationRequest:
    return GenerationRequest(
        model=call.model or None, cache_salt=call.cache_salt, priority=call.priority, tenant=tenant
    )


async def handle_embed(service: ChatService, context: Context, permit: AdmissionPermit) -> pb.EmbedResponse:
    call, inputs = await read_message(
        context, pb.EmbedRequest, permit, lambda call: (call, _parse_inputs(call))
    )
    generation, vectors = await pooling.compute_embeddings(
        service,
        permit,
        _build_base_request(call, permit.tenant),
        inputs,
        api="grpc",
        dimensions=call.dimensions if call.HasField("dimensions") else None,
        normalize=call.normalize if call.HasField("normalize") else None,
    )
    build_response = partial(
        pb.EmbedResponse, id=generation.id, model=generation.model, usage=to_usage(generation.get_usage())
    )
    return await asyncio.to_thread(
        build_response, embeddings=(pb.Embedding(values=vector.tolist()) for vector in vectors)
    )


async def handle_score(service: ChatService, context: Context, permit: AdmissionPermit) -> pb.ScoreResponse:
    call, inputs = await read_message(
        context, pb.ScoreRequest, permit, lambda call: (call, _parse_inputs(call))
    )
    readout = pooling.make_scoring_params(call.top_logprobs, "top_logprobs", start=call.context_tokens)
    base_request = replace(_build_base_request(call, permit.tenant), max_tokens=1, readout=readout)
    requests = [replace(base_request, prompt=prompt) for prompt in inputs]
    with await service.start_generation(
        *requests, permit=permit, api="grpc", id_prefix="score-"
    ) as generation:
        results = await pooling.collect_pooling_outputs(generation)

    def build_response() -> pb.ScoreResponse:
        response = pb.ScoreResponse(
            id=generation.id, model=generation.model, usage=to_usage(generation.get_usage())
        )
        for tokens, output in zip(generation.prompts, results, strict=True):
            score = response.scores.add(greedy=True)
            for rank, entry in pooling.iter_prompt_logprobs(
                output, tokens, readout, service.codec.token_bytes
            ):
                score.logprobs.append(to_logprob(entry))
                score.total_logprob += entry.logprob
                score.greedy &= rank == 1
        return response

    return await asyncio.to_thread(build_response)
