"""Keys, expiry and byte accounting of a tenant's records.

A record is the key `kvferry:PREFIX:TENANT:ID` and, for a conversation, that key with `:items` and `:order`.
`kvferry:PREFIX:TENANT:sizes` is a hash of each record's bytes and their `total`. `kvferry:PREFIX:TENANT:due`
is a sorted set of the time at which each record may have expired.
"""

import re
from typing import Any

from kvferry.core.errors import RequestError
from kvferry.gateway.storage.connection import RedisArgument, StorageConnection
from kvferry.gateway.storage.records import MAX_RECORD_BYTES, make_not_found_error, make_storage_full_error

_RECORD_ID = re.compile("(conv|resp)_[0-9a-f]{32}")
_NOT_FOUND, _OVER_QUOTA, _TOO_LARGE = -1, -2, -3

# Precedes every script. The script's own arguments start at ARGV[4].
_PRELUDE = f"""
local record, sizes, due = unpack(KEYS)
local ttl, max_tenant_bytes, max_record_bytes = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local NOT_FOUND = {_NOT_FOUND}
local function get_size(key) return tonumber(redis.call('HGET', sizes, key) or 0) end
local function add_size(key, bytes)
  redis.call('HINCRBY', sizes, key, string.format('%d', bytes))
  redis.call('HINCRBY', sizes, 'total', string.format('%d', bytes))
end
local function remove_size(key)
  local bytes = get_size(key)
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', due, key)
  if bytes > 0 then redis.call('HINCRBY', sizes, 'total', string.format('%d', -bytes)) end
end
local function restart_expiry(key)
  for _, name in ipairs({{key, key .. ':items', key .. ':order', sizes, due}}) do
    redis.call('EXPIRE', name, ttl)
  end
end
-- For reads: most cause no fsync, and none fails on a full disk.
local function renew_expiry(key)
  if math.abs(ttl - redis.call('TTL', key)) >= math.min(60, ttl / 100) then pcall(restart_expiry, key) end
end
-- Charges `bytes` to the record, or returns an error code.
local function reserve_bytes(bytes)
  if get_size(record) + bytes > max_record_bytes then return {_TOO_LARGE} end
  -- Redis checks maxmemory only at a script's first write, which must therefore be one that allocates.
  redis.call('HINCRBY', sizes, 'total', 0)
  local now = tonumber(redis.call('TIME')[1])
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, 256)) do
    local remaining = redis.call('TTL', key)
    if remaining == -2 then remove_size(key)
    else redis.call('ZADD', due, now + math.max(remaining, 1), key) end
  end
  redis.call('EXPIRE', sizes, ttl)
  if get_size('total') + bytes > max_tenant_bytes then return {_OVER_QUOTA} end
  add_size(record, bytes)
  redis.call('ZADD', due, now + ttl, record)
end
"""
_DELETE = """
if redis.call('UNLINK', record, record .. ':items', record .. ':order') == 0 then return NOT_FOUND end
remove_size(record)
"""


class StorageQuota:
    """Runs scripts on one kind of record. A write that exceeds the quota is rejected; nothing is evicted."""

    def __init__(
        self, connection: StorageConnection, prefix: str, kind: str, max_tenant_bytes: int, ttl_s: int
    ) -> None:
        self._connection = connection
        self._prefix, self._kind = prefix, kind
        self._max_tenant_bytes, self._ttl_s = max_tenant_bytes, ttl_s

    async def read_record(self, script: str, tenant: str, record_id: str, *arguments: RedisArgument) -> Any:
        reply = await self._connection.read(*self._build_command(script, tenant, record_id, arguments))
        return self._check_reply(reply, record_id)

    async def write_record(self, script: str, tenant: str, record_id: str, *arguments: RedisArgument) -> Any:
        reply = await self._connection.write(*self._build_command(script, tenant, record_id, arguments))
        return self._check_reply(reply, record_id)

    async def delete_record(self, tenant: str, record_id: str) -> None:
        await self.write_record(_DELETE, tenant, record_id)

    def _build_command(
        self, script: str, tenant: str, record_id: str, arguments: tuple[RedisArgument, ...]
    ) -> tuple[str, list[str], list[RedisArgument]]:
        if not ((match := _RECORD_ID.fullmatch(record_id)) and match[1] == self._prefix):
            raise make_not_found_error(self._kind, record_id)
        keys = [f"kvferry:{self._prefix}:{tenant}:{name}" for name in (record_id, "sizes", "due")]
        return _PRELUDE + script, keys, [self._ttl_s, self._max_tenant_bytes, MAX_RECORD_BYTES, *arguments]

    def _check_reply(self, reply: Any, record_id: str) -> Any:
        if reply == _NOT_FOUND:
            raise make_not_found_error(self._kind, record_id)
        if reply == _OVER_QUOTA:
            raise make_storage_full_error(
                f"This tenant's {self._kind}s would exceed their limit of {self._max_tenant_bytes} bytes "
                "(--max-stored-mb). Delete some, or let them expire."
            )
        if reply == _TOO_LARGE:
            raise RequestError(f"A {self._kind} may hold at most {MAX_RECORD_BYTES} bytes.", code="too_large")
        return reply
