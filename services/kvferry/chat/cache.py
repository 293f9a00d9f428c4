"""A size-bounded LRU cache that computes each miss once, however many requests wait for it."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from functools import partial


class CoalescingCache[K: Hashable, V]:
    """An LRU cache for use from one event loop. Values must not be None."""

    def __init__(
        self, max_bytes: int, size_of: Callable[[K, V], int], executor: Executor | None = None
    ) -> None:
        self._executor = executor
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._pending: dict[K, asyncio.Future[dict[K, V]]] = {}
        self._size_of = size_of
        self._free_bytes = max_bytes

    async def get_many(
        self,
        keys: Sequence[K],
        compute: Callable[[list[K]], list[V]],
        is_quick: Callable[[list[K]], bool] = lambda keys: False,
    ) -> dict[K, V]:
        """Look up `keys`, passing the misses to `compute`, which runs in a thread unless `is_quick`."""
        values: dict[K, V] = {}
        jobs = set()
        missing: dict[K, None] = {}
        for key in keys:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                values[key] = value
            elif key in self._pending:
                jobs.add(self._pending[key])
            else:
                missing[key] = None
        if missing_keys := list(missing):

            def compute_missing() -> dict[K, V]:
                return dict(zip(missing_keys, compute(missing_keys), strict=True))

            if is_quick(missing_keys):
                values |= self._store_values(compute_missing())
            else:
                job = asyncio.get_running_loop().run_in_executor(self._executor, compute_missing)
                job.add_done_callback(partial(self._finish_job, missing_keys))
                self._pending.update(dict.fromkeys(missing_keys, job))
                # Cancelling this caller must not cancel the other waiters.
                values |= await asyncio.shield(job)
        for job in jobs:
            try:
                values |= await asyncio.shield(job)
            except Exception:  # Another request's job may have failed on a key that is not in `keys`.
                # Awaiting a job that is already done does not yield, so its done callback may still be
                # queued. Run it before the retry, which would otherwise find the same job in `_pending`.
                await asyncio.sleep(0)
                return await self.get_many(keys, compute, is_quick)
        return values

    def _finish_job(self, keys: list[K], job: "asyncio.Future[dict[K, V]]") -> None:
        for key in keys:
            del self._pending[key]
        if not job.cancelled() and job.exception() is None:
            self._store_values(job.result())

    def _store_values(self, values: dict[K, V]) -> dict[K, V]:
        for key, value in values.items():
            self._entries[key] = value
            self._free_bytes -= self._size_of(key, value)
        while self._free_bytes < 0:
            self._free_bytes += self._size_of(*self._entries.popitem(last=False))
        return values
