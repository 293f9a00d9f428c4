"""The autoscaler's decisions: when a worker switches role, and when one is added or drained. No I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from kvferry.cluster.config import AutoscalerConfig
from kvferry.cluster.control_server import LatencySamples
from kvferry.core.config import WorkerRole
from kvferry.core.messages import WorkerStats

OPPOSITE_ROLE: dict[WorkerRole, WorkerRole] = {"prefill": "decode", "decode": "prefill"}
_LATENCY_QUANTILE = 0.9
_MIN_CONSECUTIVE_INTERVALS = 2
# Below this fraction, more workers would not lower a role's latency. Prefill queues form at a lower one.
_MIN_BUSY_FRACTION: dict[WorkerRole, float] = {"prefill": 0.25, "decode": 0.5}
_MAX_KV_USAGE = 0.9  # Fraction of the decode workers' KV cache.
_MAX_UTILIZATION_AFTER_DRAIN = 0.7  # Fraction of a role's time, KV cache or latency goal.
# Multiplies the delay before a drain. The index is the number of consecutive drains that were reverted.
_SCALE_DOWN_BACKOFF_FACTORS = (1, 4, 16, 64)


class WorkerPoolStats(NamedTuple):
    """The workers of one role, over one interval."""

    num_workers: int
    busy_fraction: float = 0.0  # Fraction of the samples in which a worker had requests.
    kv_usage: float = 0.0  # Fraction of the KV blocks that requests held.
    can_add: bool = False
    can_drain: bool = False

    @classmethod
    def from_samples(
        cls, role: WorkerRole, num_workers: int, loads: Sequence[WorkerStats], can_add: bool, can_drain: bool
    ) -> "WorkerPoolStats":
        """`loads` holds the samples of all `num_workers` workers."""
        loads = loads or [WorkerStats()]
        # A request that waits at a decode worker may be waiting for a prefill worker.
        busy_fraction = fmean(bool(load.running or (role == "prefill" and load.waiting)) for load in loads)
        kv_usage = fmean(load.blocks_in_use / (load.blocks_total or 1) for load in loads)
        return cls(num_workers, busy_fraction, kv_usage, can_add, can_drain)


@dataclass(frozen=True)
class ScalingDecision:
    action: Literal["flip", "add", "drain"]
    role: WorkerRole  # The role that gains a worker or, for a drain, loses one.
    reason: str


class AutoscalerPolicy:
    """A role that has workers keeps at least one."""

    def __init__(self, config: AutoscalerConfig, *, can_switch_roles: bool) -> None:
        self._can_switch_roles = can_switch_roles
        self._config = config
        self._intervals_to_drain = math.ceil(config.scale_down_s / config.interval_s)
        self._num_reverted_drains = dict.fromkeys(OPPOSITE_ROLE, 0)
        # The number of intervals until a role's last drain counts as successful.
        self._drain_evaluation_intervals = dict.fromkeys(OPPOSITE_ROLE, 0)
        self.reset()

    def reset(self) -> None:
        """Discard the observations, which do not apply once the set of workers has changed."""
        self._num_overloaded_intervals = dict.fromkeys(OPPOSITE_ROLE, 0)
        self._num_underloaded_intervals = dict.fromkeys(OPPOSITE_ROLE, 0)

    def decide(
        self, pools: Mapping[WorkerRole, WorkerPoolStats], latencies: LatencySamples
    ) -> ScalingDecision | None:
        ttft_goal, tpot_goal = self._config.ttft_s or math.inf, self._config.tpot_s or math.inf
        overdue = [seconds for seconds in latencies.waiting_s if seconds > ttft_goal]
        ttft, tpot = (
            _compute_quantile(latencies.first_token_s + overdue),
            _compute_quantile(latencies.token_gap_s),
        )
        # Latency as a fraction of the goal. A high TTFT can also be caused by the decode workers.
        latency_ratio: dict[WorkerRole, float] = {"prefill": ttft / ttft_goal, "decode": tpot / tpot_goal}
        if (
            pools["prefill"].busy_fraction < _MIN_BUSY_FRACTION["prefill"]
            or pools["decode"].kv_usage > _MAX_KV_USAGE
        ):
            latency_ratio["decode"] = max(latency_ratio.values())
        for role, pool in pools.items():
            is_overloaded = latency_ratio[role] > 1 and pool.busy_fraction >= _MIN_BUSY_FRACTION[role]
            is_underloaded = not is_overloaded and self._can_remove_worker(role, pool, latency_ratio[role])
            self._num_overloaded_intervals[role] = (
                self._num_overloaded_intervals[role] + 1 if is_overloaded else 0
            )
            self._num_underloaded_intervals[role] = (
                self._num_underloaded_intervals[role] + 1 if is_underloaded else 0
            )
            self._evaluate_last_drain(role)

        reason = f"p90 TTFT is {ttft * 1000:.0f} ms and p90 TPOT is {tpot * 1000:.1f} ms"
        for role in sorted(pools, key=lambda role: -latency_ratio[role]):
            num_donor_intervals = (
                self._num_underloaded_intervals[OPPOSITE_ROLE[role]] if self._can_switch_roles else 0
            )
            if self._num_overloaded_intervals[role] >= _MIN_CONSECUTIVE_INTERVALS:
                if num_donor_intervals >= _MIN_CONSECUTIVE_INTERVALS:
                    return ScalingDecision("flip", role, reason)
                if pools[role].can_add and not num_donor_intervals:
                    return ScalingDecision("add", role, reason)
        for role, pool in pools.items():
            num_required_intervals = (
                self._intervals_to_drain * _SCALE_DOWN_BACKOFF_FACTORS[self._num_reverted_drains[role]]
            )
            if (
                pool.can_drain
                and self._num_underloaded_intervals[role] >= num_required_intervals
                and not any(self._num_overloaded_intervals.values())
            ):
                self._drain_evaluation_intervals[role] = self._intervals_to_drain + _MIN_CONSECUTIVE_INTERVALS
                return ScalingDecision("drain", role, reason)
        return None

    def _evaluate_last_drain(self, role: WorkerRole) -> None:
        """Lengthen the delay before the next drain if the last one caused an overload."""
        if (
            self._drain_evaluation_intervals[role]
            and self._num_overloaded_intervals[role] >= _MIN_CONSECUTIVE_INTERVALS
        ):
            self._drain_evaluation_intervals[role] = 0
            self._num_reverted_drains[role] = min(
                self._num_reverted_drains[role] + 1, len(_SCALE_DOWN_BACKOFF_FACTORS) - 1
            )
        elif self._drain_evaluation_intervals[role]:
            self._drain_evaluation_intervals[role] -= 1
            if not self._drain_evaluation_intervals[role]:
                self._num_reverted_drains[role] = 0

    def _can_remove_worker(self, role: WorkerRole, pool: WorkerPoolStats, latency_ratio: float) -> bool:
        if pool.num_workers <= 1:
            return False
        limit = _MAX_UTILIZATION_AFTER_DRAIN * (pool.num_workers - 1) / pool.num_workers
        has_time, has_low_latency = pool.busy_fraction <= limit, latency_ratio <= limit
        if role == "prefill":
            has_capacity = (has_time and has_low_latency) or pool.busy_fraction <= limit * _MIN_BUSY_FRACTION[
                role
            ]
        else:  # One sequence keeps a decode worker busy, and its step time grows slower than its batch size.
            has_capacity = has_time or (has_low_latency and bool(self._config.tpot_s))
        return has_capacity and pool.kv_usage <= limit


def _compute_quantile(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(_LATENCY_QUANTILE * len(values)) - 1] if values else 0.0
