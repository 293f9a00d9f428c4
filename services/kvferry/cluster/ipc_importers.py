"""Frees the GPU memory of a memory server that has exited.

UCX keeps each CUDA IPC mapping until the importing process exits, and the memory stays allocated until then.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvferry.cluster.actor_process import ActorProcess
from kvferry.cluster.deployment import Deployment
from kvferry.cluster.device import DeviceActors
from kvferry.cluster.layout import WorkerSlot
from kvferry.core.actor_info import MemoryServerInfo
from kvferry.core.errors import StartupError

_QUERY_TIMEOUT_S = 10
_RESTART_TIMEOUT_S = 120
_POLL_S = 0.1


class ImporterRestarter:
    """The supervisor replaces each worker for which `is_restart_due` is true."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._due_actors: set[ActorProcess] = set()

    def is_restart_due(self, actor: ActorProcess) -> bool:
        return actor in self._due_actors

    async def restart_importers(self, memory_servers: list[MemoryServerInfo]) -> None:
        """Restart, one at a time, the workers that map the KV cache of `memory_servers`.

        Returns once the last of them has exited.
        """
        members, previous_name = self._deployment.members, None
        for device, slot in self._list_colocated_workers(memory_servers):
            actor = device.workers[slot]
            if slot[0] in members and await _has_read_from(actor, memory_servers):
                if previous_name:
                    await self._wait_until_running(previous_name)
                await self._replace_worker(device, slot, actor)
                previous_name = slot[0]

    def _list_colocated_workers(
        self, memory_servers: list[MemoryServerInfo]
    ) -> list[tuple[DeviceActors, WorkerSlot]]:
        """Return the running workers on the nodes where `memory_servers` had GPU memory."""
        hosts = {
            memory_server.address[0]
            for memory_server in memory_servers
            if memory_server.device.startswith("gpu-")
        }
        return [
            (device, slot)
            for device in self._deployment.devices
            for slot in device.slots
            if slot[0] in self._deployment.members
            and any(memory_server.address[0] in hosts for memory_server in device.memory_server_infos)
        ]

    async def _replace_worker(self, device: DeviceActors, slot: WorkerSlot, actor: ActorProcess) -> None:
        self._due_actors.add(actor)
        try:
            await _wait_until(
                lambda: device.workers[slot] is not actor or device not in self._deployment.devices
            )
        finally:
            self._due_actors.discard(actor)

    async def _wait_until_running(self, name: str) -> None:
        await _wait_until(lambda: name in self._deployment.members or name not in self._deployment.roles)


async def _has_read_from(actor: ActorProcess, memory_servers: list[MemoryServerInfo]) -> bool:
    """A worker that does not reply counts as having read."""
    try:
        return bool(await asyncio.wait_for(actor.call("has_read_from", memory_servers), _QUERY_TIMEOUT_S))
    except (StartupError, TimeoutError):
        return True


async def _wait_until(condition: Callable[[], bool]) -> None:
    """Gives up after `_RESTART_TIMEOUT_S`: a worker may be unable to start without its memory server."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_RESTART_TIMEOUT_S):
            while not condition():
                await asyncio.sleep(_POLL_S)
