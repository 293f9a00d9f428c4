"""Computes embeddings and prompt logprobs for the HTTP and gRPC APIs."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from kvferry.chat.events import LOWEST_LOGPROB, Logprob
from kvferry.chat.request import GenerationRequest
from kvferry.core.errors import RequestError
from kvferry.core.messages import MAX_TOP_LOGPROBS
from kvferry.core.pooling import PoolingOutput, PoolingParams
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.generation import Generation
from kvferry.gateway.service import MAX_INPUTS, ChatService

PromptInput = str | tuple[int, ...]
PREFILL_ONLY = PoolingParams(start=1 << 31)  # Scores no token, as `start` exceeds every prompt length.


def check_input_count(count: int, param: str) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise RequestError(f"`{param}` must hold 1 to {MAX_INPUTS} inputs, not {count}.", param=param)


def make_scoring_params(top: int, param: str, *, start: int = 1, alone: bool = True) -> PoolingParams:
    if not 0 <= top <= MAX_TOP_LOGPROBS:
        raise RequestError(f"`{param}` must be between 0 and {MAX_TOP_LOGPROBS}, not {top}.", param=param)
    return PoolingParams(start=max(start, 1), top=top, alone=alone)


async def collect_pooling_outputs(generation: Generation) -> list[PoolingOutput]:
    """Wait for prefill-only sequences, each of which has exactly one output."""
    try:
        for sequence in generation.sequences:
            await sequence.read_events()
    except RequestError:
        generation.close("failed")
        raise
    generation.close("completed")
    return [sequence.pooling_output or PoolingOutput() for sequence in generation.sequences]


async def compute_embeddings(
    service: ChatService,
    permit: AdmissionPermit,
    base_request: GenerationRequest,
    inputs: Sequence[PromptInput],
    *,
    api: str,
    dimensions: int | None,
    normalize: bool | None,
) -> tuple[Generation, list[npt.NDArray[np.float32]]]:
    """Embed `inputs`. `base_request` has the settings that all of them share."""
    if dimensions is not None and dimensions < 1:
        raise RequestError("`dimensions` must be at least 1.", param="dimensions")
    if not all(inputs):  # The tokenizer's BOS or EOS would otherwise hide an empty input.
        raise RequestError("An input is empty.", param="input")
    pooler = service.codec.get_pooler_config()
    requests = [pooler.build_request(base_request, prompt) for prompt in inputs]
    with await service.start_generation(*requests, permit=permit, api=api, id_prefix="embd-") as generation:
        results = await collect_pooling_outputs(generation)
    return generation, await asyncio.to_thread(
        lambda: [pooler.to_embedding(output, dimensions, normalize) for output in results]
    )


def iter_prompt_logprobs(
    output: PoolingOutput,
    tokens: Sequence[int],
    readout: PoolingParams,
    token_bytes: Callable[[int], bytes],
) -> Iterator[tuple[int, Logprob]]:
    """Yield the rank (1 is the most likely) and logprobs of each token from `readout.start` onwards.

    This is a generator because the objects take about 1 KB per token.
    """
    values = np.frombuffer(output.values, np.float32).reshape(-1, 1 + readout.top).clip(LOWEST_LOGPROB)
    ids = np.frombuffer(output.ids, np.int32).reshape(values.shape)
    for token, row, ranked in zip(tokens[readout.start :], values, ids, strict=True):
        (token_logprob, *logprobs), (rank, *top_ids) = row.tolist(), ranked.tolist()
        top = [
            Logprob(top_id, token_bytes(top_id), value)
            for top_id, value in zip(top_ids, logprobs, strict=True)
        ]
        yield rank, Logprob(token, token_bytes(token), token_logprob, top)
