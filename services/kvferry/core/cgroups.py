"""Reads the cgroup v1 and v2 limits of this process, including those of ancestor groups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC_SELF = Path("/proc/self")
_UNREADABLE = (OSError, ValueError, KeyError)  # A missing file or key, or a limit of "max".


def get_available_memory(proc_directory: Path = _PROC_SELF) -> float:
    """Return the bytes that can be allocated, counting page cache as free, or infinity without a limit."""
    available = math.inf
    for group in _list_groups("memory", proc_directory):
        with suppress(*_UNREADABLE):
            lines = (group / "memory.stat").read_text().splitlines()
            stats = {key: int(value) for key, value in map(str.split, lines)}
            if "hierarchical_memory_limit" in stats:  # v1
                limit, used = (
                    stats["hierarchical_memory_limit"],
                    stats["total_rss"] + stats.get("total_shmem", 0),
                )
                available = min(available, limit - used)
                continue
            for name in ("memory.max", "memory.high"):
                with suppress(*_UNREADABLE):
                    available = min(
                        available, int((group / name).read_text()) - stats["anon"] - stats["shmem"]
                    )
    return available


def get_cpu_quota(proc_directory: Path = _PROC_SELF) -> float:
    """Return the CPU quota in cores, or infinity without a quota."""
    cores = math.inf
    for group in _list_groups("cpu", proc_directory):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(*_UNREADABLE):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores


def _list_groups(controller: str, proc_directory: Path) -> Iterator[Path]:
    """Yield the directories of this process's group and its visible ancestors in each mounted hierarchy."""
    try:
        memberships = [line.split(":", 2) for line in (proc_directory / "cgroup").read_text().splitlines()]
        mounts = (proc_directory / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for mount in mounts:
        fields = mount.split(" ")
        mount_root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1]
        if filesystem == "cgroup2":
            path = paths.get("")
        elif filesystem == "cgroup" and controller in options.split(","):
            path = paths.get(controller)
        else:
            continue
        # A container's mount may begin at its own group.
        relative = (
            path.relative_to(mount_root) if path and path.is_relative_to(mount_root) else PurePosixPath()
        )
        yield from (Path(mount_point, ancestor) for ancestor in (relative, *relative.parents))
