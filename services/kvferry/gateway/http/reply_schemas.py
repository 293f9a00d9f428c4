"""Reply schemas for the OpenAPI document. Handlers build dicts, which tests validate against these types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvferry.gateway.http.call import JsonObject
from kvferry.gateway.http.status import OutcomeRequest
from kvferry.receipts.receipt import Receipt

_FinishReason = Literal["stop", "length", "tool_calls"]
_UnixTime = Annotated[int, Meta(description="Unix time in seconds.")]
_TokenIds = Annotated[list[int] | None, Meta(description="With `return_token_ids`.")]
_AdminOnly = Meta(description="For an admin key, or a server's only tenant.")


class ErrorDetail(Struct):
    message: str
    type: str
    param: Annotated[str | None, Meta(description="The request field at fault.")] = None
    code: str | None = None


class ErrorReply(Struct):
    """The body of any status other than 200. The Messages routes add `type: "error"`."""

    error: ErrorDetail


class CachedTokens(Struct):
    cached_tokens: Annotated[int, Meta(description="Prefix cache hits.")]


class ReasoningTokens(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: CachedTokens | None = None
    completion_tokens_details: ReasoningTokens | None = None


class _Envelope(Struct, kw_only=True):
    id: Annotated[str, Meta(description="Also the id of its receipt.")]
    object: str
    created: _UnixTime
    model: str
    usage: Annotated[CompletionUsage | None, Meta(description="In a stream, as `stream_options` asks.")] = (
        None
    )


class TokenLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["TokenLogprob"] | None = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None


class ReplyFunction(Struct, kw_only=True):
    name: str | None = None
    arguments: Annotated[str, Meta(description="JSON text.")]


class ReplyToolCall(Struct, kw_only=True):
    """In a stream, only a call's first delta has `id`, `type` and `function.name`."""

    index: Annotated[int | None, Meta(description="Only in a stream.")] = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: ReplyFunction


class AssistantMessage(Struct):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: Annotated[str | None, Meta(description="The same as `reasoning`.")] = None
    refusal: None = None
    tool_calls: list[ReplyToolCall] | None = None


class _Choice(Struct, kw_only=True):
    index: int
    finish_reason: _FinishReason | None
    token_ids: _TokenIds = None


class ChatChoice(_Choice, kw_only=True):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Envelope, kw_only=True):
    choices: list[ChatChoice]
    prompt_token_ids: _TokenIds = None


class ChatChunkChoice(_Choice, kw_only=True):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None


class ChatCompletionChunk(_Envelope, kw_only=True):
    """The stream ends with `data: [DONE]`."""

    choices: list[ChatChunkChoice]
    prompt_token_ids: _TokenIds = None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: Annotated[list[int], Meta(description="Where each token starts in `text`, in code points.")]


class CompletionChoice(_Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: _TokenIds = None
    prompt_logprobs: Annotated[
        list[JsonObject | None] | None, Meta(description="By token id, as in vLLM.")
    ] = None


class Completion(_Envelope, kw_only=True):
    """Also a chunk of a stream, which ends with `data: [DONE]`."""

    choices: list[CompletionChoice]


class Embedding(Struct):
    object: str
    index: int
    embedding: Annotated[list[float] | str, Meta(description="A string is base64 of float32 values.")]


class EmbeddingList(_Envelope, kw_only=True):
    data: list[Embedding]


class OutputPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[JsonObject] | None = None
    logprobs: list[TokenLogprob] | None = None


class StoredItem(Struct):
    """A message, reasoning, a call or a call's output. It is accepted back as input."""

    id: str
    type: str
    status: Literal["in_progress", "completed", "incomplete"]
    role: str | None = None
    content: list[OutputPart] | None = None
    summary: list[OutputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | None = None


class ItemList(Struct):
    object: str
    data: list[StoredItem]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: CachedTokens
    output_tokens_details: ReasoningTokens


class ResponseObject(Struct):
    """It also repeats the request's settings, such as `instructions`, `tools` and `metadata`."""

    id: str
    object: str
    created_at: _UnixTime
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: JsonObject | None
    incomplete_details: JsonObject | None
    output: list[StoredItem]
    usage: ResponseUsage | None
    store: bool


class ResponseEvent(Struct):
    """An event of OpenAI's Responses stream. `type` decides which other fields it has."""

    type: Annotated[str, Meta(description="Such as `response.output_text.delta` or `response.completed`.")]
    sequence_number: int
    response: ResponseObject | None = None
    item: StoredItem | None = None
    item_id: str | None = None
    output_index: int | None = None
    delta: str | None = None


class ConversationObject(Struct):
    id: str
    object: str
    created_at: _UnixTime
    metadata: dict[str, str | None]


class ReplyBlock(Struct):
    type: Literal["text", "thinking", "tool_use"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None


class MessageUsage(Struct):
    input_tokens: Annotated[int, Meta(description="Excludes `cache_read_input_tokens`.")]
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageObject(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(Struct):
    """An event of Anthropic's Messages stream. `type` decides which other fields it has."""

    type: Annotated[str, Meta(description="Such as `content_block_delta` or `message_stop`.")]
    message: MessageObject | None = None
    index: int | None = None
    content_block: ReplyBlock | None = None
    delta: JsonObject | None = None
    usage: MessageUsage | None = None


class InputTokenCount(Struct):
    input_tokens: int


class Tokenization(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: Annotated[list[str] | None, Meta(description="With `return_token_strs`.")] = None


class Detokenization(Struct):
    prompt: str


class Deletion(Struct):
    id: str
    object: str
    deleted: bool


class LoadedAdapter(Struct):
    id: str
    object: str
    digest: Annotated[str, Meta(description="SHA-256 over the adapter's files.")]


class ModelObject(Struct):
    """It also has the fields that Anthropic's clients read."""

    id: str
    object: str
    created: _UnixTime
    owned_by: str
    parent: Annotated[str | None, Meta(description="An adapter's base model.")]
    max_model_len: int


class ModelList(Struct):
    object: str
    data: list[ModelObject]
    has_more: bool


class Totals(Struct):
    responses: int
    cached_tokens: int
    remote_tokens: Annotated[int, Meta(description="Prompt tokens that a prefill worker computed.")]
    local_tokens: Annotated[int, Meta(description="Prompt tokens that a decode worker computed.")]
    output_tokens: int
    transfers: int
    failed_transfers: int
    transfer_blocks: int
    transfer_bytes: int
    transfer_us: int


class WorkerStatus(Struct):
    id: str
    role: str
    alive: bool
    running: Annotated[int | None, _AdminOnly] = None
    waiting: Annotated[int | None, _AdminOnly] = None
    blocks_total: Annotated[int | None, _AdminOnly] = None
    blocks_in_use: Annotated[int | None, _AdminOnly] = None
    blocks_cached: Annotated[int | None, _AdminOnly] = None


class ClusterStatus(Struct):
    run_id: str
    ready: bool
    prefill_at: str
    block_size: int
    max_model_len: int
    workers: list[WorkerStatus]
    totals: Annotated[Totals, Meta(description="Of the caller's tenant.")]
    recent_receipts: list[JsonObject]
    cluster_totals: Annotated[Totals | None, _AdminOnly] = None
    stores: Annotated[list[WorkerStatus] | None, _AdminOnly] = None


class TenantStatus(Struct):
    name: str
    admin: bool
    running: int
    max_concurrent_requests: int | None
    requests_per_minute: float | None
    tokens_per_minute: float | None
    totals: Totals


class TenantList(Struct):
    object: str
    data: list[TenantStatus]


class ProbeStatus(Struct):
    status: str


_CONVERSATION = "/v1/conversations/{conversation_id}"
# By method and path: one type for each of the operation's `replies`. A stream's type is that of one event.
REPLY_TYPES: dict[tuple[str, str], tuple[Any, ...]] = {
    ("POST", "/v1/chat/completions"): (ChatCompletion, ChatCompletionChunk),
    ("POST", "/v1/completions"): (Completion, Completion),
    ("POST", "/v1/embeddings"): (EmbeddingList,),
    ("POST", "/v1/responses"): (ResponseObject, ResponseEvent),
    ("POST", "/v1/responses/input_tokens"): (InputTokenCount,),
    ("GET", "/v1/responses/{response_id}"): (ResponseObject,),
    ("DELETE", "/v1/responses/{response_id}"): (Deletion,),
    ("GET", "/v1/responses/{response_id}/input_items"): (ItemList,),
    ("POST", "/v1/conversations"): (ConversationObject,),
    ("GET", _CONVERSATION): (ConversationObject,),
    ("POST", _CONVERSATION): (ConversationObject,),
    ("DELETE", _CONVERSATION): (Deletion,),
    ("POST", _CONVERSATION + "/items"): (ItemList,),
    ("GET", _CONVERSATION + "/items"): (ItemList,),
    ("GET", _CONVERSATION + "/items/{item_id}"): (StoredItem,),
    ("DELETE", _CONVERSATION + "/items/{item_id}"): (ConversationObject,),
    ("POST", "/v1/messages"): (MessageObject, MessageEvent),
    ("POST", "/v1/messages/count_tokens"): (InputTokenCount,),
    ("POST", "/tokenize"): (Tokenization,),
    ("POST", "/detokenize"): (Detokenization,),
    ("POST", "/v1/load_lora_adapter"): (LoadedAdapter,),
    ("POST", "/v1/unload_lora_adapter"): (Deletion,),
    ("GET", "/v1/models"): (ModelList,),
    ("GET", "/v1/models/{model}"): (ModelObject,),
    ("GET", "/v1/cluster"): (ClusterStatus,),
    ("GET", "/v1/receipts/{response_id}"): (Receipt,),
    ("POST", "/v1/outcomes"): (OutcomeRequest,),
    ("GET", "/v1/tenants"): (TenantList,),
    ("GET", "/health"): (ProbeStatus,),
    ("GET", "/ready"): (ProbeStatus,),
    ("GET", "/metrics"): (str,),
}
