"""Caches responses that later requests may reference as segments, locally and in Redis."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from kvferry.chat.codec import PreparedChoice
from kvferry.chat.events import ChatEvent, TextDelta
from kvferry.chat.request import GenerationRequest
from kvferry.chat.segments import SegmentContent, SegmentSplicer, check_segments
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import RequestError
from kvferry.core.messages import SequenceOutput
from kvferry.core.trace import RequestTrace
from kvferry.gateway.storage.redis_client import BoundedRedisClient
from kvferry.receipts.fifo_cache import BoundedFifoCache, make_cache_key

ANSWER_TTL_S = 3600
MAX_TENANT_BYTES = 32 << 20  # Eviction is FIFO.
_ENTRY_OVERHEAD_BYTES = 256
_MAX_PENDING_WRITES = 4096  # Bounds the backlog while Redis is slow.
_READ_DELAYS_S = (0, 0.005, 0.02, 0.075)  # Retry delays, as another gateway's write may be in flight.

_STORE_SCRIPT = f"""
redis.set_repl(redis.REPL_NONE)
local answers, order = unpack(KEYS)
local limit, key, body = unpack(ARGV)
redis.call('HSET', answers, key, body)
redis.call('RPUSH', order, key)
local size = redis.call('HINCRBY', answers, 'size', #body + {_ENTRY_OVERHEAD_BYTES})
while size > tonumber(limit) do
  local oldest = redis.call('LPOP', order)
  local entry_bytes = redis.call('HSTRLEN', answers, oldest) + {_ENTRY_OVERHEAD_BYTES}
  size = redis.call('HINCRBY', answers, 'size', -entry_bytes)
  redis.call('HDEL', answers, oldest)
end
for _, name in ipairs(KEYS) do redis.call('EXPIRE', name, {ANSWER_TTL_S}) end
"""
_decode = msgspec.msgpack.Decoder(SegmentContent).decode


class SegmentResponseCache:
    def __init__(self, splicer: SegmentSplicer, info: ClusterInfo) -> None:
        self.splicer = splicer
        self._run_id = info.run_id
        self._unsupported_reason = next(
            filter(None, (worker.segments_refusal for worker in info.workers)), None
        )
        self._redis = BoundedRedisClient(info.redis_url, "Segment responses from other gateways")
        # One cache per tenant, so that a tenant cannot evict another's responses.
        self._local_caches = defaultdict[str, BoundedFifoCache](
            lambda: BoundedFifoCache(MAX_TENANT_BYTES, MAX_TENANT_BYTES // _ENTRY_OVERHEAD_BYTES)
        )
        self._write_tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._write_tasks)
        await self._redis.close()

    async def resolve_segments(self, request: GenerationRequest) -> None:
        """Validate `request.segments` and set `request.segment_contents`."""
        if not _uses_segments(request):
            return
        check_segments(request.segments, request.segment_reuse)
        unsupported_reason = self._unsupported_reason or (
            request.adapter and "the request uses a LoRA adapter"
        )
        if request.segment_reuse and unsupported_reason:
            message = f"Segments cannot be reused here: {unsupported_reason}. Remove `segment_reuse`."
            raise RequestError(message, code="unsupported_parameter", param="segment_reuse")
        request.segment_contents = {
            name: SegmentContent(segment.text or "")
            if segment.response_id is None
            else await self._get_response_content(request.tenant, segment.response_id)
            for name, segment in request.segments.items()
        }

    def create_recorder(
        self, request: GenerationRequest, response_id: str, choice: PreparedChoice
    ) -> "SegmentResponseRecorder | None":
        return (
            SegmentResponseRecorder(self, request, response_id, choice) if _uses_segments(request) else None
        )

    def put(self, tenant: str, response_id: str, content: SegmentContent) -> None:
        key, body = make_cache_key(tenant, response_id), msgspec.msgpack.encode(content)
        self._local_caches[tenant].put(key, body)
        if self._redis.is_configured and len(self._write_tasks) < _MAX_PENDING_WRITES:
            task = asyncio.create_task(self._write_to_redis(tenant, key, body))
            self._write_tasks.add(task)
            task.add_done_callback(self._write_tasks.discard)

    async def _write_to_redis(self, tenant: str, key: bytes, body: bytes) -> None:
        with suppress(RequestError):  # While Redis is unavailable, only the local cache has the entry.
            async with self._redis.transaction() as redis:
                await redis.eval(
                    _STORE_SCRIPT, 2, *self._get_redis_keys(tenant), MAX_TENANT_BYTES, key, body
                ).execute()

    async def _get_response_content(self, tenant: str, response_id: str) -> SegmentContent:
        key = make_cache_key(tenant, response_id)
        body = self._local_caches[tenant].get(key)
        for delay_s in _READ_DELAYS_S:
            if body is None and self._redis.is_configured:
                await asyncio.sleep(delay_s)
                async with self._redis.transaction() as redis:
                    (body,) = await redis.hget(self._get_redis_keys(tenant)[0], key).execute()
        if body is None:
            message = (
                f"There is no cached response `{response_id[:200]}`. A finished response is cached "
                "temporarily if its request had `segments` or `segment_reuse`."
            )
            raise RequestError(message, status=404, code="not_found", param="segments")
        return _decode(body)

    def _get_redis_keys(self, tenant: str) -> list[str]:
        name = f"kvferry:{{{self._run_id}}}:answers:{make_cache_key(tenant).hex()}"
        return [name, f"{name}:order"]


class SegmentResponseRecorder:
    """Feeds a choice's decoder, and caches the response when it finishes.

    A sampled token's KV is computed only in the next step. The worker therefore generates one extra,
    discarded token, so that a response that is truncated by `max_tokens` has KV for all its tokens.
    """

    def __init__(
        self,
        cache: SegmentResponseCache,
        request: GenerationRequest,
        response_id: str,
        choice: PreparedChoice,
    ) -> None:
        self._cache = cache
        self._tenant = request.tenant
        self._response_id = response_id
        self._decoder = choice.decoder
        self._max_tokens = choice.params.max_tokens
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self.params = replace(
            choice.params, max_tokens=self._max_tokens + (request.segment_reuse is not None)
        )

    def feed(self, output: SequenceOutput, trace: RequestTrace) -> list[ChatEvent]:
        num_remaining = self._max_tokens - len(self._tokens)
        self._tokens += output.token_ids
        if len(output.token_ids) > num_remaining:
            trace.output_tokens = self._max_tokens
            logprobs = output.logprobs and output.logprobs[:num_remaining]
            output = replace(
                output, token_ids=output.token_ids[:num_remaining], logprobs=logprobs, finish="length"
            )
        events = self._decoder.feed(output)
        self._texts += (event.text for event in events if isinstance(event, TextDelta))
        if self._decoder.is_finished:
            # The last token has no KV, and a migrated sequence's KV is split between workers.
            tokens = [] if trace.migrations else self._tokens[:-1]
            content = self._cache.splicer.extract_content(
                "".join(self._texts), tokens, trace.request_id, trace.decode_worker
            )
            self._cache.put(self._tenant, self._response_id, content)
        return events


def _uses_segments(request: GenerationRequest) -> bool:
    return bool(request.segments or request.segment_reuse)
