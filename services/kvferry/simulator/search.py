"""Searches for the fewest GPUs, and their roles, that meet a latency SLO."""

from collections.abc import Callable, Iterable, Sequence
from math import isclose

from msgspec import Struct

from kvferry.bench.results import BenchSummary
from kvferry.simulator.simulation import Simulation, SimulationScenario, WorkerCounts

MAX_GPUS = 1024
_TTFT_TIMEOUT_FACTOR = 10  # A simulation is aborted if its TTFT exceeds the SLO by this factor.


class LatencySlo(Struct, frozen=True):
    """Limits on the 90th percentile of TTFT and TPOT."""

    first_token_ms: float
    per_token_ms: float

    def get_latency_ratio(self, summary: BenchSummary | None) -> float:
        """Return the greater of TTFT and TPOT, each divided by its limit."""
        if summary is None or summary.first_token_ms is None:
            return float("inf")
        per_token_ms = summary.per_token_ms.p90 if summary.per_token_ms else 0
        return max(summary.first_token_ms.p90 / self.first_token_ms, per_token_ms / self.per_token_ms)


class SimulationTrial(Struct, frozen=True, kw_only=True):
    prefill_share: float  # The requested fraction, which `layout` rounds down.
    layout: WorkerCounts
    meets_goal: bool
    summary: BenchSummary | None  # None if the cluster was overloaded.


class CapacitySearch:
    def __init__(
        self,
        scenario: SimulationScenario,
        slo: LatencySlo,
        prefill_fractions: Sequence[float],
        on_start: Callable[[WorkerCounts], object],
    ) -> None:
        self._scenario = scenario
        self._slo = slo
        self._prefill_fractions = sorted(set(prefill_fractions))
        self._on_start = on_start
        self._trials: dict[WorkerCounts, SimulationTrial] = {}

    @property
    def trials(self) -> list[SimulationTrial]:
        return sorted(self._trials.values(), key=lambda trial: (trial.layout.num_gpus, trial.layout.prefill))

    @property
    def best_trial(self) -> SimulationTrial | None:
        """The trial with the lowest latency ratio among the smallest layouts that meet the SLO."""
        passing = [trial.layout.num_gpus for trial in self.trials if trial.meets_goal]
        return self._get_best_trial(min(passing)) if passing else None

    def evaluate_sizes(self, gpu_counts: Iterable[int]) -> None:
        for num_gpus in gpu_counts:
            self._evaluate_size(num_gpus)

    def find_min_gpus(self) -> None:
        """Double the GPU count, then bisect. Stop early if more GPUs no longer reduce the latency."""
        num_insufficient, num_gpus = 0, 1
        while not self._evaluate_size(num_gpus):
            if num_gpus == MAX_GPUS or (num_gpus >= 8 and self._has_plateaued(num_insufficient, num_gpus)):
                return
            num_insufficient, num_gpus = num_gpus, 2 * num_gpus
        while num_gpus - num_insufficient > max(1, num_gpus // 32):
            middle = (num_insufficient + num_gpus) // 2
            num_insufficient, num_gpus = (
                (num_insufficient, middle) if self._evaluate_size(middle) else (middle, num_gpus)
            )

    def _get_best_trial(self, num_gpus: int) -> SimulationTrial:
        trials = (trial for trial in self.trials if trial.layout.num_gpus == num_gpus)
        return min(trials, key=lambda trial: self._slo.get_latency_ratio(trial.summary))

    def _has_plateaued(self, smaller_count: int, larger_count: int) -> bool:
        """Compare request latency, because TPOT is also constant in a saturated cluster."""
        before = self._get_best_trial(smaller_count).summary
        after = self._get_best_trial(larger_count).summary
        if not (before and before.request_ms and after and after.request_ms):
            return False
        return isclose(before.request_ms.mean, after.request_ms.mean, rel_tol=0.02)

    def _evaluate_size(self, num_gpus: int) -> bool:
        """Simulate each prefill fraction with `num_gpus`, and return whether any meets the SLO."""
        for prefill_fraction in self._prefill_fractions:
            num_prefill = int(prefill_fraction * num_gpus)
            if (layout := WorkerCounts(num_prefill, num_gpus - num_prefill)) not in self._trials:
                self._on_start(layout)
                summary = Simulation(self._scenario, layout).run(
                    _TTFT_TIMEOUT_FACTOR * self._slo.first_token_ms / 1000
                )
                self._trials[layout] = SimulationTrial(
                    prefill_share=prefill_fraction,
                    layout=layout,
                    meets_goal=self._slo.get_latency_ratio(summary) <= 1,
                    summary=summary,
                )
        return self._get_best_trial(num_gpus).meets_goal
