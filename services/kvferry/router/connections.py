"""RPC connections from a router to the workers, with reconnection after a failure or restart."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from kvferry.core import rpc
from kvferry.core.config import ClusterInfo, WorkerInfo
from kvferry.core.messages import (
    GenerateRequest,
    RouterToWorkerMessage,
    SubscribeRequest,
    WorkerToRouterMessage,
)
from kvferry.core.request_codec import RequestEncoder
from kvferry.router.placement import WorkerState

logger = logging.getLogger(__name__)

_RECONNECT_INTERVAL_S = 0.5
_INITIAL_CONNECT_TIMEOUT_S = 10.0


def _is_running(member: WorkerInfo) -> bool:
    return member.state in ("serving", "draining")


class WorkerConnections:
    """Maintain one channel per worker. `on_change` is called when its `is_alive`, role or state changes."""

    def __init__(
        self,
        info: ClusterInfo,
        workers: Sequence[WorkerState],
        on_message: Callable[[WorkerState, WorkerToRouterMessage], None],
        on_change: Callable[[WorkerState], None],
    ) -> None:
        self._info = info
        self._workers = workers
        self._on_message = on_message
        self._on_change = on_change
        self._channels: dict[WorkerState, rpc.RpcChannel] = {}
        self._encoders: dict[WorkerState, RequestEncoder] = {}  # One per connection.
        self._connection_tasks: dict[WorkerState, asyncio.Task[None]] = {}
        self._is_closed = False

    async def start(self) -> None:
        if attempts := [
            self._start_connection(worker) for worker in self._workers if _is_running(worker.info)
        ]:
            await asyncio.wait(attempts, timeout=_INITIAL_CONNECT_TIMEOUT_S)

    def update_members(self, members: Iterable[WorkerInfo]) -> None:
        """Disconnect the workers that `members` does not list as running, and connect to new processes."""
        identity = self._info.workers[0].identity
        members_by_id = {member.id: member for member in members if member.identity == identity}
        for worker in self._workers:
            old_info, member = worker.info, members_by_id.get(worker.info.id)
            is_unchanged = (
                member
                and _is_running(member)
                and (member.epoch, member.address) == (old_info.epoch, old_info.address)
            )
            if not is_unchanged and worker in self._connection_tasks:
                self._connection_tasks.pop(worker).cancel()
                self._disconnect_worker(worker)
            if member and member != old_info:
                worker.info = member
                if worker.is_alive:
                    worker.add_load()  # Recompute its costs, which depend on its role.
                    self._on_change(worker)
            if (
                member
                and _is_running(member)
                and worker not in self._connection_tasks
                and not self._is_closed
            ):
                self._start_connection(worker)

    def send(self, worker: WorkerState, message: RouterToWorkerMessage) -> None:
        if channel := self._channels.get(worker):
            channel.send(
                self._encoders[worker].encode(message) if isinstance(message, GenerateRequest) else message
            )

    async def close(self) -> None:
        self._is_closed = True
        tasks = list(self._connection_tasks.values())
        self.update_members(())
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_connection(self, worker: WorkerState) -> "asyncio.Future[None]":
        first_attempt = asyncio.get_running_loop().create_future()
        self._connection_tasks[worker] = asyncio.create_task(self._maintain_connection(worker, first_attempt))
        return first_attempt

    async def _maintain_connection(self, worker: WorkerState, first_attempt: "asyncio.Future[None]") -> None:
        while True:
            channel = None
            try:
                channel = await rpc.connect(worker.info.address, self._info.secret)
            except OSError as error:
                if not first_attempt.done():
                    logger.warning("Cannot reach worker %s: %s", worker.info.id, error)
            if not first_attempt.done():
                first_attempt.set_result(None)
            if channel:
                await self._receive_messages(worker, channel)
            await asyncio.sleep(_RECONNECT_INTERVAL_S)

    async def _receive_messages(self, worker: WorkerState, channel: rpc.RpcChannel) -> None:
        channel.send(SubscribeRequest(block_events=not self._info.redis_url))
        self._channels[worker], self._encoders[worker] = channel, RequestEncoder()
        worker.is_alive = True
        self._on_change(worker)
        try:
            async for message in channel.iter_messages(WorkerToRouterMessage):
                self._on_message(worker, message)
        except Exception:
            logger.exception("Cannot handle a message from worker %s", worker.info.id)
        logger.warning("Lost worker %s (pid %d)", worker.info.id, worker.info.pid)
        self._disconnect_worker(worker)

    def _disconnect_worker(self, worker: WorkerState) -> None:
        if channel := self._channels.pop(worker, None):
            del self._encoders[worker]
            channel.abort()
            worker.is_alive = False
            self._on_change(worker)
