"""A Redis client with bounded concurrency that fails fast with status 503 while Redis is unresponsive."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.exceptions import RedisError
from redis.exceptions import TimeoutError as RedisTimeout

from kvferry.core.errors import RequestError
from kvferry.core.index_store import is_current_task_cancelling, open_redis

_MAX_CONNECTIONS = 32
_PROBE_INTERVAL_S = 0.1


class BoundedRedisClient:
    def __init__(self, url: str | None, feature_name: str) -> None:
        """`feature_name` is the plural noun phrase that starts the error messages."""
        self._feature_name = feature_name
        self._redis = open_redis(url) if url else None
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._probe_task: asyncio.Task[None] | None = None  # Runs from a timeout until Redis responds again.

    @property
    def is_configured(self) -> bool:
        return self._redis is not None

    async def close(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()
        if self._redis:
            await self._redis.aclose()

    @asynccontextmanager
    async def transaction(self, *, atomic: bool = True) -> AsyncIterator[Any]:
        """Yield a pipeline, which runs inside MULTI and EXEC if `atomic`."""
        if self._redis is None:
            raise self._make_unavailable_error(
                "and this server runs without it. Install redis-server or give --redis-url"
            )
        async with self._connections:
            if self._probe_task:
                raise self._make_unavailable_error("which is not responding")
            try:
                async with self._redis.pipeline(transaction=atomic) as pipeline:
                    yield pipeline
            except (RedisError, OSError) as error:
                if isinstance(error, RedisTimeout | TimeoutError) and not self._probe_task:
                    self._probe_task = asyncio.create_task(self._probe_until_available())
                raise self._make_unavailable_error("which is not responding or is full") from error

    def _make_unavailable_error(self, reason: str) -> RequestError:
        return RequestError(f"{self._feature_name} need Redis, {reason}.", status=503, code="unavailable")

    async def _probe_until_available(self) -> None:
        assert self._redis
        while self._probe_task and not is_current_task_cancelling():
            await asyncio.sleep(_PROBE_INTERVAL_S)
            with suppress(RedisError, OSError):
                await self._redis.execute_command("TIME")  # PING fails while Redis's disk is full.
                self._probe_task = None
