"""Operating-system utilities: CPU cores, ports, run directories and process trees."""

import ctypes
import math
import os
import signal
import socket
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from kvferry.core import cgroups

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MAX_TEMP_PREFIX = 14  # Ray's sockets are nested below it, and a socket path has at most 107 bytes.
_prctl = ctypes.CDLL(None).prctl


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, limited by its cgroup quota."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cgroups.get_cpu_quota()))


def make_run_directory() -> Path:
    """Create a private directory with a short path."""
    parent = tempfile.gettempdir()
    return Path(
        tempfile.mkdtemp(prefix="kvferry-", dir=parent if len(parent) <= _MAX_TEMP_PREFIX else "/tmp")
    )


def reserve_port(listener: socket.socket) -> socket.socket:
    """Replace `listener` with a bound socket that lets only SO_REUSEPORT sockets listen on its port.

    A second server then finds the port in use, even while this one is still starting.
    """
    with listener:
        family, address = listener.family, listener.getsockname()
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(address)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return reservation


def set_parent_death_signal() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def set_child_subreaper() -> None:
    """Keep every descendant in this process's tree, even after its parent exits."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def get_process_start_time(pid: int) -> int:
    """Return the start time in clock ticks since boot. It distinguishes processes with a reused `pid`."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


def kill_process(pid: int, started_at: int) -> None:
    """Return when the process's last thread has exited, which frees its memory and connections."""
    with suppress(OSError, psutil.NoSuchProcess):
        if get_process_start_time(pid) == started_at:
            process = psutil.Process(pid)
            process.kill()
            while process.is_running() and (process.status(), process.num_threads()) != ("zombie", 1):
                time.sleep(0.02)


def get_descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def kill_descendants(excluded: Collection[psutil.Process] = ()) -> None:
    for _ in range(3):  # A process may fork while the descendants are being listed.
        if not (targets := get_descendants().difference(excluded)):
            return
        for process in targets:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(targets, timeout=5)
