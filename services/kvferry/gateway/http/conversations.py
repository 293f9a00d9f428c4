"""OpenAI's Conversations API: lists of items that `/v1/responses` reads and extends."""

from typing import Annotated

from msgspec import Meta

from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.http.call import CallContext, JsonObject, Operation
from kvferry.gateway.http.fields import Metadata
from kvferry.gateway.http.items import Item, add_replacement_ids, format_item_list, parse_page_query
from kvferry.gateway.http.responses.history import resolve_items
from kvferry.gateway.storage.conversations import ConversationHeader, NewItem

NewItems = Annotated[list[Item], Meta(max_length=20)]


class CreateConversationRequest(RequestBody, kw_only=True):
    metadata: Metadata = {}
    items: NewItems = []


class UpdateConversationRequest(RequestBody, kw_only=True):
    metadata: Metadata = {}


class AddItemsRequest(RequestBody, kw_only=True):
    items: NewItems


def _format_conversation(header: ConversationHeader) -> JsonObject:
    return {
        "id": header.id,
        "object": "conversation",
        "created_at": header.created_at,
        "metadata": header.metadata,
    }


async def _convert_items(call: CallContext, items: list[Item]) -> list[NewItem]:
    return add_replacement_ids(await resolve_items(call, items, [], "items"))


def _get_conversation_key(call: CallContext) -> tuple[str, str]:
    return call.tenant, call.http.path_params["conversation_id"]


async def create_conversation(call: CallContext, body: CreateConversationRequest) -> JsonObject:
    """Create a conversation with up to 20 items."""
    items = await _convert_items(call, body.items)
    return _format_conversation(await call.store.conversations.create(call.tenant, body.metadata, items))


async def get_conversation(call: CallContext) -> JsonObject:
    """Return a conversation's metadata."""
    return _format_conversation(await call.store.conversations.get_header(*_get_conversation_key(call)))


async def update_conversation(call: CallContext, body: UpdateConversationRequest) -> JsonObject:
    """Merge keys into a conversation's metadata. Null removes a key."""
    return _format_conversation(
        await call.store.conversations.update_metadata(*_get_conversation_key(call), body.metadata)
    )


async def delete_conversation(call: CallContext) -> JsonObject:
    """Delete a conversation and its items."""
    tenant, conversation_id = _get_conversation_key(call)
    await call.store.conversations.delete(tenant, conversation_id)
    return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}


async def add_items(call: CallContext, body: AddItemsRequest) -> JsonObject:
    """Append up to 20 items."""
    items = await _convert_items(call, body.items)
    return format_item_list(await call.store.conversations.append_items(*_get_conversation_key(call), items))


async def list_items(call: CallContext) -> JsonObject:
    """Return a page of a conversation's items, newest first unless `order=asc`."""
    query = parse_page_query(call.http.query_params)
    return format_item_list(*await call.store.conversations.list_items(*_get_conversation_key(call), query))


async def get_item(call: CallContext) -> JsonObject:
    """Return one item of a conversation."""
    return await call.store.conversations.get_item(
        *_get_conversation_key(call), call.http.path_params["item_id"]
    )


async def delete_item(call: CallContext) -> JsonObject:
    """Remove one item from a conversation."""
    return _format_conversation(
        await call.store.conversations.delete_item(
            *_get_conversation_key(call), call.http.path_params["item_id"]
        )
    )


_CONVERSATION_PATH = "/v1/conversations/{conversation_id}"
OPERATIONS = [
    Operation("POST", "/v1/conversations", create_conversation, CreateConversationRequest),
    Operation("GET", _CONVERSATION_PATH, get_conversation),
    Operation("POST", _CONVERSATION_PATH, update_conversation, UpdateConversationRequest),
    Operation("DELETE", _CONVERSATION_PATH, delete_conversation),
    Operation("POST", _CONVERSATION_PATH + "/items", add_items, AddItemsRequest),
    Operation("GET", _CONVERSATION_PATH + "/items", list_items, query=("order", "after", "limit")),
    Operation("GET", _CONVERSATION_PATH + "/items/{item_id}", get_item),
    Operation("DELETE", _CONVERSATION_PATH + "/items/{item_id}", delete_item),
]
