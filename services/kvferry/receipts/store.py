"""Recent responses and task outcomes, keyed by tenant and id and shared between gateways through Redis."""

import asyncio
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace
from redis.exceptions import RedisError

from kvferry.core.errors import RequestError
from kvferry.core.index_store import is_current_task_cancelling, open_redis
from kvferry.receipts.fifo_cache import BoundedFifoCache, make_cache_key
from kvferry.receipts.records import ResponseRecord, TaskOutcome

logger = logging.getLogger(__name__)

MAX_RECEIPTS = 10_000
MAX_RECEIPT_BYTES = 128 << 20  # The receipt of one embedding batch can be megabytes.
RECEIPT_TTL_S = 24 * 3600
_MAX_RECENT_RECEIPTS = 16
_MAX_RECENT_RECEIPT_BYTES = 32 << 10  # A larger receipt is listed without its spans and transfers.
_REDIS_TIMEOUT_S = 1.0  # For queries that can fall back to this gateway's local data.
_RETRY_INTERVAL_S = 1.0
_WRITE_BATCH_SIZE = 256
_READ_DELAYS_S = (0, 0.005, 0.02, 0.075, 0.2)
_TOTAL_FIELDS = ("responses", "cached_tokens", "remote_tokens", "local_tokens", "output_tokens")
_TRANSFER_TOTAL_FIELDS = ("transfers", "failed_transfers", "transfer_blocks", "transfer_bytes", "transfer_us")

# The script is idempotent, because a batch is resent when its reply is lost.
_STORE_SCRIPT = f"""
redis.set_repl(redis.REPL_NONE)
local receipts, order, recent, totals = unpack(KEYS)
local max_count, max_bytes, key, body, brief, counts = unpack(ARGV)
local size = redis.call('HINCRBY', receipts, 'size', #body - redis.call('HSTRLEN', receipts, key))
if redis.call('HSET', receipts, key, body) == 0 then return end
local count = redis.call('RPUSH', order, key)
while count > tonumber(max_count) or (count > 1 and size > tonumber(max_bytes)) do
  local oldest = redis.call('LPOP', order)
  size = redis.call('HINCRBY', receipts, 'size', 0 - redis.call('HSTRLEN', receipts, oldest))
  redis.call('HDEL', receipts, oldest)
  count = count - 1
end
if recent then
  redis.call('LPUSH', recent, brief == '' and body or brief)
  redis.call('LTRIM', recent, 0, {_MAX_RECENT_RECEIPTS - 1})
  for name, amount in pairs(cjson.decode(counts)) do
    redis.call('HINCRBY', totals, name, string.format('%d', amount))
  end
end
for _, name in ipairs(KEYS) do redis.call('EXPIRE', name, {RECEIPT_TTL_S}) end
"""
_decode = msgspec.msgpack.Decoder(ResponseRecord).decode


class ReceiptStore:
    """Store the latest records. Writes to Redis are asynchronous, so readers retry briefly."""

    def __init__(self, run_id: str, redis_url: str | None, max_receipts: int = MAX_RECEIPTS) -> None:
        self._run_id = run_id
        self._get_keys = cache(self._build_tenant_keys)
        self._limits = max_receipts, MAX_RECEIPT_BYTES
        self._redis = open_redis(redis_url) if redis_url else None
        self._local_responses = BoundedFifoCache(MAX_RECEIPT_BYTES, max_receipts)
        self._local_outcomes = BoundedFifoCache(MAX_RECEIPT_BYTES, max_receipts)
        self._outcome_keys = [f"kvferry:{{{run_id}}}:verdicts{suffix}" for suffix in ("", ":order")]
        self._recent: dict[str, deque[bytes]] = {}
        self._totals = defaultdict[str, Counter[str]](Counter)
        self._pending_writes: deque[tuple[list[str], list[Any]]] = deque()
        self._writer: asyncio.Task[None] | None = None

    def put_response(self, response: ResponseRecord) -> None:
        tenant, body, counts = (
            response.tenant,
            msgspec.msgpack.encode(response),
            _get_counter_increments(response),
        )
        summary = b""
        if len(body) > _MAX_RECENT_RECEIPT_BYTES:
            summary = msgspec.msgpack.encode(replace(response, spans=[], transfers=[]))
        self._recent.setdefault(tenant, deque(maxlen=_MAX_RECENT_RECEIPTS)).appendleft(summary or body)
        self._totals[tenant].update(counts)
        encoded_counts = msgspec.json.encode(counts)  # One argument, since the client encodes each in Python.
        self._store_entry(
            self._local_responses,
            self._get_keys(tenant),
            make_cache_key(tenant, response.response_id),
            body,
            summary,
            encoded_counts,
        )

    def put_outcome(self, outcome: TaskOutcome) -> None:
        key, body = make_cache_key(outcome.tenant, outcome.task_id), msgspec.msgpack.encode(outcome)
        self._store_entry(self._local_outcomes, self._outcome_keys, key, body)

    async def get_response(self, tenant: str, response_id: str) -> ResponseRecord | None:
        """Raise `RequestError` (503) if the record is not stored locally and Redis is unreachable."""
        key = make_cache_key(tenant, response_id)
        if body := self._local_responses.get(key):
            return _decode(body)
        if self._redis:
            with _translate_redis_errors():
                for delay_s in _READ_DELAYS_S:  # Another gateway's write may be in flight.
                    await asyncio.sleep(delay_s)
                    reply: Any = await self._redis.execute_command("HGET", self._get_keys(tenant)[0], key)
                    if reply:
                        return _decode(reply)
        return None

    async def get_outcome(self, tenant: str, task_id: str) -> TaskOutcome | None:
        """Return the task's latest outcome across all gateways, or this gateway's without Redis."""
        key = make_cache_key(tenant, task_id)
        bodies = [
            self._local_outcomes.get(key),
            *await self._try_commands(("HGET", self._outcome_keys[0], key)),
        ]
        outcomes = [msgspec.msgpack.decode(body, type=TaskOutcome) for body in bodies if body]
        return max(outcomes, key=lambda outcome: outcome.reported_us, default=None)

    async def get_totals(self, tenants: list[str]) -> list[dict[str, int]]:
        """Return each tenant's totals across all gateways, or this gateway's without Redis."""
        totals = [self._totals[tenant] for tenant in tenants]
        if replies := await self._try_commands(
            *(("HGETALL", self._get_keys(tenant)[3]) for tenant in tenants)
        ):
            totals = [
                Counter({name.decode(): int(count) for name, count in counts.items()}) for counts in replies
            ]
        return [
            {name: counts[name] for name in (*_TOTAL_FIELDS, *_TRANSFER_TOTAL_FIELDS)} for counts in totals
        ]

    async def get_summary(self, tenant: str) -> dict[str, Any]:
        """Return the tenant's totals and latest receipts, with the same fallback as `get_totals`."""
        latest = self._try_commands(("LRANGE", self._get_keys(tenant)[2], 0, -1))
        replies, [totals] = await asyncio.gather(latest, self.get_totals([tenant]))
        recent = replies[0] if replies else self._recent.get(tenant, ())
        return {"totals": totals, "recent_receipts": [msgspec.msgpack.decode(body) for body in recent]}

    async def close(self) -> None:
        if self._writer:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._writer, _RETRY_INTERVAL_S)
        if self._redis:
            await self._redis.aclose()

    async def _try_commands(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Return the replies to `commands`, or an empty list if Redis is unreachable or times out."""
        if self._redis:
            with suppress(RedisError, OSError):
                async with asyncio.timeout(_REDIS_TIMEOUT_S), self._redis.pipeline() as pipeline:
                    for command in commands:
                        pipeline.execute_command(*command)
                    return list(await pipeline.execute())
        return []

    def _store_entry(
        self, local_cache: BoundedFifoCache, keys: list[str], key: bytes, body: bytes, *extra_args: object
    ) -> None:
        local_cache.put(key, body)
        if self._redis:
            self._pending_writes.append((keys, [*self._limits, key, body, *extra_args]))
            # Bound the backlog while Redis is unreachable.
            while (
                len(self._pending_writes)
                > len(self._local_responses) + len(self._local_outcomes) + _WRITE_BATCH_SIZE
            ):
                self._pending_writes.popleft()
            if self._writer is None or self._writer.done():
                self._writer = asyncio.create_task(self._flush_pending_writes())

    def _build_tenant_keys(self, tenant: str) -> list[str]:
        prefix, tenant_key = f"kvferry:{{{self._run_id}}}:receipts", make_cache_key(tenant).hex()
        return [prefix, f"{prefix}:order", f"{prefix}:recent:{tenant_key}", f"{prefix}:totals:{tenant_key}"]

    async def _flush_pending_writes(self) -> None:
        assert self._redis
        while self._pending_writes and not is_current_task_cancelling():
            batch = [
                self._pending_writes.popleft()
                for _ in range(min(len(self._pending_writes), _WRITE_BATCH_SIZE))
            ]
            try:
                async with self._redis.pipeline(transaction=False) as pipeline:
                    for keys, arguments in batch:
                        pipeline.eval(_STORE_SCRIPT, len(keys), *keys, *arguments)
                    await pipeline.execute()
            except (RedisError, OSError) as error:
                logger.debug("Cannot store receipts in Redis: %s", error)
                self._pending_writes.extendleft(reversed(batch))
                await asyncio.sleep(_RETRY_INTERVAL_S)


def _get_counter_increments(receipt: ResponseRecord) -> dict[str, int]:
    successful = [transfer for transfer in receipt.transfers if transfer.status == "ok"]
    return {
        "responses": 1,
        **{name: getattr(receipt, name) for name in _TOTAL_FIELDS[1:]},
        "transfers": len(successful),
        "failed_transfers": len(receipt.transfers) - len(successful),
        "transfer_blocks": sum(transfer.blocks for transfer in successful),
        "transfer_bytes": sum(transfer.bytes for transfer in successful),
        "transfer_us": sum(transfer.completion_us - transfer.submit_us for transfer in successful),
    }


@contextmanager
def _translate_redis_errors() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise RequestError(
            "Receipts need Redis, which is unreachable.", status=503, code="unavailable"
        ) from error
