"""Loads the items that precede a response, and stores the response for later requests."""

import re
from dataclasses import dataclass
from itertools import takewhile

from kvferry.core.errors import RequestError
from kvferry.gateway.http.call import CallContext, JsonObject
from kvferry.gateway.http.items import ID_PREFIXES, Item, add_replacement_ids, assign_unique_ids
from kvferry.gateway.http.responses.request import ResponsesRequest
from kvferry.gateway.storage.conversations import PageQuery
from kvferry.gateway.storage.records import make_not_found_error
from kvferry.gateway.storage.responses import StoredResponse

_ITEM_BYTES = 256  # Added to `call.body_size` per loaded item, so that a thread processes a long history.


def make_output_item_id(response_id: str, kind: str, index: int) -> str:
    """Return an ID that embeds `response_id`, so that resolving an `item_reference` needs no index."""
    return f"{ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{index}"


@dataclass
class ResponseHistory:
    call: CallContext
    body: ResponsesRequest
    previous_items: list[JsonObject]
    input_items: list[JsonObject]

    @classmethod
    async def load(cls, call: CallContext, body: ResponsesRequest) -> "ResponseHistory":
        previous_items: list[JsonObject] = []
        if body.conversation_id:
            previous_items = await _load_conversation(call, body.conversation_id)
        elif body.previous_response_id:
            previous_items = await _load_chain(call, body.previous_response_id)
        items = await resolve_items(call, body.items, previous_items, "input")
        return cls(
            call, body, previous_items, await call.run_sized_task(assign_unique_ids, items, previous_items)
        )

    @property
    def will_store(self) -> bool:
        return self.body.store is not False and self.call.store.is_configured

    async def save(self, response: JsonObject) -> None:
        """Store `response`. If that fails and the request left `store` unset, set `store: false` instead."""
        store, tenant = self.call.store, self.call.tenant
        # Generated input IDs also name this response, so that an `item_reference` finds their items.
        pairs = zip(self.body.items, self.input_items, strict=True)
        for index, (sent_item, item) in enumerate(pairs, len(response["output"])):
            if not sent_item.id:
                item["id"] = make_output_item_id(response["id"], item["type"], index)
        if conversation_id := self.body.conversation_id:
            new_items = add_replacement_ids(self.input_items + response["output"])
            items = await store.conversations.append_items(tenant, conversation_id, new_items)
            # A concurrent request may have taken one of the IDs.
            self.input_items, response["output"] = (
                items[: len(self.input_items)],
                items[len(self.input_items) :],
            )
        if self.will_store:
            record = StoredResponse(
                previous_id=self.body.previous_response_id, response=response, input=self.input_items
            )
            try:
                await store.responses.save(tenant, record)
            except RequestError:
                if self.body.store:
                    raise
                response["store"] = False


async def _load_conversation(call: CallContext, conversation_id: str) -> list[JsonObject]:
    items, _ = await call.store.conversations.list_items(call.tenant, conversation_id, PageQuery())
    call.body_size += _ITEM_BYTES * len(items)
    return items


async def _load_chain(call: CallContext, last_id: str) -> list[JsonObject]:
    """Return the items of the response `last_id` and of all responses before it."""
    try:
        chain = await call.store.responses.get_chain(call.tenant, last_id)
        chain_items = [item for record in chain for item in (*record.input, *record.response["output"])]
        call.body_size += _ITEM_BYTES * len(chain_items)
        if conversation := chain[0].response["conversation"]:
            chain_ids = {item["id"] for item in chain_items}
            items = await _load_conversation(call, conversation["id"])
            chain_items = [*takewhile(lambda item: item["id"] not in chain_ids, items), *chain_items]
    except RequestError as error:
        if error.status == 404:
            error.code, error.param = "previous_response_not_found", "previous_response_id"
        raise
    return chain_items


async def resolve_items(
    call: CallContext, items: list[Item], previous_items: list[JsonObject], param: str
) -> list[JsonObject]:
    """Return `items` in canonical form, resolving references to `previous_items` or stored responses."""
    items_by_id = await _resolve_references(
        call, [item.id or "" for item in items if item.is_reference], previous_items, param
    )
    return await call.run_sized_task(
        lambda: [
            items_by_id[item.id or ""] if item.is_reference else item.to_json(f"{param}[{i}]")
            for i, item in enumerate(items)
        ]
    )


async def _resolve_references(
    call: CallContext, item_ids: list[str], previous_items: list[JsonObject], param: str
) -> dict[str, JsonObject]:
    if not item_ids:
        return {}
    if len(set(item_ids)) < len(item_ids):  # A small request could otherwise expand to unbounded text.
        raise RequestError(f"`{param}` refers to one item more than once.", param=param)
    items_by_id = {item["id"]: item for item in previous_items}
    matches = [
        re.fullmatch(r"[a-z]+_([0-9a-f]{32})_\d+", item_id) for item_id in set(item_ids) - items_by_id.keys()
    ]
    for record in await call.store.responses.get_many(
        call.tenant, {f"resp_{match[1]}" for match in matches if match}
    ):
        items_by_id |= {item["id"]: item for item in (*record.input, *record.response["output"])}
    if missing := set(item_ids) - items_by_id.keys():
        raise make_not_found_error("item", min(missing))
    return items_by_id
