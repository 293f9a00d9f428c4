"""Anthropic's Messages API."""

from kvferry.gateway.http.call import (
    JSON_OR_EVENTS,
    CallContext,
    EventStream,
    JsonObject,
    Operation,
    encode_named_event,
)
from kvferry.gateway.http.errors import format_anthropic_error
from kvferry.gateway.http.messages.reply import MessageWriter
from kvferry.gateway.http.messages.request import MessagesRequest


async def create_message(call: CallContext, body: MessagesRequest) -> JsonObject | EventStream:
    """Continue a chat, with Anthropic's Messages API."""
    request = await call.run_sized_task(body.to_request)
    generation = await call.start_generation(request, api="messages", id_prefix="msg_")
    writer = MessageWriter(generation, body)
    if body.stream:
        return EventStream(
            writer.stream_events(), lambda error: encode_named_event(format_anthropic_error(error))
        )
    await writer.run()
    return writer.message


async def count_tokens(call: CallContext, body: MessagesRequest) -> JsonObject:
    """Return the number of prompt tokens that `/v1/messages` would use for this body."""
    return {"input_tokens": len(await call.tokenize(await call.run_sized_task(body.to_request)))}


OPERATIONS = [
    Operation("POST", "/v1/messages", create_message, MessagesRequest, replies=JSON_OR_EVENTS),
    Operation("POST", "/v1/messages/count_tokens", count_tokens, MessagesRequest),
]
