"""Conversations. An operation costs the size of the items that it touches, not that of the conversation.

Format 2 has three keys: a list that holds only the header, `:items`, a hash of item ID to JSON, and `:order`,
a sorted set of the IDs. The ID under which an item is stored overrides the one in its JSON.

Format 1 kept the items in the list, after the header. The first use of its items moves them to the other two
keys in atomic batches. In between, the conversation is the moved items followed by the rest of the list.
"""

import secrets
import time
from hashlib import sha1
from typing import NamedTuple

import msgspec
from msgspec import Struct

from kvferry.core.errors import RequestError
from kvferry.gateway.storage.connection import RedisArgument
from kvferry.gateway.storage.quota import StorageQuota
from kvferry.gateway.storage.records import (
    BATCH_BYTES,
    BATCH_ITEM_COUNT,
    FORMAT_VERSION,
    JsonObject,
    decode_record,
    make_not_found_error,
)

MAX_METADATA_PAIRS = 16
_HEADER_BYTES = 10240  # charged for Redis's overhead and for metadata, which may grow
_encode = msgspec.json.encode

_PRELUDE = """
local items, order = record .. ':items', record .. ':order'
local header = redis.call('LINDEX', record, 0)
local function has_item(id) return redis.call('HEXISTS', items, id) == 1 end
local function get_last_position()
  return tonumber(redis.call('ZREVRANGE', order, 0, 0, 'WITHSCORES')[2] or 0)
end
local function add_item(id, body, position)
  redis.call('HSET', items, id, body)
  redis.call('ZADD', order, position, id)
end
-- ARGV[first] onwards are triples of ID, replacement ID and JSON.
local function append_items(first, bytes)
  for index = first, #ARGV, 3 do bytes = bytes + #ARGV[index + 2] end
  local error_code = reserve_bytes(bytes)
  if error_code then return error_code end
  if not header then redis.call('RPUSH', record, ARGV[4]) end
  local ids, position = {}, get_last_position()
  for index = first, #ARGV, 3 do
    local id = has_item(ARGV[index]) and ARGV[index + 1] or ARGV[index]
    ids[#ids + 1] = id
    add_item(id, ARGV[index + 2], position + #ids)
  end
  restart_expiry(record)
  return ids
end
"""
_EXISTING = _PRELUDE + "if not header then return NOT_FOUND end\n"
_CREATE = _PRELUDE + f"return append_items(5, {_HEADER_BYTES} + #ARGV[4])"
_APPEND = _EXISTING + "return append_items(4, 0)"
_GET_HEADER = _EXISTING + "renew_expiry(record) return {header, redis.call('LLEN', record) - 1}"
_REPLACE_HEADER = f"""{_EXISTING}
if header ~= ARGV[4] then return 0 end
redis.call('LSET', record, 0, ARGV[5])
restart_expiry(record)
return 1
"""
_GET_ITEM = _EXISTING + "return redis.call('HGET', items, ARGV[4])"
_GET_POSITION = _EXISTING + "return redis.call('ZSCORE', order, ARGV[4])"
_GET_ITEMS = f"""{_EXISTING}
local command, start, finish, limit = unpack(ARGV, 4)
local entries = redis.call(command, order, start, finish, 'WITHSCORES', 'LIMIT', 0, limit + 1)
local rows, bytes = {{}}, 0
for index = 1, #entries, 2 do
  if bytes >= {BATCH_BYTES} or #rows == tonumber(limit) then return {{rows, 1}} end
  local body = redis.call('HGET', items, entries[index])
  rows[#rows + 1] = {{entries[index], entries[index + 1], body}}
  bytes = bytes + #body
end
return {{rows, 0}}
"""
_DELETE_ITEM = f"""{_EXISTING}
local bytes = redis.call('HSTRLEN', items, ARGV[4])
if redis.call('HDEL', items, ARGV[4]) == 0 then return 0 end
redis.call('ZREM', order, ARGV[4])
add_size(record, 0 - math.min(get_size(record), bytes))
restart_expiry(record)
return 1
"""
# Format 1 could hold an ID twice. `_list_unmigrated_items` derives the same replacement ID.
_MIGRATE_BATCH = f"""{_EXISTING}
local position, count, bytes = get_last_position(), 0, 0
while count < {BATCH_ITEM_COUNT} and bytes < {BATCH_BYTES} do
  local body = redis.call('LINDEX', record, count + 1)
  if not body then break end
  count, bytes = count + 1, bytes + #body
  local id = cjson.decode(body).id
  while has_item(id) do id = 'item_' .. redis.sha1hex(id .. ':' .. (position + count)) end
  add_item(id, body, position + count)
end
redis.call('LSET', record, count, (header:gsub('"format":%s*1', '"format":{FORMAT_VERSION}', 1)))
redis.call('LTRIM', record, count, -1)
restart_expiry(record)
return redis.call('LLEN', record) - 1
"""
_GET_UNMIGRATED = f"""{_EXISTING}
local rows = {{}}
for _, id in ipairs(redis.call('ZRANGE', order, 0, -1)) do
  rows[#rows + 1] = {{id, redis.call('HGET', items, id)}}
end
return {{rows, redis.call('LRANGE', record, 1, -1)}}
"""


class ConversationHeader(Struct, kw_only=True):
    format: int = FORMAT_VERSION
    id: str
    created_at: int
    metadata: dict[str, str]


class ItemPage(NamedTuple):
    items: list[JsonObject]
    has_more: bool


class PageQuery(Struct, frozen=True, kw_only=True):
    descending: bool = False
    after: str | None = None  # an item ID
    limit: int | None = None

    def select_items(self, items: list[JsonObject]) -> ItemPage:
        """Apply the query to all `items`, which are oldest first."""
        items = items[::-1] if self.descending else items
        start_index = 0 if self.after is None else _find_item_index(items, self.after) + 1
        selected = items[start_index:][: self.limit]
        return ItemPage(selected, has_more=start_index + len(selected) < len(items))


class NewItem(Struct):
    item: JsonObject
    replacement_id: str  # used if the conversation already has the item's ID


class ConversationStore:
    def __init__(self, quota: StorageQuota) -> None:
        self._quota = quota

    async def create(
        self, tenant: str, metadata: dict[str, str | None], items: list[NewItem]
    ) -> ConversationHeader:
        header = ConversationHeader(
            id=f"conv_{secrets.token_hex(16)}",
            created_at=int(time.time()),
            metadata=_merge_metadata({}, metadata),
        )
        await self._quota.write_record(_CREATE, tenant, header.id, _encode(header), *_encode_items(items))
        return header

    async def delete(self, tenant: str, conversation_id: str) -> None:
        await self._quota.delete_record(tenant, conversation_id)

    async def get_header(self, tenant: str, conversation_id: str) -> ConversationHeader:
        data, _ = await self._quota.read_record(_GET_HEADER, tenant, conversation_id)
        return decode_record(data, ConversationHeader)

    async def update_metadata(
        self, tenant: str, conversation_id: str, changes: dict[str, str | None]
    ) -> ConversationHeader:
        """Merge `changes` into the metadata. None removes a key."""
        while True:
            data, _ = await self._quota.read_record(_GET_HEADER, tenant, conversation_id)
            header = decode_record(data, ConversationHeader)
            header.metadata = _merge_metadata(header.metadata, changes)
            if await self._quota.write_record(
                _REPLACE_HEADER, tenant, conversation_id, data, _encode(header)
            ):
                return header

    async def append_items(self, tenant: str, conversation_id: str, items: list[NewItem]) -> list[JsonObject]:
        """Return the items with the IDs under which they were stored."""
        await self._migrate(tenant, conversation_id)
        if not items:
            return []
        item_ids = await self._quota.write_record(_APPEND, tenant, conversation_id, *_encode_items(items))
        return [new.item | {"id": item_id.decode()} for new, item_id in zip(items, item_ids, strict=True)]

    async def delete_item(self, tenant: str, conversation_id: str, item_id: str) -> ConversationHeader:
        header = await self._migrate(tenant, conversation_id)
        if not await self._quota.write_record(_DELETE_ITEM, tenant, conversation_id, item_id):
            raise make_not_found_error("item", item_id)
        return header

    async def get_item(self, tenant: str, conversation_id: str, item_id: str) -> JsonObject:
        if not await self._try_migrate(tenant, conversation_id):
            items = await self._list_unmigrated_items(tenant, conversation_id)
            return items[_find_item_index(items, item_id)]
        if (body := await self._quota.read_record(_GET_ITEM, tenant, conversation_id, item_id)) is None:
            raise make_not_found_error("item", item_id)
        return _decode_item(item_id, body)

    async def list_items(self, tenant: str, conversation_id: str, query: PageQuery) -> ItemPage:
        if not await self._try_migrate(tenant, conversation_id):
            return query.select_items(await self._list_unmigrated_items(tenant, conversation_id))
        command, start, end = (
            ("ZREVRANGEBYSCORE", b"+inf", b"-inf")
            if query.descending
            else ("ZRANGEBYSCORE", b"-inf", b"+inf")
        )
        if query.after is not None:
            position = await self._quota.read_record(_GET_POSITION, tenant, conversation_id, query.after)
            if position is None:
                raise make_not_found_error("item", query.after)
            start = b"(" + position
        items: list[JsonObject] = []
        has_more = True
        while has_more and len(items) != query.limit:
            count = min(BATCH_ITEM_COUNT, query.limit - len(items)) if query.limit else BATCH_ITEM_COUNT
            rows, has_more = await self._quota.read_record(
                _GET_ITEMS, tenant, conversation_id, command, start, end, count
            )
            for item_id, position, body in rows:
                items.append(_decode_item(item_id.decode(), body))
                start = b"(" + position
        return ItemPage(items, bool(has_more))

    async def _migrate(self, tenant: str, conversation_id: str) -> ConversationHeader:
        """Check the format, convert format 1, and return the header."""
        data, unmigrated_count = await self._quota.read_record(_GET_HEADER, tenant, conversation_id)
        header = decode_record(data, ConversationHeader)
        is_current = header.format == FORMAT_VERSION and not unmigrated_count
        while not is_current:
            is_current = not await self._quota.write_record(_MIGRATE_BATCH, tenant, conversation_id)
        return header

    async def _try_migrate(self, tenant: str, conversation_id: str) -> bool:
        """Return False if the storage is too full to migrate."""
        try:
            await self._migrate(tenant, conversation_id)
        except RequestError as error:
            if error.code != "storage_full":
                raise
            return False
        return True

    async def _list_unmigrated_items(self, tenant: str, conversation_id: str) -> list[JsonObject]:
        """Return all items as the migration would store them, without writing."""
        rows, unmigrated_bodies = await self._quota.read_record(_GET_UNMIGRATED, tenant, conversation_id)
        items = {item_id.decode(): _decode_item(item_id.decode(), body) for item_id, body in rows}
        for item in map(msgspec.json.decode, unmigrated_bodies):
            while item["id"] in items:
                digest = sha1(f"{item['id']}:{len(items) + 1}".encode(), usedforsecurity=False)
                item["id"] = f"item_{digest.hexdigest()}"
            items[item["id"]] = item
        return list(items.values())


def _find_item_index(items: list[JsonObject], item_id: str) -> int:
    for index, item in enumerate(items):
        if item["id"] == item_id:
            return index
    raise make_not_found_error("item", item_id)


def _encode_items(items: list[NewItem]) -> list[RedisArgument]:
    return [part for new in items for part in (new.item["id"], new.replacement_id, _encode(new.item))]


def _decode_item(item_id: str, body: bytes) -> JsonObject:
    return msgspec.json.decode(body, type=JsonObject) | {"id": item_id}


def _merge_metadata(metadata: dict[str, str], changes: dict[str, str | None]) -> dict[str, str]:
    merged = {key: value for key, value in (metadata | changes).items() if value is not None}
    if len(merged) > MAX_METADATA_PAIRS:
        raise RequestError(f"`metadata` may hold at most {MAX_METADATA_PAIRS} pairs.", param="metadata")
    return merged
