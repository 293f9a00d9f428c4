"""Hang detection and restart back-off for the cluster's processes. No I/O."""

import time
from collections import deque
from collections.abc import Callable

HEARTBEAT_INTERVAL_S = 1.0
_MIN_BUSY_CPU_FRACTION = 0.01  # Fraction of a core. An idle event loop uses far less.
_LONG_STEP_TIMEOUT_FACTOR = 20  # Multiplies the timeout.
_RESTART_DELAYS_S = (0, 0, 1, 2, 4, 8, 16, 30)
_STABLE_UPTIME_S = 15.0


class LivenessMonitor:
    """Evaluates one heartbeat every `HEARTBEAT_INTERVAL_S`.

    It counts heartbeats and not seconds, so a pause of the supervisor does not fail a worker.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._max_missed_heartbeats = max(round(timeout_s / HEARTBEAT_INTERVAL_S), 2)
        self._num_loop_iterations = -1
        self._num_missed_heartbeats = 0
        self._num_stalled_heartbeats = 0
        self._cpu_samples_s: deque[float] = deque(maxlen=self._max_missed_heartbeats + 1)

    def record_heartbeat(self, heartbeat: tuple[int, float] | None) -> str | None:
        """Return the reason why the actor counts as hung, or None.

        `heartbeat` is its event loop's (iteration count, CPU seconds), or None if it did not reply.
        """
        if heartbeat is None:
            self._num_missed_heartbeats += 1
            return (
                f"has not answered for {self._timeout_s:g} s"
                if self._num_missed_heartbeats >= self._max_missed_heartbeats
                else None
            )
        num_iterations, cpu_s = heartbeat
        self._num_stalled_heartbeats = (
            self._num_stalled_heartbeats + 1 if num_iterations == self._num_loop_iterations else 0
        )
        self._num_loop_iterations, self._num_missed_heartbeats = num_iterations, 0
        self._cpu_samples_s.append(cpu_s)
        if (
            self._num_stalled_heartbeats >= self._max_missed_heartbeats
            and cpu_s - self._cpu_samples_s[0] < _MIN_BUSY_CPU_FRACTION * self._timeout_s
        ):
            return f"has neither finished a step nor computed for {self._timeout_s:g} s"
        if self._num_stalled_heartbeats >= _LONG_STEP_TIMEOUT_FACTOR * self._max_missed_heartbeats:
            return f"has been in one step for {_LONG_STEP_TIMEOUT_FACTOR * self._timeout_s:g} s"
        return None


class RestartBackoff:
    """The restart delay, which grows while a process keeps exiting soon after it starts."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._num_failures = 0
        self._started_at: float | None = None

    def record_start(self) -> None:
        self._started_at = self._clock()

    def record_failure(self) -> float:
        """Return the delay in seconds before the next start."""
        if self._started_at is not None and self._clock() - self._started_at >= _STABLE_UPTIME_S:
            self._num_failures = 0
        self._started_at = None
        self._num_failures += 1
        return _RESTART_DELAYS_S[min(self._num_failures, len(_RESTART_DELAYS_S)) - 1]
