"""Requests for embeddings and scores."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from kvferry.v1.readouts_pb2 import Input

Inputs = str | Iterable[str | Sequence[int]]  # One text, or several prompts, each a text or token IDs.


class _PoolingOptions(TypedDict, total=False):
    model: str
    cache_salt: str
    priority: int


class EmbedOptions(_PoolingOptions, total=False):
    """The fields of `kvferry.v1.EmbedRequest` other than `inputs`."""

    dimensions: int
    normalize: bool


class ScoreOptions(_PoolingOptions, total=False):
    """The fields of `kvferry.v1.ScoreRequest` other than `inputs`."""

    top_logprobs: int
    context_tokens: int


def to_inputs(inputs: Inputs) -> list[Input]:
    prompts = [inputs] if isinstance(inputs, str) else inputs
    return [Input(text=prompt) if isinstance(prompt, str) else Input(token_ids=prompt) for prompt in prompts]
