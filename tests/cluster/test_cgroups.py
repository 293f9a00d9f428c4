"""Memory and CPU limits, read from cgroup file trees as each kind of host lays them out."""

import math

import pytest

from kvferry.core.cgroups import get_available_memory, get_cpu_quota

V1_UNLIMITED = 9223372036854771712


def write_tree(root, memberships, mounts, files):
    """`mounts` has a (root, directory, filesystem, options) for each hierarchy. Returns /proc/self."""
    mount_lines = [
        f"30 20 0:25 {mount_root} {root / directory} rw shared:9 - {filesystem} cgroup {options}\n"
        for mount_root, directory, filesystem, options in [("/", "other", "ext4", "rw"), *mounts]
    ]
    for name, text in (files | {"proc/cgroup": memberships, "proc/mountinfo": "".join(mount_lines)}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root / "proc"


def build_v2_group(directory, used, maximum="max", high="max", quota="max"):
    files = {"memory.max": maximum, "memory.high": high, "cpu.max": f"{quota} 100000"}
    files["memory.stat"] = f"anon {used - 10}\nfile 5000\nshmem 10"
    return {f"{directory}/{name}": f"{text}\n" for name, text in files.items()}


def build_v1_group(directory, used, limit, quota=-1):
    stats = (
        f"rss 1\nhierarchical_memory_limit {limit}\ntotal_cache 5000\ntotal_rss {used - 10}\ntotal_shmem 10\n"
    )
    return {
        f"memory/{directory}/memory.stat": stats,
        f"cpu/{directory}/cpu.cfs_quota_us": f"{quota}\n",
        f"cpu/{directory}/cpu.cfs_period_us": "100000\n",
    }


def build_v1_mounts(mount_root):
    return [(mount_root, "memory", "cgroup", "rw,memory"), (mount_root, "cpu", "cgroup", "rw,cpu,cpuacct")]


V2_MOUNTS = [("/", "v2", "cgroup2", "rw")]
HOSTS = {
    "v2 container": ("0::/\n", V2_MOUNTS, build_v2_group("v2", 100, 1000, quota=150000), 900, 1.5),
    "v2 without limits": ("0::/\n", V2_MOUNTS, build_v2_group("v2", 100), math.inf, math.inf),
    "systemd service in a fuller slice": (
        "0::/a.slice/b.service\n",
        V2_MOUNTS,
        build_v2_group("v2/a.slice", 1700, 2000, quota=200000)
        | build_v2_group("v2/a.slice/b.service", 100, 1000),
        300,
        2,
    ),
    "systemd MemoryHigh": (
        "0::/b.service\n",
        V2_MOUNTS,
        build_v2_group("v2/b.service", 100, high=500),
        400,
        math.inf,
    ),
    "v1 container": (
        "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n0::/\n",
        build_v1_mounts("/docker/1"),
        build_v1_group(".", 100, 1000, quota=300000),
        900,
        3,
    ),
    "v1 Slurm step": (
        "4:memory:/slurm/job/step\n3:cpu,cpuacct:/\n0::/\n",
        build_v1_mounts("/") + V2_MOUNTS,
        build_v1_group(".", 9000, V1_UNLIMITED)
        | build_v1_group("slurm/job", 400, 1000)
        | build_v1_group("slurm/job/step", 100, 1000),
        600,
        math.inf,
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limit_of_any_ancestor_group_applies(tmp_path, host):
    *tree, expected_bytes, expected_cores = HOSTS[host]
    proc_directory = write_tree(tmp_path, *tree)
    assert get_available_memory(proc_directory) == expected_bytes
    assert get_cpu_quota(proc_directory) == expected_cores


def test_a_host_without_cgroups_has_no_limit(tmp_path):
    assert get_available_memory(tmp_path) == get_cpu_quota(tmp_path) == math.inf
