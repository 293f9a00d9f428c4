"""Starts memory servers, offload stores and workers, and tracks the cluster's membership."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import get_args

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvferry.cluster import placement_groups
from kvferry.cluster.config import EngineConfig
from kvferry.cluster.device import DeviceActors
from kvferry.cluster.layout import WorkerSlot, count_active_workers
from kvferry.core.config import ClusterInfo, WorkerInfo, WorkerRole
from kvferry.core.errors import StartupError


@dataclass
class Deployment:
    """Starts and restarts the cluster's actors. Its methods raise `StartupError`."""

    devices: list[DeviceActors]
    config: EngineConfig
    run_id: str
    secret: bytes
    redis_url: str | None

    def __post_init__(self) -> None:
        self.members: dict[str, WorkerInfo] = {}  # The running workers and stores.
        self.roles = dict(slot for device in self.devices for slot in device.slots)  # Current roles.
        self.draining_ids: set[str] = set()
        self._known_members: dict[str, WorkerInfo] = {}
        self._kv_identity: bytes | None = None
        self._max_model_len = 0

    def list_members(self) -> tuple[WorkerInfo, ...]:
        """Return the last state of every worker and store that has run. Retired ids are reused."""
        self._known_members |= self.members
        return tuple(sorted(map(self._describe_member, self._known_members.values()), key=_get_sort_key))

    def get_cluster_info(self) -> ClusterInfo:
        return ClusterInfo(
            run_id=self.run_id,
            secret=self.secret,
            workers=self.list_members(),
            redis_url=self.redis_url,
            prefill_at=self.config.prefill_at,
        )

    def _describe_member(self, member: WorkerInfo) -> WorkerInfo:
        """A worker that restarted with less memory may have a lower `max_model_len` than the cluster."""
        name, max_model_len = member.id, min(member.max_model_len, self._max_model_len)
        if name in self.members:
            state = "draining" if name in self.draining_ids else "serving"
        else:
            state = "down" if name in self._get_used_ids() else "retired"
        return replace(
            member, role=self.roles.get(name, member.role), state=state, max_model_len=max_model_len
        )

    def _get_used_ids(self) -> set[str | None]:
        return {*self.roles, *(device.store_id for device in self.devices)}

    def _find_unused_id(self, prefix: str) -> str:
        return next(name for number in count() if (name := f"{prefix}-{number}") not in self._get_used_ids())

    def add_device(self, node_group: WorkerRole, role: WorkerRole) -> DeviceActors:
        """Request resources in `node_group` from Ray, for one more worker of `role`."""
        name = self._find_unused_id("worker" if self.config.can_switch_roles else role)
        self.roles[name] = role
        strategy = placement_groups.reserve_placement(node_group, self.config)
        self.devices.append(
            DeviceActors(
                [(name, node_group)],
                strategy,
                self.devices[0].environment,
                self.config.get_tp_size(node_group),
            )
        )
        return self.devices[-1]

    def remove_device(self, device: DeviceActors) -> None:
        """Release a device that `add_device` added. Its processes must have exited."""
        placement_groups.release_placement(device.strategy)
        self.devices.remove(device)
        for name, _ in device.slots:
            del self.roles[name]
            self.draining_ids.discard(name)

    def can_remove_device(self, device: DeviceActors) -> bool:
        """False while other devices on its node use the offload store that its memory server hosts."""
        return not device.store_id or all(
            other.host != device.host for other in self.devices if other is not device
        )

    def _assign_store(self, device: DeviceActors) -> None:
        """The first memory server on a node hosts its offload store. A restart may change the node."""
        others = (each for each in self.devices if each is not device)
        if any(other.store_id and other.host == device.host for other in others):
            device.store_id = None
        else:
            device.store_id = device.store_id or self._find_unused_id("store")

    def get_store(self, device: DeviceActors) -> WorkerInfo | None:
        store_ids = (other.store_id for other in self.devices if other.store_id and other.host == device.host)
        return self.members.get(next(store_ids, ""))

    async def start(self, on_stage_done: Callable[[str], None]) -> None:
        """Load the model on each device, then start its workers. Calls `on_stage_done` after each stage."""
        devices = self.devices
        await asyncio.gather(*(device.memory_server.fetch_process_info() for device in devices))
        on_stage_done("Started the memory servers")
        await asyncio.gather(*map(self.start_memory_server, devices))
        on_stage_done(f"Loaded the model ({' | '.join(device.info.summary for device in devices)})")
        await asyncio.gather(*map(self.start_store, devices))
        await asyncio.gather(
            *(self.start_worker(device, slot) for device in devices for slot in device.slots)
        )
        self._max_model_len = min(worker.max_model_len for worker in self.members.values())
        on_stage_done("Started the workers")

    async def start_memory_server(self, device: DeviceActors) -> None:
        config, model = self.config, self.config.model
        device.host = (await device.memory_server.fetch_process_info()).host
        is_remote = device.host != ray.util.get_node_ip_address()
        if is_remote and (self.redis_url or "").startswith("unix:"):
            raise StartupError(
                "Workers on other nodes cannot reach a local Redis. Name one with --redis-url."
            )
        if is_remote or config.node_groups:
            path = await device.memory_server.call("fetch_model", config.source, model.load_format != "dummy")
            model = replace(model, path=path)
        num_active_workers = count_active_workers(
            device.slots,
            config.num_decode_workers,
            "remote" if config.can_switch_roles else config.prefill_at,
        )
        device.info = await device.memory_server.start(
            model,
            config.cache,
            config.source,
            num_workers=num_active_workers,
            secret=self.secret,
            host=device.host,
            max_num_batched_tokens=config.batch.max_num_batched_tokens,
        )
        self._kv_identity = self._kv_identity or device.info.identity
        if device.info.identity != self._kv_identity:
            raise StartupError(
                f"{model.path} on {device.host} holds different weights from the rest of the cluster, "
                "or runs them in a different type."
            )

    async def start_store(self, device: DeviceActors) -> None:
        self._assign_store(device)
        if device.store_id:
            settings = {"run_id": self.run_id, "secret": self.secret, "redis_url": self.redis_url}
            if store := await device.memory_server.call(
                "start_store",
                device.store_id,
                self.config.offload,
                ranks=self.config.decode_tp_size,
                **settings,
            ):
                self.members[store.id] = store

    async def start_worker(self, device: DeviceActors, slot: WorkerSlot) -> WorkerInfo | None:
        """Start the worker of `slot`, and return the offload store that it was given."""
        actor = device.workers[slot]
        await actor.fetch_process_info()
        store = self.get_store(device)
        name, can_switch_roles = slot[0], self.config.can_switch_roles
        # A decode worker has every component that either role needs.
        role = "decode" if can_switch_roles else slot[1]
        other_ranks = await actor.start_other_ranks(
            role, device.memory_server, self.config.batch, self.secret
        )
        member = await actor.call(
            "start",
            name,
            role,
            device.info,
            self.config.batch,
            other_ranks=other_ranks,
            run_id=self.run_id,
            secret=self.secret,
            host=device.host,
            redis_url=self.redis_url,
            store=store,
        )
        if can_switch_roles:
            await actor.call("set_role", self.roles[name])
        self.members[name] = member
        return store

    def respawn_device(self, device: DeviceActors) -> None:
        """Recreate the device's actors. Ray moves a GPU bundle off a lost node; this replaces CPU nodes."""
        if isinstance(device.strategy, NodeAffinitySchedulingStrategy):
            used_node_ids = {other.strategy.node_id for other in self.devices if other is not device}
            used_node_ids.discard(device.strategy.node_id)  # Tensor-parallel workers may share a node.
            free_nodes = {
                node.node_id: node
                for node in placement_groups.list_nodes()
                if node.node_id not in used_node_ids
            }
            if not free_nodes:
                raise StartupError("Its node has left the Ray cluster, and no other node is free.")
            device.strategy = free_nodes.get(device.strategy.node_id) or free_nodes.popitem()[1]
        device.spawn_actors()


def _get_sort_key(worker: WorkerInfo) -> tuple[int, int, str]:
    return get_args(WorkerRole).index(worker.role), len(worker.id), worker.id
