"""Detects dead or hung memory servers and workers, and restarts them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from kvferry.cluster.actor_process import ActorProcess
from kvferry.cluster.control_server import ControlServer
from kvferry.cluster.deployment import Deployment
from kvferry.cluster.device import DeviceActors
from kvferry.cluster.ipc_importers import ImporterRestarter
from kvferry.cluster.layout import WorkerSlot
from kvferry.cluster.liveness import RestartBackoff
from kvferry.core.config import WorkerRole
from kvferry.core.errors import StartupError
from kvferry.core.index_store import delete_worker_index

logger = logging.getLogger(__name__)
_START_TIMEOUT_S = 600  # For a worker. A memory server has no timeout, as it may download weights.
_NODE_TIMEOUT_S = 900  # For Ray's autoscaler to add a node.
_DRAIN_TIMEOUT_S = 300  # After it, a worker's streams migrate to other workers.


class Supervisor:
    """Publishes every membership change to the gateways through `control`."""

    def __init__(self, deployment: Deployment, control: ControlServer, tasks: asyncio.TaskGroup) -> None:
        self._deployment = deployment
        self._timeout_s = deployment.config.worker_timeout_s
        self._control = control
        self._tasks = tasks
        self._importers = ImporterRestarter(deployment)
        self._device_tasks = {
            device: tasks.create_task(self._supervise_device(device)) for device in deployment.devices
        }
        self._publish_membership()

    async def switch_role(self, name: str, role: WorkerRole) -> None:
        """Give worker `name` a new role. It finishes its running requests."""
        self._deployment.roles[name] = role
        self._publish_membership()
        [actor] = [
            worker
            for device in self._deployment.devices
            for slot, worker in device.workers.items()
            if slot[0] == name
        ]
        with suppress(StartupError):  # The worker has died, and restarts in its new role.
            await actor.call("set_role", role)

    async def add_worker(self, node_group: WorkerRole, role: WorkerRole) -> None:
        """Start a worker of `role` in `node_group`. Raises `StartupError`."""
        deployment = self._deployment
        device = deployment.add_device(node_group, role)
        try:
            device.host = (
                await asyncio.wait_for(device.memory_server.fetch_process_info(), _NODE_TIMEOUT_S)
            ).host
            await deployment.start_memory_server(device)
            await deployment.start_store(device)
            await asyncio.wait_for(deployment.start_worker(device, device.slots[0]), _START_TIMEOUT_S)
        except (StartupError, TimeoutError) as error:
            await self._tear_down_device(device)
            raise StartupError(str(error) or "Ray found no node for it, or it did not start.") from error
        self._device_tasks[device] = self._tasks.create_task(self._supervise_device(device))
        self._publish_membership()
        logger.info("Worker %s has started.", device.slots[0][0])

    async def remove_worker(self, device: DeviceActors) -> None:
        """Drain a worker that `add_worker` started, and release its resources."""
        await self.drain_workers({name for name, _ in device.slots}, _DRAIN_TIMEOUT_S)
        task = self._device_tasks.pop(device)
        task.cancel()
        await asyncio.wait([task])
        await self._tear_down_device(device)
        logger.info("Worker %s has left.", device.slots[0][0])
        await self._importers.restart_importers(device.memory_server_infos)

    async def drain_workers(self, names: set[str], timeout_s: float) -> None:
        """Stop routing to the workers in `names`, and wait for their running requests."""
        self._deployment.draining_ids |= names
        self._publish_membership()
        await self._control.wait_until_unused(names, timeout_s)

    async def _tear_down_device(self, device: DeviceActors) -> None:
        await self._stop_device(device)
        self._deployment.remove_device(device)
        self._publish_membership()

    def _publish_membership(self) -> None:
        self._control.publish_membership(self._deployment.get_cluster_info())

    async def _supervise_device(self, device: DeviceActors) -> None:
        deployment, backoff = self._deployment, RestartBackoff()
        name = f"The memory server of {', '.join(slot[0] for slot in device.slots)}"
        while True:
            backoff.record_start()
            async with self._supervise_workers(device):
                logger.error("%s %s.", name, await device.memory_server.wait_for_failure(self._timeout_s))
            await self._stop_device(device)
            await self._importers.restart_importers(device.memory_server_infos)
            while True:
                await asyncio.sleep(backoff.record_failure())
                try:
                    deployment.respawn_device(device)
                    await deployment.start_memory_server(device)
                    await deployment.start_store(device)
                    break
                except StartupError as error:
                    logger.error("%s cannot start again: %s", name, error)
                    await self._stop_device(device)
            logger.info("%s has started again.", name)
            self._publish_membership()

    @asynccontextmanager
    async def _supervise_workers(self, device: DeviceActors) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._supervise_worker(device, slot)) for slot in device.slots]
            yield
            for task in tasks:
                task.cancel()

    async def _supervise_worker(self, device: DeviceActors, slot: WorkerSlot) -> None:
        deployment, backoff, name = self._deployment, RestartBackoff(), slot[0]
        store = deployment.get_store(device)

        def get_restart_reason() -> str | None:
            """A worker maps its offload store until it exits, so it must restart if that store does."""
            if self._importers.is_restart_due(device.workers[slot]):
                return "still maps the GPU memory of a memory server that has exited"
            return None if deployment.get_store(device) in (store, None) else "has a new store"

        while True:
            try:
                if name not in deployment.members:
                    async with asyncio.timeout(_START_TIMEOUT_S):
                        store = await deployment.start_worker(device, slot)
                    logger.info("Worker %s has started again.", name)
                    self._publish_membership()
                backoff.record_start()
                logger.error(
                    "Worker %s %s.",
                    name,
                    await device.workers[slot].wait_for_failure(self._timeout_s, get_restart_reason),
                )
            except (StartupError, TimeoutError) as error:
                logger.error("Worker %s cannot start again: %s", name, str(error) or "it took too long")
            await self._stop_actors([name], [device.workers[slot]])
            await asyncio.sleep(backoff.record_failure())
            device.spawn_worker(slot)

    async def _stop_device(self, device: DeviceActors) -> None:
        ids = [*(name for name, _ in device.slots), device.store_id]
        await self._stop_actors(ids, [*device.workers.values(), device.memory_server])

    async def _stop_actors(self, ids: Iterable[str | None], actors: Iterable[ActorProcess]) -> None:
        """Publish the change before killing: across a network partition, the kill blocks."""
        deployment = self._deployment
        removed = [deployment.members.pop(key) for key in ids if key and key in deployment.members]
        if removed:
            self._publish_membership()
        try:
            await asyncio.gather(*(actor.kill() for actor in actors))
        finally:  # A worker's supervision task is cancelled when its memory server dies too.
            if url := deployment.redis_url:
                for worker in removed:
                    self._tasks.create_task(delete_worker_index(url, deployment.run_id, worker))
