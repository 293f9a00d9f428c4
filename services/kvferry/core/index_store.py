"""The shared prefix index in Redis: its schema, its writer (a worker) and its reader (a router).

A block hash identifies the whole prefix up to that block, so a set of hashes is equivalent to a radix tree.
These keys exist under `kvferry:{RUN}:index:`:

- `blocks:WORKER:EPOCH`, the set of hashes that the worker holds;
- `version:WORKER:EPOCH`, which counts the changes to that set;
- `log`, a capped stream of every worker's `IndexChange`s.

All of them expire unless a live worker renews them.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from kvferry.core.config import WorkerInfo
from kvferry.core.hashing import HASH_BYTES
from kvferry.core.messages import KVCacheEvents

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_S = 1.0
_BATCH_INTERVAL_S = 0.01
_KEY_TTL_S = 30
_TIMEOUT_S = 5.0
_MAX_LOG_ENTRIES = 4096

# Returns 0 and changes nothing unless the set is at version `base`.
_APPLY_CHANGE_SCRIPT = f"""
redis.set_repl(redis.REPL_NONE)  -- Workers can rebuild the index, so it is not persisted.
local blocks, version, log = unpack(KEYS)
local base, new, stored, removed, entry = unpack(ARGV)
if base == '' then redis.call('UNLINK', blocks)
elseif redis.call('GET', version) ~= base then return 0 end
local function each(command, joined)
  local batch = {{}}
  for last = {HASH_BYTES}, #joined, {HASH_BYTES} do
    batch[#batch + 1] = joined:sub(last - {HASH_BYTES - 1}, last)
    if #batch == 1024 or last == #joined then
      redis.call(command, blocks, unpack(batch))
      batch = {{}}
    end
  end
end
each('SREM', removed)
each('SADD', stored)
redis.call('SET', version, new)
redis.call('XADD', log, 'MAXLEN', '~', {_MAX_LOG_ENTRIES}, '*', 'change', entry)
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, {_KEY_TTL_S}) end
return 1
"""


class IndexChange(msgspec.Struct, array_like=True, gc=False):
    """Updates a worker's set from `version - 1` to `version`. A reader at any other version reloads it."""

    worker_id: str
    epoch: int
    version: int
    stored: bytes = b""  # Concatenated hashes.
    removed: bytes = b""


def open_redis(url: str) -> Redis:
    """Create a client with short timeouts and no retries. Its callers implement their own recovery."""
    client: Redis = Redis.from_url(
        url,
        protocol=2,
        socket_timeout=_TIMEOUT_S,
        socket_connect_timeout=_TIMEOUT_S,
        retry=Retry(NoBackoff(), 0),
    )
    return client


def is_current_task_cancelling() -> bool:
    """Return whether cancellation is pending. The Redis client can swallow a `CancelledError` in a send."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _get_log_key(run_id: str) -> str:
    return f"kvferry:{{{run_id}}}:index:log"


def _get_worker_keys(run_id: str, worker_id: str, epoch: int) -> list[str]:
    return [f"kvferry:{{{run_id}}}:index:{name}:{worker_id}:{epoch}" for name in ("blocks", "version")]


async def delete_worker_index(redis_url: str, run_id: str, worker: WorkerInfo) -> None:
    """Delete a dead worker's keys. If Redis is unreachable, they expire instead."""
    with suppress(RedisError, OSError):
        async with open_redis(redis_url) as redis:
            await redis.unlink(*_get_worker_keys(run_id, worker.id, worker.epoch))


class IndexPublisher:
    """Mirrors one worker's cache into Redis, at one round trip per batch of events."""

    def __init__(
        self, redis_url: str, run_id: str, worker_id: str, epoch: int, snapshot: Callable[[], KVCacheEvents]
    ) -> None:
        self._redis = open_redis(redis_url)
        self._apply_script = self._redis.register_script(_APPLY_CHANGE_SCRIPT)
        self._keys = [*_get_worker_keys(run_id, worker_id, epoch), _get_log_key(run_id)]
        self._worker_id = worker_id
        self._epoch = epoch
        self._get_snapshot = snapshot
        self._version = 0
        self._in_sync = False
        self._stored: set[bytes] = set()
        self._removed: set[bytes] = set()
        self._changed = asyncio.Event()

    def publish(self, events: KVCacheEvents) -> None:
        """Queue `events`. While Redis is unreachable they are dropped, and the next snapshot covers them."""
        if self._in_sync:
            self._stored.difference_update(events.removed)
            self._removed.update(events.removed)
            self._stored.update(events.stored)
            self._changed.set()

    async def run(self) -> None:
        """Publish until cancelled."""
        reachable = True
        async with self._redis:
            while not is_current_task_cancelling():
                try:
                    await self._flush()
                    reachable = True
                except (RedisError, OSError) as error:
                    self._in_sync = False
                    if reachable:
                        logger.warning("%s cannot publish its blocks to Redis: %s", self._worker_id, error)
                    reachable = False
                    await asyncio.sleep(HEARTBEAT_INTERVAL_S)
                if self._in_sync:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_INTERVAL_S):
                            await self._changed.wait()
                    await asyncio.sleep(_BATCH_INTERVAL_S)

    async def _flush(self) -> None:
        stored, removed = b"".join(self._stored), b"".join(self._removed - self._stored)
        self._stored.clear()
        self._removed.clear()
        self._changed.clear()
        if self._in_sync:
            base = str(self._version)
            self._version += 1
            change = IndexChange(self._worker_id, self._epoch, self._version, stored, removed)
        else:
            await self._redis.ping()  # A snapshot is expensive, so first check that Redis is reachable.
            base, stored, removed = "", b"".join(self._get_snapshot().stored), b""
            self._in_sync = True
            self._version += 2  # Skipping a version makes readers reload the set.
            change = IndexChange(self._worker_id, self._epoch, self._version)
        entry = msgspec.msgpack.encode(change)
        if not await self._apply_script(self._keys, [base, self._version, stored, removed, entry]):
            self._in_sync = False


class IndexReader:
    """Reads the index. Its methods raise `RedisError` or `OSError` while Redis is unreachable."""

    def __init__(self, redis: Redis, run_id: str) -> None:
        self._redis = redis
        self._run_id = run_id
        self._position = b"0"
        self._decode = msgspec.msgpack.Decoder(IndexChange).decode

    async def seek_end(self) -> None:
        """Skip all existing log entries. Snapshots that are loaded afterwards include them."""
        last: Any = await self._redis.xrevrange(_get_log_key(self._run_id), count=1)
        self._position = last[0][0] if last else b"0"

    async def load_snapshot(self, worker_id: str, epoch: int) -> tuple[set[bytes], int]:
        """Return a worker's block hashes and their version."""
        blocks, version = _get_worker_keys(self._run_id, worker_id, epoch)
        async with self._redis.pipeline() as transaction:
            transaction.smembers(blocks)
            transaction.get(version)
            members, version_number = await transaction.execute()
        return members, int(version_number or 0)

    async def read_changes(self) -> list[IndexChange]:
        """Return the next changes, or an empty list after `HEARTBEAT_INTERVAL_S`."""
        streams: Any = await self._redis.xread(
            {_get_log_key(self._run_id): self._position}, count=64, block=int(HEARTBEAT_INTERVAL_S * 1000)
        )
        if not streams:
            return []
        entries = streams[0][1]
        self._position = entries[-1][0]
        return [self._decode(fields[b"change"]) for _, fields in entries]
