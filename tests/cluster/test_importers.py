"""The real supervisor over a model of GPUs whose memory stays allocated while any live worker maps it."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from msgspec.structs import replace

from kvferry.cluster import ipc_importers
from kvferry.cluster.deployment import Deployment
from kvferry.cluster.supervisor import Supervisor
from tests.cluster.test_membership import CONFIG, MEMBER
from tests.support.waiting import wait_until


class FakeActor:
    def __init__(self):
        self.is_alive, self.mapped_devices = True, set()

    async def wait_for_failure(self, _timeout_s, outdated=lambda: None):
        while self.is_alive and not outdated():
            await asyncio.sleep(0.001)
        return outdated() or "has died"

    async def kill(self):
        self.is_alive = False

    async def call(self, method, memory_servers):
        assert method == "has_read_from"
        return any(info.device in self.mapped_devices for info in memory_servers)


class FakeDevice:
    def __init__(self, name, host, device_type):
        self.slots, self.host, self.store_id, self.strategy = [(name, "decode")], host, None, None
        self.memory_server_infos, self.workers = (
            [SimpleNamespace(device=f"{device_type}-{name}", address=(host, 0))],
            {},
        )
        self.spawn_actors()

    def spawn_actors(self):
        self.memory_server = FakeActor()
        self.spawn_worker(self.slots[0])

    def spawn_worker(self, slot):
        self.worker = self.workers[slot] = FakeActor()


class FakeDeployment(Deployment):
    """`events` has each start, and for a memory server whether its predecessor's memory was still mapped."""

    async def start_memory_server(self, device):
        name = device.memory_server_infos[0].device
        neighbours = [other.worker for other in self.devices if other.host == device.host]
        self.events.append(("memory server", any(name in worker.mapped_devices for worker in neighbours)))

    async def start_store(self, device):
        """These nodes have no offload tiers."""

    async def start_worker(self, device, slot):
        await asyncio.sleep(0.02)
        self.members[slot[0]] = replace(MEMBER, id=slot[0])
        self.events.append(slot[0])


@asynccontextmanager
async def supervise(monkeypatch, device_type):
    """Workers b, c and e have read from a's memory server. d has not, and e is on another node."""
    monkeypatch.setattr(ipc_importers, "_POLL_S", 0.001)
    monkeypatch.setattr("kvferry.cluster.placement_groups.release_placement", lambda _: None)
    devices = {name: FakeDevice(name, "far" if name == "e" else "near", device_type) for name in "abcde"}
    for name in "bce":
        devices[name].worker.mapped_devices.add(f"{device_type}-a")
    deployment = FakeDeployment(list(devices.values()), CONFIG, "run", b"", None)
    deployment.members, deployment.events = {name: replace(MEMBER, id=name) for name in devices}, []
    control = Mock(wait_until_unused=AsyncMock())
    other_tasks = asyncio.all_tasks()
    async with asyncio.TaskGroup() as tasks:
        yield Supervisor(deployment, control, tasks), deployment, devices
        for task in asyncio.all_tasks() - other_tasks:
            task.cancel()
    for call in control.publish_membership.call_args_list:
        states = {worker.id: worker.state for worker in call.args[0].workers}
        assert "serving" in (states["b"], states["c"]) and states["d"] == states["e"] == "serving"


async def test_importers_restart_in_turn_before_the_new_memory_server_starts(monkeypatch):
    async with supervise(monkeypatch, "gpu") as (_, deployment, devices):
        await devices["a"].memory_server.kill()
        await wait_until(lambda: len(deployment.events) == 4)
        assert set(deployment.events) == {("memory server", False), "a", "b", "c"}


async def test_importers_restart_after_a_scale_down(monkeypatch):
    async with supervise(monkeypatch, "gpu") as (supervisor, deployment, devices):
        await supervisor.remove_worker(devices["a"])
        await wait_until(lambda: deployment.events == ["b", "c"])


async def test_no_other_worker_restarts_for_host_memory(monkeypatch):
    async with supervise(monkeypatch, "cpu") as (_, deployment, devices):
        await devices["a"].memory_server.kill()
        await wait_until(lambda: "a" in deployment.events)
        assert len(deployment.events) == 2
