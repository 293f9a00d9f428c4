"""Ray scheduling strategies for a GPU, a CPU node or a bundle in a node group."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from kvferry.cluster.config import EngineConfig
from kvferry.core.config import WorkerRole
from kvferry.core.errors import StartupError

PLACEMENT_TIMEOUT_S = 60


def reserve_placement(role: WorkerRole, config: EngineConfig) -> Any:
    """Create a placement group for one worker. Ray's autoscaler sees it as demand until it is placed."""
    bundle: dict[str, float] = {role: 1} if config.node_groups else {}
    if config.node_groups != "cpu":
        bundle["GPU"] = 1
    return PlacementGroupSchedulingStrategy(
        placement_group([bundle] * config.get_tp_size(role), strategy="PACK"), 0
    )


def release_placement(strategy: Any) -> None:
    """Remove a group that `reserve_placement` created. Ray's autoscaler then removes the idle node."""
    remove_placement_group(strategy.placement_group)


def has_gpu(strategy: Any) -> bool:
    is_placement_group = isinstance(strategy, PlacementGroupSchedulingStrategy)
    return is_placement_group and "GPU" in strategy.placement_group.bundle_specs[0]


def reserve_gpus(max_num_gpus: int) -> list[Any]:
    """Reserve up to `max_num_gpus` bundles of one GPU each. All actors of a bundle see the same GPU."""
    num_gpus = min(max_num_gpus, int(ray.available_resources().get("GPU", 0)))
    group = placement_group([{"GPU": 1}] * num_gpus, strategy="PACK") if num_gpus else None
    if group is None or not group.wait(PLACEMENT_TIMEOUT_S):
        raise StartupError("The Ray cluster has no free GPU.")
    return [PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(num_gpus)]


def list_nodes() -> list[Any]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise StartupError("The Ray cluster has no node with a CPU or a GPU.")
    return [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
