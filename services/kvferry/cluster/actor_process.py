"""A handle to one Ray actor, with failure detection and a synchronous kill."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvferry.cluster.actors import ProcessInfo
from kvferry.cluster.host import kill_process
from kvferry.cluster.liveness import HEARTBEAT_INTERVAL_S, LivenessMonitor
from kvferry.core.errors import StartupError

_remote_kill_process = ray.remote(num_cpus=0)(kill_process)


class ActorProcess:
    def __init__(self, actor_class: Any, options: dict[str, Any], environment: dict[str, str]) -> None:
        # Without enable_task_events=False, Ray would store an event for every heartbeat.
        self._handle = actor_class.options(**options, enable_task_events=False).remote(environment)
        self._process_info: ProcessInfo | None = None

    async def fetch_process_info(self) -> ProcessInfo:
        """Wait for the actor's imports. Raises `StartupError` if it cannot use its assigned GPU."""
        if self._process_info is None:
            self._process_info = await self.call("get_process_info")
            await self.call("check_gpu")
        return self._process_info

    async def call(self, method: str, *args: object, **kwargs: object) -> Any:
        """Call a start-up method of the actor. Any Ray error is raised as `StartupError`."""
        try:
            return await getattr(self._handle, method).remote(*args, **kwargs)
        except RayTaskError as error:
            if isinstance(error.cause, StartupError):
                raise error.cause from None
            raise StartupError(f"A worker failed to start: {error}") from error
        except RayError as error:
            raise StartupError(f"A worker died while starting. Is there enough memory? {error}") from error

    async def wait_for_failure(
        self, timeout_s: float, is_outdated: Callable[[], str | None] = lambda: None
    ) -> str:
        """Return the reason for replacing the actor, once it has died, hung or become outdated."""
        monitor, request = LivenessMonitor(timeout_s), None
        try:
            while True:
                request = request or asyncio.create_task(self._request_heartbeat())
                await asyncio.sleep(HEARTBEAT_INTERVAL_S)
                heartbeat = None
                if request.done():
                    heartbeat, request = request.result(), None
                if reason := monitor.record_heartbeat(heartbeat) or is_outdated():
                    return reason
        except RayError:
            return "has died"
        finally:
            if request and not request.cancel():
                request.exception()

    async def kill(self) -> None:
        """Return once the process's memory is free or its node is lost. `ray.kill` guarantees neither."""
        if process := self._process_info:
            if process.node_id == ray.get_runtime_context().get_node_id():
                await asyncio.to_thread(kill_process, process.pid, process.started_at)
            else:
                strategy = NodeAffinitySchedulingStrategy(process.node_id, soft=False)
                with suppress(RayError):
                    await _remote_kill_process.options(scheduling_strategy=strategy).remote(
                        process.pid, process.started_at
                    )
        await asyncio.to_thread(ray.kill, self._handle)

    async def _request_heartbeat(self) -> tuple[int, float] | None:
        with suppress(ActorUnavailableError):  # Ray does not know yet whether the actor is alive.
            heartbeat: tuple[int, float] = await self._handle.heartbeat.remote()
            return heartbeat
        return None
