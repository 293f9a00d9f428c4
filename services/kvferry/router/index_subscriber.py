"""Synchronization of the in-process prefix index with the shared index in Redis."""

import asyncio
import logging
from collections.abc import Sequence

from redis.exceptions import RedisError

from kvferry.core.hashing import split_hashes
from kvferry.core.index_store import (
    HEARTBEAT_INTERVAL_S,
    IndexChange,
    IndexReader,
    is_current_task_cancelling,
    open_redis,
)
from kvferry.router.placement import WorkerState
from kvferry.router.prefix_index import PrefixIndex

logger = logging.getLogger(__name__)


class IndexSubscriber:
    """Load each worker's snapshot, then apply the change log. A Redis outage leaves the index stale."""

    def __init__(self, url: str, run_id: str, index: PrefixIndex, workers: Sequence[WorkerState]) -> None:
        self.is_connected = False
        self.first_attempt = asyncio.Event()
        self._redis = open_redis(url)
        self._reader = IndexReader(self._redis, run_id)
        self._index = index
        self._workers = {worker.info.id: worker for worker in workers}
        self._versions = [0] * len(workers)

    def add_worker(self, worker: WorkerState) -> None:
        self._workers = self._workers | {worker.info.id: worker}  # Copy: a loop may be iterating over it.
        self._versions.append(0)

    def reset_worker(self, worker: WorkerState) -> None:
        """Reset the index version of `worker`, so that its next heartbeat reloads its blocks."""
        self._versions[worker.index] = 0

    async def run(self) -> None:
        """Apply index changes until cancelled."""
        async with self._redis:
            while not is_current_task_cancelling():
                try:
                    await self._consume_changes()
                except (RedisError, OSError) as error:
                    if self.is_connected or not self.first_attempt.is_set():
                        logger.warning("Routing on a stale index until Redis is reachable: %s", error)
                    self.is_connected = False
                    self.first_attempt.set()
                    await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    async def _consume_changes(self) -> None:
        await self._reader.seek_end()
        for worker in self._workers.values():
            await self._reload_worker(worker)
        self.is_connected = True
        self.first_attempt.set()
        while not is_current_task_cancelling():
            for change in await self._reader.read_changes():
                await self._apply_change(change)

    async def _apply_change(self, change: IndexChange) -> None:
        worker = self._workers.get(change.worker_id)
        if worker is None or not worker.is_alive or change.epoch != worker.info.epoch:
            return
        if change.version <= self._versions[worker.index]:
            return
        if change.version == self._versions[worker.index] + 1:
            self._index.update_blocks(worker.index, split_hashes(change.stored), split_hashes(change.removed))
            self._versions[worker.index] = change.version
        else:
            await self._reload_worker(worker)

    async def _reload_worker(self, worker: WorkerState) -> None:
        info = worker.info
        blocks, version = await self._reader.load_snapshot(info.id, info.epoch)
        if worker.is_alive and worker.info is info:
            self._versions[worker.index] = version
            if version:  # Version 0 means that Redis lost the set; the worker will publish it again.
                self._index.replace_blocks(worker.index, blocks)
