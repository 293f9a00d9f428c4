"""A thread pool that limits the threads of each tenant."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from kvferry.core.messages import DEFAULT_TENANT

# The tenant whose request the current asyncio task serves.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default=DEFAULT_TENANT)
_MAX_BUSY_TENANTS = 8


class FairExecutor(ThreadPoolExecutor):
    """Runs at most `threads_per_tenant` jobs of a tenant at a time, in order of submission.

    There are threads for `_MAX_BUSY_TENANTS` tenants, started on demand. More tenants are served round-robin.
    """

    def __init__(self, threads_per_tenant: int, thread_name_prefix: str = "") -> None:
        super().__init__(threads_per_tenant * _MAX_BUSY_TENANTS, thread_name_prefix)
        self._threads_per_tenant = threads_per_tenant
        self._tenants_lock = threading.Lock()
        self._queues: defaultdict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = defaultdict(deque)
        self._active_counts: Counter[str] = Counter()

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Submit a job for `current_tenant`."""
        return self.submit_for(current_tenant.get(), partial(function, *args, **kwargs))

    def submit_for[T](self, tenant: str, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._tenants_lock:
            if self._active_counts[tenant] < self._threads_per_tenant:
                super().submit(self._run_job, tenant, future, job)
                self._active_counts[tenant] += 1
            else:
                self._queues[tenant].append((future, job))
        return future

    def _run_job(self, tenant: str, future: Future[Any], job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._tenants_lock:
            queue = self._queues[tenant]
            try:
                if queue:
                    super().submit(self._run_job, tenant, *queue[0])
                    queue.popleft()
                    return
            except RuntimeError:  # The executor has been shut down.
                while queue:
                    queue.popleft()[0].cancel()
            self._active_counts[tenant] -= 1
