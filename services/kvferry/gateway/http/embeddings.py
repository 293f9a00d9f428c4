"""OpenAI's Embeddings API."""

import asyncio
from base64 import b64encode
from typing import Annotated, Literal

from msgspec import Meta, Raw

from kvferry.chat.request import GenerationRequest
from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.http.call import CallContext, JsonObject, Operation, encode_json
from kvferry.gateway.http.choices import build_envelope
from kvferry.gateway.http.completions import Prompts, split_prompts
from kvferry.gateway.http.fields import OPENAI_HINTS, CacheSalt
from kvferry.gateway.pooling import check_input_count, compute_embeddings


class EmbeddingRequest(RequestBody, kw_only=True):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, Meta(description="Truncate each vector to this length.")] = None
    normalize: Annotated[bool | None, Meta(description="Scale to length 1. Default: the model's.")] = None
    cache_salt: CacheSalt = ""
    priority: Annotated[int, Meta(description="Lower values are scheduled first.")] = 0

    ignored_fields = OPENAI_HINTS
    neutral_values = {"add_special_tokens": (True,)}


async def create_embeddings(call: CallContext, body: EmbeddingRequest) -> JsonObject:
    """Embed each input, with OpenAI's Embeddings API."""
    inputs = await call.run_sized_task(split_prompts, body.input, "`input`")
    check_input_count(len(inputs), "input")
    assert call.permit
    base_request = GenerationRequest(
        model=body.model, cache_salt=body.cache_salt, priority=body.priority, tenant=call.tenant
    )
    generation, vectors = await compute_embeddings(
        call.service,
        call.permit,
        base_request,
        inputs,
        api="embeddings",
        dimensions=body.dimensions,
        normalize=body.normalize,
    )

    def encode_embedding(index: int) -> Raw:
        """Encode one vector, so that a large batch never holds the GIL for long."""
        vector, is_base64 = vectors[index], body.encoding_format == "base64"
        value = b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        return Raw(encode_json({"object": "embedding", "index": index, "embedding": value}))

    data = await asyncio.to_thread(lambda: [*map(encode_embedding, range(len(vectors)))])
    num_tokens = generation.get_usage().prompt_tokens
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return build_envelope(generation, "list") | {"data": data, "usage": usage}


OPERATIONS = [Operation("POST", "/v1/embeddings", create_embeddings, EmbeddingRequest)]
