"""Maps names to LoRA adapters. Redis has the table, and each gateway caches it to survive Redis outages."""

import asyncio
from contextlib import suppress

import msgspec
from msgspec import Struct

from kvferry.core.errors import RequestError
from kvferry.core.index_store import is_current_task_cancelling
from kvferry.core.lora import LoraRequest
from kvferry.gateway.storage.redis_client import BoundedRedisClient

_SYNC_INTERVAL_S = 1.0
_LOOKUP_TIMEOUT_S = 0.5  # After this timeout, a request uses the local cache.
_TABLE_TTL_S = 24 * 3600  # Measured from the exit of the run's last gateway.
_SENTINEL_FIELD = b""  # Not a valid name. It distinguishes an empty table from one that Redis has lost.


class AdapterEntry(Struct, frozen=True):
    adapter: LoraRequest
    created: int  # Unix time in seconds.


_decode = msgspec.msgpack.Decoder(AdapterEntry).decode


class AdapterTable:
    def __init__(self, run_id: str, redis_url: str | None) -> None:
        self.entries: dict[str, AdapterEntry] = {}
        self._key = f"kvferry:{{{run_id}}}:adapters"
        self._redis = BoundedRedisClient(redis_url, "Changes to the adapters")

    async def close(self) -> None:
        await self._redis.close()

    async def run_sync_loop(self) -> None:
        while self._redis.is_configured and not is_current_task_cancelling():
            await asyncio.sleep(_SYNC_INTERVAL_S)
            await self.synchronize()

    async def refresh(self) -> bool:
        """Load `entries` from Redis. Return False if Redis has no table or is unavailable."""
        with suppress(RequestError):
            async with self._redis.transaction() as redis:
                fields, _ = await redis.hgetall(self._key).expire(self._key, _TABLE_TTL_S).execute()
            if fields.pop(_SENTINEL_FIELD, None) is not None:
                self.entries = {name.decode(): _decode(value) for name, value in fields.items()}
                return True
        return False

    async def synchronize(self) -> None:
        """Load the table from Redis, or restore it from `entries` if Redis has none."""
        if await self.refresh():
            return
        with suppress(RequestError):
            async with self._redis.transaction() as redis:
                for name, entry in self.entries.items():
                    redis.hsetnx(self._key, name, msgspec.msgpack.encode(entry))
                await redis.hset(self._key, _SENTINEL_FIELD, b"").expire(self._key, _TABLE_TTL_S).execute()

    async def get_all(self) -> dict[str, AdapterEntry]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.refresh(), _LOOKUP_TIMEOUT_S)
        return dict(sorted(self.entries.items()))

    async def get(self, name: str) -> AdapterEntry | None:
        """Look `name` up in Redis, so that a change through any gateway applies to the next request."""
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S), self._redis.transaction() as redis:
                [(present, value)] = await redis.hmget(self._key, [_SENTINEL_FIELD, name]).execute()
            if value:
                self.entries[name] = _decode(value)
            elif present is not None:
                self.entries.pop(name, None)
        return self.entries.get(name)

    async def add(self, name: str, entry: AdapterEntry, *, replace: bool) -> bool:
        """Add `entry`. Return False if `name` exists and `replace` is false."""
        if self._redis.is_configured:
            await self.synchronize()
            async with self._redis.transaction() as redis:
                write = redis.hset if replace else redis.hsetnx
                [is_new] = await write(self._key, name, msgspec.msgpack.encode(entry)).execute()
        else:
            is_new = name not in self.entries
        if is_new or replace:
            self.entries[name] = entry
        return bool(is_new or replace)

    async def remove(self, name: str) -> None:
        if self._redis.is_configured:
            await self.synchronize()
            async with self._redis.transaction() as redis:
                await redis.hdel(self._key, name).execute()
        self.entries.pop(name, None)
