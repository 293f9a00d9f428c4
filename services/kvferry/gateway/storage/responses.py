"""Stored responses. Each is one JSON string that holds its own turn and the ID of the previous response."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from kvferry.core.errors import RequestError
from kvferry.gateway.limits import run_sized_task
from kvferry.gateway.storage.quota import StorageQuota
from kvferry.gateway.storage.records import (
    BATCH_BYTES,
    FORMAT_VERSION,
    MAX_RECORD_BYTES,
    JsonObject,
    decode_record,
)

MAX_CHAIN_BYTES = 2 * MAX_RECORD_BYTES  # each response of a chain repeats its tools and instructions
_OVERHEAD_BYTES = 512  # charged for Redis's own memory

_SAVE = f"""
local error_code = reserve_bytes({_OVERHEAD_BYTES} + #ARGV[4])
if error_code then return error_code end
redis.call('SET', record, ARGV[4])
restart_expiry(record)
"""
# Returns the record and then its predecessors, until it has ARGV[4] bytes. It reads `previous_id` from the
# start of the JSON, and so stops at a record of format 1, which lacks that field.
_GET_CHAIN = """
local bodies, bytes, key = {}, 0, record
repeat
  local body = redis.call('GET', key)
  if not body then break end
  renew_expiry(key)
  bodies[#bodies + 1], bytes = body, bytes + #body
  local previous_id = body:match('^{"format":%d+,"previous_id":"(resp_%x+)"')
  key = previous_id and record:match('^.*:') .. previous_id
until not key or bytes >= tonumber(ARGV[4])
return #bodies > 0 and bodies or NOT_FOUND
"""


class StoredResponse(Struct, kw_only=True):
    format: int = FORMAT_VERSION
    previous_id: str | None = None  # `_GET_CHAIN` requires it to be the second field
    response: JsonObject
    input: list[JsonObject]


class ResponseStore:
    def __init__(self, quota: StorageQuota) -> None:
        self._quota = quota

    async def save(self, tenant: str, record: StoredResponse) -> None:
        await self._quota.write_record(_SAVE, tenant, record.response["id"], msgspec.json.encode(record))

    async def delete(self, tenant: str, response_id: str) -> None:
        await self._quota.delete_record(tenant, response_id)

    async def get(self, tenant: str, response_id: str) -> StoredResponse:
        (record,) = await self.get_many(tenant, [response_id])
        return record

    async def get_many(self, tenant: str, response_ids: Iterable[str]) -> list[StoredResponse]:
        reader = _RecordReader(self._quota, tenant)
        for response_id in response_ids:
            await reader.read_batch(response_id, batch_bytes=0)
        return reader.records

    async def get_chain(self, tenant: str, last_id: str) -> list[StoredResponse]:
        """Return the response `last_id` and all responses before it, oldest first."""
        reader, next_id = _RecordReader(self._quota, tenant), last_id
        while next_id:
            await reader.read_batch(next_id, BATCH_BYTES)
            next_id = reader.records[-1].response["previous_response_id"]
        return reader.records[::-1]


class _RecordReader:
    """Collects the records of one request, up to `MAX_CHAIN_BYTES`."""

    def __init__(self, quota: StorageQuota, tenant: str) -> None:
        self.records: list[StoredResponse] = []
        self._quota, self._tenant = quota, tenant
        self._byte_count = 0

    async def read_batch(self, response_id: str, batch_bytes: int) -> None:
        for body in await self._quota.read_record(_GET_CHAIN, self._tenant, response_id, batch_bytes):
            self._byte_count += len(body)
            if self._byte_count > MAX_CHAIN_BYTES:
                message = f"The request builds on more than {MAX_CHAIN_BYTES} bytes of stored responses."
                raise RequestError(message, code="too_large")
            self.records.append(await run_sized_task(len(body), decode_record, body, StoredResponse))
