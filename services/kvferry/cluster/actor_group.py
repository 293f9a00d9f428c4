"""Tensor-parallel actor groups. Each rank has its own device, memory server and worker process.

The supervisor addresses only rank 0. If any rank exits or hangs, all ranks are replaced.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvferry.cluster import placement_groups
from kvferry.cluster.actor_process import ActorProcess
from kvferry.cluster.config import EngineConfig
from kvferry.cluster.hub import ModelSource
from kvferry.cluster.layout import WorkerSlot
from kvferry.core.actor_info import MemoryServerInfo
from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig, WorkerRole
from kvferry.core.errors import StartupError

logger = logging.getLogger(__name__)


class ActorGroup(ActorProcess):
    """The actor of rank 0, which also owns the actors of the other ranks. `options` place rank 0."""

    def __init__(
        self, actor_class: Any, options: dict[str, Any], environment: dict[str, str], tp_size: int
    ) -> None:
        super().__init__(actor_class, options, environment)
        strategies = (_get_rank_strategy(rank, options["scheduling_strategy"]) for rank in range(1, tp_size))
        self.other_ranks = [
            ActorProcess(actor_class, options | {"scheduling_strategy": strategy}, environment)
            for strategy in strategies
        ]

    async def wait_for_failure(
        self, timeout_s: float, is_outdated: Callable[[], str | None] = lambda: None
    ) -> str:
        async def wait_for_rank(rank: int, actor: ActorProcess) -> str:
            return f"has lost rank {rank}, which {await actor.wait_for_failure(timeout_s)}"

        waiters = [
            super().wait_for_failure(timeout_s, is_outdated),
            *(wait_for_rank(*f) for f in enumerate(self.other_ranks, 1)),
        ]
        tasks = list(map(asyncio.create_task, waiters))
        try:
            return await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def kill(self) -> None:
        await asyncio.gather(super().kill(), *(actor.kill() for actor in self.other_ranks))

    async def _get_rank_hosts(self) -> list[str]:
        """Return the host of each rank other than 0."""
        return [
            process_info.host
            for process_info in await asyncio.gather(*(f.fetch_process_info() for f in self.other_ranks))
        ]


class MemoryServerGroup(ActorGroup):
    infos: Sequence[MemoryServerInfo] = ()  # Of the ranks other than 0, once they have started.

    async def start(
        self, model: ModelConfig, cache: CacheConfig, source: ModelSource, *, host: str, **settings: Any
    ) -> MemoryServerInfo:
        """Start every rank's memory server. `model.path` is a path on `host`, the node of rank 0."""

        async def start(rank: int, memory_server: ActorProcess, rank_host: str) -> Any:
            rank_config = replace(model, rank=rank, ranks=len(self.other_ranks) + 1)
            if rank_host != host:
                path = await memory_server.call("fetch_model", source, model.load_format != "dummy")
                rank_config = replace(rank_config, path=path)
            return await memory_server.call("start", rank_config, cache, host=rank_host, **settings)

        members = enumerate(
            zip([self, *self.other_ranks], [host, *await self._get_rank_hosts()], strict=True)
        )
        first, *self.infos = await asyncio.gather(*(start(rank, *member) for rank, member in members))
        info: MemoryServerInfo = await self.call("reconcile_ranks", self.infos) if self.infos else first
        return info


class WorkerGroup(ActorGroup):
    async def start_other_ranks(
        self, role: WorkerRole, memory_servers: MemoryServerGroup, batch: BatchConfig, secret: bytes
    ) -> list[Any]:
        """Start the ranks other than 0, and return the information that rank 0 needs to reach them."""
        members = zip(self.other_ranks, memory_servers.infos, await self._get_rank_hosts(), strict=True)
        return await asyncio.gather(
            *(
                actor.call("start_rank", role, memory_server, batch, secret=secret, host=host)
                for actor, memory_server, host in members
            )
        )


def place_actor_groups(
    slots: list[WorkerSlot], config: EngineConfig, on_gpus: bool
) -> list[tuple[WorkerSlot, Any]]:
    """Return a scheduling strategy for each worker.

    Workers do not share GPUs, so a prefill worker for which too few remain is omitted.
    """
    if not on_gpus:
        nodes = placement_groups.list_nodes()
        return [(slot, nodes[index % len(nodes)]) for index, slot in enumerate(slots)]
    num_gpus = num_free_gpus = int(ray.available_resources().get("GPU", 0))
    placed: list[tuple[WorkerSlot, Any]] = []
    for name, role in slots:
        if (num_free_gpus := num_free_gpus - config.get_tp_size(role)) >= 0:
            placed.append(((name, role), placement_groups.reserve_placement(role, config)))
        elif role == "prefill" and config.prefill_at != "remote":
            logger.warning("No GPUs are left for %s, so decode workers do its work.", name)
        else:
            num_required_gpus = sum(config.get_tp_size(role) for _, role in slots)
            raise StartupError(
                f"The workers need {num_required_gpus} GPUs, and Ray has {num_gpus} free. "
                "Lower --prefill, --decode or --tensor-parallel-size."
            )
    if not all(strategy.placement_group.wait(placement_groups.PLACEMENT_TIMEOUT_S) for _, strategy in placed):
        raise StartupError("Ray did not reserve the workers' GPUs.")
    return placed


def _get_rank_strategy(rank: int, first_strategy: Any) -> Any:
    """Return the rank's bundle of rank 0's placement group, or else rank 0's node."""
    is_placement_group = isinstance(first_strategy, PlacementGroupSchedulingStrategy)
    return (
        PlacementGroupSchedulingStrategy(first_strategy.placement_group, rank)
        if is_placement_group
        else first_strategy
    )
