"""Counters in shared memory, for the gateway processes of one run.

Each process writes only its own cell of a counter, so there is no lock that a stopped process could hold.
Two processes that check a limit in the same microsecond may both pass the check.
"""

import fcntl
import mmap
import os
import time
from contextlib import ExitStack, suppress

from kvferry.core.errors import StartupError

MAX_GATEWAYS = 64
_CELLS_PER_COUNTER = MAX_GATEWAYS + 1  # The last cell is a `SharedTokenBucket`'s overflow.
_WINDOW_S = 60


class SharedGauge:
    def __init__(self, cells: "memoryview[float]", process_index: int) -> None:
        self._cells, self._process_index = cells, process_index

    def add(self, amount: float) -> None:
        self._cells[self._process_index] += amount

    def get_total(self) -> float:
        return sum(self._cells[:MAX_GATEWAYS])


class SharedTokenBucket(SharedGauge):
    """A token bucket of capacity `per_minute`. `add` consumes tokens, and may make the level negative."""

    def __init__(self, cells: "memoryview[float]", process_index: int, per_minute: int) -> None:
        super().__init__(cells, process_index)
        self.per_minute = per_minute

    def get_wait_time_s(self) -> float:
        """Return the time until the bucket has at least one token."""
        tokens_per_s = self.per_minute / _WINDOW_S
        unspent = tokens_per_s * (time.monotonic() + _WINDOW_S) - self.get_total()
        # The last cell is the total overflow. Processes that race to write it compute the same value.
        level = unspent - self._cells[-1]
        if level > self.per_minute:
            self._cells[-1] = unspent - self.per_minute
        return max(1 - level, 0) / tokens_per_s


class SharedCounters:
    """Allocates `num_counters` counters. Every process must create the same ones in the same order."""

    def __init__(self, directory: str | None, num_counters: int) -> None:
        self._files = ExitStack()
        self._process_index, descriptor, length = 0, -1, num_counters * _CELLS_PER_COUNTER * 8
        if directory:
            self._process_index = self._acquire_process_index(directory)
            descriptor = self._open_file(f"{directory}/counters")
            os.ftruncate(descriptor, length)
        self._free_cells = memoryview(mmap.mmap(descriptor, length)).cast("d")

    def create_gauge(self) -> SharedGauge:
        """Create a gauge, and reset the value that a dead process with this index may have left."""
        cells = self._allocate_cells()
        cells[self._process_index] = 0
        return SharedGauge(cells, self._process_index)

    def create_token_bucket(self, per_minute: int) -> SharedTokenBucket:
        return SharedTokenBucket(self._allocate_cells(), self._process_index, per_minute)

    def close(self) -> None:
        self._files.close()

    def _allocate_cells(self) -> "memoryview[float]":
        cells, self._free_cells = self._free_cells[:_CELLS_PER_COUNTER], self._free_cells[_CELLS_PER_COUNTER:]
        return cells

    def _acquire_process_index(self, directory: str) -> int:
        for index in range(MAX_GATEWAYS):
            with suppress(BlockingIOError):
                fcntl.flock(self._open_file(f"{directory}/lock-{index}"), fcntl.LOCK_EX | fcntl.LOCK_NB)
                return index
        raise StartupError(f"--api-server-count may be at most {MAX_GATEWAYS}.")

    def _open_file(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._files.callback(os.close, descriptor)
        return descriptor
