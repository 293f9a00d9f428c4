"""vLLM-compatible endpoints that tokenize and detokenize."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from kvferry.chat.request import GenerationRequest
from kvferry.core.errors import RequestError
from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.http.call import CallContext, JsonObject, Operation
from kvferry.gateway.http.chat.request import ChatCompletionRequest, ChatMessage
from kvferry.gateway.service import ChatService


class TokenizeRequest(ChatCompletionRequest, kw_only=True):
    """Either `prompt`, or the body of a chat completion."""

    messages: list[ChatMessage] = []
    prompt: str | None = None
    add_special_tokens: Annotated[bool, Meta(description="Add BOS to `prompt`. A template adds its own.")] = (
        True
    )
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, kw_only=True):
    model: str | None = None
    tokens: list[int]


def decode_tokens(service: ChatService, token_ids: Sequence[int]) -> str:
    """Detokenize `token_ids`, skipping the LM head's padding IDs, which can be sampled but have no text."""
    codec, model_ids = service.codec, range(service.vocab_size)
    return codec.detokenize([i for i in token_ids if i not in model_ids or codec.token_bytes(i)])


async def tokenize(call: CallContext, body: TokenizeRequest) -> JsonObject:
    """Return the token IDs of a text, or of a chat completion's rendered prompt."""
    service = call.service
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either `prompt` or `messages`.", param="prompt")
    raw_request = GenerationRequest(model=body.model, prompt=body.prompt, cache_salt=body.cache_salt)
    request = await call.run_sized_task(body.to_request) if body.messages else raw_request
    tokens = (await call.tokenize(request, body.add_special_tokens)).tolist()
    reply: JsonObject = {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens}
    if body.return_token_strs:
        reply["token_strs"] = [service.codec.token_bytes(token).decode(errors="replace") for token in tokens]
    return reply


async def detokenize(call: CallContext, body: DetokenizeRequest) -> JsonObject:
    """Return the text of token IDs."""
    service = call.service
    await service.resolve_model(body.model)
    return {"prompt": await call.run_sized_task(decode_tokens, service, body.tokens)}


OPERATIONS = [
    Operation("POST", "/tokenize", tokenize, TokenizeRequest),
    Operation("POST", "/detokenize", detokenize, DetokenizeRequest),
]
