"""Limits a CPU worker's threads to the cores that other processes do not use.

A step synchronizes its threads hundreds of times. If one of them has to share a core, the step is slower
than it would be without that thread.
"""

import os
import time
from typing import NamedTuple

import psutil
import torch

_SAMPLE_INTERVAL_S = 0.25
_TOLERATED_CORE_FRACTION = 0.35  # Other processes may use this much of a core before a thread is removed.


class CpuUsageSample(NamedTuple):
    now_s: float
    other_processes_s: float  # CPU time of other processes on this process's cores, excluding niced ones.


def choose_num_threads(
    before: CpuUsageSample, after: CpuUsageSample, num_cores: int, max_threads: int
) -> int:
    num_busy_cores = (after.other_processes_s - before.other_processes_s) / (after.now_s - before.now_s)
    return max(1, min(max_threads, int(num_cores - num_busy_cores + _TOLERATED_CORE_FRACTION)))


class CpuThreadTuner:
    """Must be used from the thread that runs the steps, because OpenMP's thread count is thread-local."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._max_threads = torch.get_num_threads()
        self._usage = self._sample_usage()

    def reset_after_idle(self) -> None:
        """Discard the usage of an idle period, which is probably that of the client sending this request."""
        if time.monotonic() - self._usage.now_s >= 2 * _SAMPLE_INTERVAL_S:
            self._usage = self._sample_usage()
            self._set_num_threads(self._max_threads)

    def update_num_threads(self) -> None:
        if self._max_threads > 1 and time.monotonic() - self._usage.now_s >= _SAMPLE_INTERVAL_S:
            before, self._usage = self._usage, self._sample_usage()
            self._set_num_threads(
                choose_num_threads(before, self._usage, len(self._cores), self._max_threads)
            )

    def _set_num_threads(self, num_threads: int) -> None:
        if num_threads != torch.get_num_threads():
            torch.set_num_threads(num_threads)

    def _sample_usage(self) -> CpuUsageSample:
        times = [cpu for index, cpu in enumerate(psutil.cpu_times(percpu=True)) if index in self._cores]
        return CpuUsageSample(
            time.monotonic(), sum(cpu.user + cpu.system for cpu in times) - time.process_time()
        )
