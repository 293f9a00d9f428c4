"""Keeping the storage Redis within its disk and memory.

With `appendfsync always`, Redis exits when a write fails, and a key's expiry is a write. So while the disk
is nearly full, Redis runs with `appendfsync everysec`, under which it keeps serving reads, and with a
`maxmemory` of one byte, under which it refuses everything but reads and deletions.
"""

import logging
import math
import shutil
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kvferry.cluster.redis_recovery import find_active_aof
from kvferry.core import cgroups
from kvferry.core.disk_space import clear_unused_caches, get_min_free_bytes, preallocate_range

logger = logging.getLogger(__name__)

_MEMORY_FRACTION = 4  # a rewrite's fork can double Redis's memory, and the workers need the rest
_REWRITE_INTERVAL_S = 5
# In the order in which they are safe to apply.
_DISK_FULL_SETTINGS = {"maxmemory": "1", "appendfsync": "everysec", "auto-aof-rewrite-percentage": "0"}
_NORMAL_SETTINGS = {"appendfsync": "always", "auto-aof-rewrite-percentage": "100"}


class DiskGuard:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._min_free_bytes = get_min_free_bytes(directory)
        memory_bytes = min(psutil.virtual_memory().total, cgroups.get_available_memory())
        self._max_memory_bytes = int(memory_bytes) // _MEMORY_FRACTION
        self._last_rewrite_time = -math.inf
        # Their minimum leaves out the buffer of a large command that Redis is receiving.
        self._used_memory_samples: deque[int] = deque(maxlen=5)

    def get_initial_settings(self) -> dict[str, str]:
        settings = {"appendonly": "yes", "auto-aof-rewrite-min-size": str(self._min_free_bytes // 4)}
        if shutil.disk_usage(self._directory).free <= self._min_free_bytes:
            clear_unused_caches(self._directory.parent)
        if shutil.disk_usage(self._directory).free <= self._min_free_bytes:
            return settings | _DISK_FULL_SETTINGS
        return settings | _NORMAL_SETTINGS | {"maxmemory": str(self._max_memory_bytes)}

    def update_settings(self, redis: Any) -> None:
        """Adapt the settings of `redis`, a client, to the disk's free space."""
        info = redis.info("memory") | redis.info("persistence")
        if info["loading"]:
            return
        self._used_memory_samples.append(info["used_memory"])
        dataset_bytes = min(info["aof_current_size"], info["used_memory_dataset"])
        rewrite_bytes = 0 if info["aof_rewrite_in_progress"] else dataset_bytes
        free_bytes = shutil.disk_usage(self._directory).free
        spare_bytes = free_bytes - self._min_free_bytes - rewrite_bytes
        was_full = info["maxmemory"] == 1
        if spare_bytes <= self._min_free_bytes:
            clear_unused_caches(self._directory.parent)
        if spare_bytes <= 0:
            if not was_full:
                _apply_settings(redis, _DISK_FULL_SETTINGS)
                logger.error("Refusing new stored data: %s has %d bytes free.", self._directory, free_bytes)
            if free_bytes > dataset_bytes and info["aof_current_size"] > 1.25 * dataset_bytes:
                self._start_rewrite(redis, info)
            return
        # A new byte takes disk space twice: in the AOF, and in its next rewrite.
        max_memory_bytes = min(self._max_memory_bytes, min(self._used_memory_samples) + spare_bytes // 2)
        if was_full or not math.isclose(max_memory_bytes, info["maxmemory"], rel_tol=0.01):
            _apply_settings(redis, _NORMAL_SETTINGS | {"maxmemory": str(max_memory_bytes)})
        self._preallocate_aof()

    def _start_rewrite(self, redis: Any, info: dict[str, int]) -> None:
        """Reclaim the space of deleted and expired records."""
        has_changes = info["aof_current_size"] != info["aof_base_size"]
        is_due = time.monotonic() - self._last_rewrite_time >= _REWRITE_INTERVAL_S
        if has_changes and is_due and not info["aof_rewrite_in_progress"]:
            self._last_rewrite_time = time.monotonic()
            redis.bgrewriteaof()

    def _preallocate_aof(self) -> None:
        """Cover the writes between the moment at which another process fills the disk and the next update."""
        # Without fallocate, such a write ends Redis before it is acknowledged, and Redis is restarted.
        with suppress(OSError):
            if aof_path := find_active_aof(self._directory):
                with aof_path.open("r+b") as aof:
                    status, length = aof_path.stat(), self._min_free_bytes // 4
                    if status.st_blocks * 512 < status.st_size + length // 2:
                        preallocate_range(aof.fileno(), status.st_size, length)


def _apply_settings(redis: Any, settings: dict[str, str]) -> None:
    for name, value in settings.items():
        redis.config_set(name, value)
