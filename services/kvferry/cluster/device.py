"""The actors of one device, and the initial placement of all devices with Ray."""

from typing import Any

import ray

from kvferry.cluster import placement_groups
from kvferry.cluster.actor_group import MemoryServerGroup, WorkerGroup, place_actor_groups
from kvferry.cluster.actors import MemoryServerActor, WorkerActor
from kvferry.cluster.config import EngineConfig
from kvferry.cluster.layout import WorkerSlot, assign_workers_to_devices
from kvferry.core.actor_info import MemoryServerInfo
from kvferry.core.errors import StartupError

_MEMORY_SERVER_ACTOR, _WORKER_ACTOR = ray.remote(MemoryServerActor), ray.remote(WorkerActor)


class DeviceActors:
    """A memory server and its workers. If `tp_size` > 1, one worker with a memory server for each rank."""

    host = ""  # Empty until Ray has placed the actors.
    info: MemoryServerInfo

    def __init__(
        self, slots: list[WorkerSlot], strategy: Any, environment: dict[str, str], tp_size: int = 1
    ) -> None:
        self.slots = slots
        self.tp_size = tp_size
        self.strategy = strategy
        self.store_id: str | None = None  # Set if this memory server hosts the node's offload store.
        self.workers: dict[WorkerSlot, WorkerGroup] = {}
        self.environment = environment
        self.spawn_actors()

    @property
    def memory_server_infos(self) -> list[MemoryServerInfo]:
        """One entry for each rank, once the memory servers have started."""
        return [self.info, *self.memory_server.infos]

    def spawn_actors(self) -> None:
        """Create all actors at once, so that their imports run in parallel."""
        self.memory_server = MemoryServerGroup(
            _MEMORY_SERVER_ACTOR, self._get_actor_options(), self.environment, self.tp_size
        )
        for slot in self.slots:
            self.spawn_worker(slot)

    def spawn_worker(self, slot: WorkerSlot) -> None:
        self.workers[slot] = WorkerGroup(
            _WORKER_ACTOR, self._get_actor_options(), self.environment, self.tp_size
        )

    def _get_actor_options(self) -> dict[str, Any]:
        on_gpu = placement_groups.has_gpu(self.strategy)
        # One share is the memory server's, and one allows for Ray's rounding.
        gpu_share = 1 / (len(self.slots) + 2) if on_gpu else 0
        return {"num_cpus": 0, "num_gpus": gpu_share, "scheduling_strategy": self.strategy}


def place_actors(config: EngineConfig, environment: dict[str, str]) -> list[DeviceActors]:
    num_workers, autoscaler = config.num_prefill_workers + config.num_decode_workers, config.autoscaler
    slots = assign_workers_to_devices(
        config.num_prefill_workers, config.num_decode_workers, 1, can_switch_roles=config.can_switch_roles
    )[0]
    if config.node_groups:
        return [
            DeviceActors(
                [slot],
                placement_groups.reserve_placement(slot[1], config),
                environment,
                config.get_tp_size(slot[1]),
            )
            for slot in slots
        ]
    on_gpus = bool(ray.cluster_resources().get("GPU"))
    if autoscaler and (autoscaler.max_extra_prefill or autoscaler.max_extra_decode) and not on_gpus:
        raise StartupError("--extra-prefill and --extra-decode need GPUs, or --node-groups.")
    if any(config.get_tp_size(role) > 1 for _, role in slots):
        placements = place_actor_groups(slots, config, on_gpus)
        return [
            DeviceActors([slot], strategy, environment, config.get_tp_size(slot[1]))
            for slot, strategy in placements
        ]
    strategies = placement_groups.reserve_gpus(num_workers) if on_gpus else placement_groups.list_nodes()
    layout = assign_workers_to_devices(
        config.num_prefill_workers,
        config.num_decode_workers,
        len(strategies),
        can_switch_roles=config.can_switch_roles,
    )
    return [
        DeviceActors(slots, strategy, environment)
        for slots, strategy in zip(layout, strategies, strict=False)
    ]
