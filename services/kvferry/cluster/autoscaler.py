"""The autoscaler's loop: collect the gateways' reports, and apply the policy's decision."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from kvferry.cluster.autoscaler_policy import (
    OPPOSITE_ROLE,
    AutoscalerPolicy,
    ScalingDecision,
    WorkerPoolStats,
)
from kvferry.cluster.config import AutoscalerConfig
from kvferry.cluster.control_server import ControlServer, GatewayReport, LatencySamples
from kvferry.cluster.deployment import Deployment
from kvferry.cluster.device import DeviceActors
from kvferry.cluster.supervisor import Supervisor
from kvferry.core.config import WorkerRole
from kvferry.core.errors import StartupError
from kvferry.core.messages import WorkerStats

logger = logging.getLogger(__name__)
_SAMPLES_PER_INTERVAL = 10  # Of the workers' statistics.
_FAILURE_COOLDOWN_S = 60


class Autoscaler:
    def __init__(
        self, config: AutoscalerConfig, deployment: Deployment, supervisor: Supervisor, control: ControlServer
    ) -> None:
        self._config = config
        self._deployment = deployment
        self._supervisor = supervisor
        self._control = control
        self._can_switch_roles = deployment.config.can_switch_roles
        self._policy = AutoscalerPolicy(config, can_switch_roles=self._can_switch_roles)
        self._num_fixed_devices = len(deployment.devices)
        self._resize_task: asyncio.Task[None] | None = None  # A resize takes minutes; role switches continue.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            while True:
                reports = await self._collect_reports()
                if not reports:  # Gateways that do not answer may still be serving.
                    self._policy.reset()
                    continue
                pools = {role: self._get_pool_stats(role, reports) for role in OPPOSITE_ROLE}
                decision = self._policy.decide(
                    pools, _merge_latencies([report.latencies for report in reports])
                )
                if decision:
                    await self._apply_decision(decision, reports)
                    self._policy.reset()

    async def _collect_reports(self) -> list[GatewayReport]:
        reports: list[GatewayReport] = []
        for sample in range(1, _SAMPLES_PER_INTERVAL + 1):
            await asyncio.sleep(self._config.interval_s / _SAMPLES_PER_INTERVAL)
            reports += filter(
                None, await self._control.collect_reports(latencies=sample == _SAMPLES_PER_INTERVAL)
            )
        return reports

    async def _apply_decision(self, decision: ScalingDecision, reports: list[GatewayReport]) -> None:
        role, reason = decision.role, decision.reason
        if decision.action == "flip":
            await self._switch_role(role, reports, reason)
        elif decision.action == "add":
            logger.info("Adding a %s worker: %s.", role, reason)
            self._start_resize(self._supervisor.add_worker(self._list_available_node_groups(role)[0], role))
        else:
            device = self._list_removable_devices(role)[0]
            [(name, _)] = device.slots
            if self._deployment.roles[name] != role:
                await self._switch_role(OPPOSITE_ROLE[role], reports, f"it replaces {name}")
            logger.info("Draining %s: %s.", name, reason)
            self._start_resize(self._supervisor.remove_worker(device))

    async def _switch_role(self, role: WorkerRole, reports: list[GatewayReport], reason: str) -> None:
        """Give `role` to the worker of the opposite role that has the fewest blocks in use."""
        loads = reports[-1].loads
        name = min(
            self._list_serving_workers(OPPOSITE_ROLE[role]),
            key=lambda name: loads.get(name, WorkerStats()).blocks_in_use,
        )
        logger.info("Switching %s to %s: %s.", name, role, reason)
        await self._supervisor.switch_role(name, role)

    def _start_resize(self, change: Coroutine[Any, Any, None]) -> None:
        async def resize() -> None:
            try:
                await change
            except StartupError as error:
                logger.error("Cannot add a worker: %s", error)
                await asyncio.sleep(_FAILURE_COOLDOWN_S)
            self._policy.reset()

        self._resize_task = self._tasks.create_task(resize())

    def _list_available_node_groups(self, role: WorkerRole) -> list[WorkerRole]:
        """Return the node groups that have capacity for a new worker of `role`, in order of preference."""
        used_groups = [device.slots[0][1] for device in self._deployment.devices[self._num_fixed_devices :]]
        groups = (role, OPPOSITE_ROLE[role]) if self._can_switch_roles else (role,)
        return [
            group for group in groups if used_groups.count(group) < self._config.get_max_extra_workers(group)
        ]

    def _list_removable_devices(self, role: WorkerRole) -> list[DeviceActors]:
        """Return the added devices that a scale-down of `role` may remove, in order of preference."""
        deployment = self._deployment
        removable = [
            device
            for device in reversed(deployment.devices[self._num_fixed_devices :])
            if deployment.can_remove_device(device)
        ]
        same_role = [device for device in removable if deployment.roles[device.slots[0][0]] == role]
        return removable if self._can_switch_roles and not same_role else same_role

    def _list_serving_workers(self, role: WorkerRole) -> list[str]:
        return [
            member.id
            for member in self._deployment.list_members()
            if (member.role, member.state) == (role, "serving")
        ]

    def _get_pool_stats(self, role: WorkerRole, reports: list[GatewayReport]) -> WorkerPoolStats:
        names = self._list_serving_workers(role)
        loads = [report.loads[name] for report in reports for name in names if name in report.loads]
        is_resize_done = not self._resize_task or self._resize_task.done()
        can_add, can_drain = (
            is_resize_done and bool(self._list_available_node_groups(role)),
            is_resize_done and bool(self._list_removable_devices(role)),
        )
        return WorkerPoolStats.from_samples(role, len(names), loads, can_add, can_drain)


def _merge_latencies(parts: list[LatencySamples]) -> LatencySamples:
    fields = LatencySamples.__struct_fields__
    return LatencySamples(*([value for part in parts for value in getattr(part, field)] for field in fields))
