"""OpenAI's Chat Completions API."""

from kvferry.gateway.aggregation import aggregate_events
from kvferry.gateway.http.call import JSON_OR_EVENTS, CallContext, EventStream, JsonObject, Operation
from kvferry.gateway.http.chat.reply import build_chat_completion, stream_chat_chunks
from kvferry.gateway.http.chat.request import ChatCompletionRequest
from kvferry.gateway.http.choices import encode_error_event


async def create_chat_completion(call: CallContext, body: ChatCompletionRequest) -> JsonObject | EventStream:
    """Continue a chat, with OpenAI's Chat Completions API."""
    generation = await call.start_generation(
        await call.run_sized_task(body.to_request), api="chat", id_prefix="chatcmpl-"
    )
    if body.stream:
        return EventStream(stream_chat_chunks(generation, body), encode_error_event)
    return build_chat_completion(generation, await aggregate_events(generation), body)


OPERATIONS = [
    Operation(
        "POST", "/v1/chat/completions", create_chat_completion, ChatCompletionRequest, replies=JSON_OR_EVENTS
    )
]
