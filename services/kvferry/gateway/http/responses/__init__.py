"""OpenAI's Responses API."""

from kvferry.gateway.http.body import make_unsupported_error
from kvferry.gateway.http.call import JSON_OR_EVENTS, CallContext, EventStream, JsonObject, Operation
from kvferry.gateway.http.items import format_item_list, parse_page_query
from kvferry.gateway.http.responses.history import ResponseHistory
from kvferry.gateway.http.responses.reply import ResponseWriter
from kvferry.gateway.http.responses.request import ResponsesRequest
from kvferry.gateway.http.responses.tools import ToolSet
from kvferry.gateway.storage.responses import StoredResponse


async def create_response(call: CallContext, body: ResponsesRequest) -> JsonObject | EventStream:
    """Continue a chat, with OpenAI's Responses API."""
    tool_set, history = ToolSet(body.tools), await ResponseHistory.load(call, body)
    if body.store or body.conversation_id:
        await call.store.check_writable()  # Fails before generation, and before a stream's status 200.
    request = await call.run_sized_task(
        body.to_request, history.previous_items + history.input_items, tool_set
    )
    generation = await call.start_generation(request, api="responses", id_prefix="resp_")
    writer = ResponseWriter(generation, history, tool_set)
    if body.stream:
        return EventStream(writer.stream_events(), writer.encode_error_event)
    await writer.run()
    return writer.response


async def count_input_tokens(call: CallContext, body: ResponsesRequest) -> JsonObject:
    """Return the number of prompt tokens that `/v1/responses` would use for this body."""
    history = await ResponseHistory.load(call, body)
    request = await call.run_sized_task(
        body.to_request, history.previous_items + history.input_items, ToolSet(body.tools)
    )
    tokens = await call.tokenize(request)
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


async def _load_stored_response(call: CallContext) -> StoredResponse:
    return await call.store.responses.get(call.tenant, call.http.path_params["response_id"])


async def get_response(call: CallContext) -> JsonObject:
    """Return a stored response."""
    if call.http.query_params.get("stream") == "true":
        raise make_unsupported_error("stream", "A stored response cannot be streamed.")
    return (await _load_stored_response(call)).response


async def list_input_items(call: CallContext) -> JsonObject:
    """Return a page of a stored response's own input items, newest first unless `order=asc`."""
    query = parse_page_query(call.http.query_params)
    return format_item_list(*query.select_items((await _load_stored_response(call)).input))


async def delete_response(call: CallContext) -> JsonObject:
    """Delete a stored response. Responses that continued it can then no longer be continued."""
    response_id = call.http.path_params["response_id"]
    await call.store.responses.delete(call.tenant, response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


_RESPONSE_PATH = "/v1/responses/{response_id}"
OPERATIONS = [
    Operation("POST", "/v1/responses", create_response, ResponsesRequest, replies=JSON_OR_EVENTS),
    Operation("POST", "/v1/responses/input_tokens", count_input_tokens, ResponsesRequest),
    Operation("GET", _RESPONSE_PATH, get_response),
    Operation("DELETE", _RESPONSE_PATH, delete_response),
    Operation("GET", _RESPONSE_PATH + "/input_items", list_input_items, query=("order", "after", "limit")),
]
