"""Runs scripts on the storage Redis. A write returns only after Redis has fsynced it."""

import asyncio
import logging
import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from redis.exceptions import ResponseError

from kvferry.core.errors import RequestError
from kvferry.gateway.storage.records import make_storage_full_error
from kvferry.gateway.storage.redis_client import BoundedRedisClient

logger = logging.getLogger(__name__)

RedisArgument = bytes | str | int
_FSYNC_TIMEOUT_MS = 4000  # Below the socket timeout.
_MAX_WRITER_COUNT = 8
_MAX_PIPELINE_BYTES = 1 << 20
_OUT_OF_SPACE = re.compile("maxmemory|MISCONF")

# Fails as a real write would, but appends nothing to the AOF.
_PROBE_WRITE_SCRIPT = """
redis.set_repl(redis.REPL_NONE)
redis.call('SET', KEYS[1], '', 'EX', 1)
redis.call('DEL', KEYS[1])
"""


@dataclass
class _PendingWrite:
    command: list[RedisArgument]
    result: asyncio.Future[Any]


class StorageConnection:
    """Concurrent writes share a pipeline and its final WAITAOF (group commit)."""

    def __init__(self, url: str | None) -> None:
        self._redis = BoundedRedisClient(url, "Conversations and stored responses")
        self.is_configured = self._redis.is_configured
        self._pending_writes: deque[_PendingWrite] = deque()
        self._writers: set[asyncio.Task[None]] = set()
        self._can_wait_for_fsync: bool | None = None  # None until the first write.

    async def close(self) -> None:
        await asyncio.gather(*self._writers)
        await self._redis.close()

    async def check_writable(self) -> None:
        """Raise the 503 or 429 that a write would get from Redis."""
        await self.read(_PROBE_WRITE_SCRIPT, ["kvferry:write-probe"], [])

    async def read(self, script: str, keys: list[str], arguments: list[RedisArgument]) -> Any:
        """Run `script` without waiting for an fsync."""
        async with self._redis.transaction(atomic=False) as pipeline:
            (reply,) = await pipeline.eval(script, len(keys), *keys, *arguments).execute(raise_on_error=False)
        if isinstance(reply, ResponseError):
            raise _convert_error(reply) from reply
        return reply

    async def write(self, script: str, keys: list[str], arguments: list[RedisArgument]) -> Any:
        """Run `script`. Cancelling the caller does not cancel the write."""
        result = asyncio.get_running_loop().create_future()
        self._pending_writes.append(_PendingWrite(["EVAL", script, len(keys), *keys, *arguments], result))
        self._writers = {writer for writer in self._writers if not writer.done()}
        if len(self._writers) < _MAX_WRITER_COUNT:
            self._writers.add(asyncio.create_task(self._commit_pending_writes()))
        return await result

    async def _commit_pending_writes(self) -> None:
        while batch := self._take_batch():
            try:
                replies = await self._commit_batch(batch)
            except Exception as error:
                replies = [error] * len(batch)
            for write, reply in zip(batch, replies, strict=True):
                if write.result.cancelled():
                    continue
                if isinstance(reply, Exception):
                    write.result.set_exception(reply)
                else:
                    write.result.set_result(reply)

    def _take_batch(self) -> list[_PendingWrite]:
        batch, byte_count = [], 0
        while self._pending_writes and byte_count < _MAX_PIPELINE_BYTES:
            batch.append(self._pending_writes.popleft())
            byte_count += sum(len(part) for part in batch[-1].command if not isinstance(part, int))
        return batch

    async def _commit_batch(self, batch: list[_PendingWrite]) -> list[Any]:
        """Return a reply or a `RequestError` for each write."""
        async with self._redis.transaction(atomic=False) as pipeline:
            if self._can_wait_for_fsync is None:
                self._can_wait_for_fsync = await _check_persistence(pipeline)
            for write in batch:
                pipeline.execute_command(*write.command)
            pipeline.execute_command("WAITAOF", int(self._can_wait_for_fsync), 0, _FSYNC_TIMEOUT_MS)
            *replies, fsync_counts = await pipeline.execute(raise_on_error=False)
        # WAITAOF is an error before Redis 7.2 and without an AOF; Redis's own settings then apply.
        if self._can_wait_for_fsync and not isinstance(fsync_counts, ResponseError) and not fsync_counts[0]:
            message = f"Redis did not write the change to disk within {_FSYNC_TIMEOUT_MS} ms."
            replies = [
                reply if isinstance(reply, ResponseError) else _make_unavailable_error(message)
                for reply in replies
            ]
        return [_convert_error(reply) if isinstance(reply, ResponseError) else reply for reply in replies]


async def _check_persistence(pipeline: Any) -> bool:
    """Warn if writes will be slow or not durable. Return False if Redis never fsyncs its AOF."""
    pipeline.config_get("append*").config_get("maxmemory").execute_command("WAITAOF", 1, 0, 1)
    settings, memory_settings, fsync_counts = await pipeline.execute(raise_on_error=False)
    if isinstance(settings, ResponseError):  # A managed Redis may forbid CONFIG.
        settings = {}
    policy = settings.get("appendfsync") if settings.get("appendonly") == "yes" else None
    if policy == "always" or memory_settings == {"maxmemory": "1"}:  # The limit is 1 while its disk is full.
        return True
    if policy == "no" or isinstance(fsync_counts, ResponseError):
        logger.warning(
            "Redis cannot confirm that writes are on disk, so a crash may lose stored conversations and "
            "responses. Set `appendonly yes` and `appendfsync always` on it."
        )
    else:
        logger.warning(
            "Storing a conversation or response waits for Redis's next fsync, which takes up to a second "
            "unless Redis has `appendfsync always`."
        )
    return policy != "no"


def _convert_error(error: ResponseError) -> RequestError:
    if _OUT_OF_SPACE.search(str(error)):
        return make_storage_full_error(
            "The server's storage for conversations and responses is out of disk space or memory. "
            "Stored ones can still be read."
        )
    logger.error("Redis rejected a storage command: %s", str(error).rpartition("caused error: ")[2])
    return _make_unavailable_error("Conversations and stored responses need Redis, which rejected a command.")


def _make_unavailable_error(message: str) -> RequestError:
    return RequestError(message, status=503, code="unavailable")
