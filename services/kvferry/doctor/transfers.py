"""Checks torch, Triton and NIXL with real block transfers. UCX does not report a fallback to a slow path."""

from collections.abc import Iterator

from kvferry.core.environment import STAGING_VARIABLE
from kvferry.core.errors import StartupError
from kvferry.doctor.check_result import CheckResult
from kvferry.doctor.probe import ProbeProcess, TransferBandwidth

# In GB/s. UCX's staged copies stay under 1 for a GPU, and even PCIe 3 does 10.
_MIN_GB_PER_S = {"gpu": 5.0, "host": 0.2}
_FIXES = {
    "gpu": "Unset UCX_TLS and UCX_CUDA_IPC_*. Containers must share an IPC namespace and see both GPUs.",
    "host": "Try again when the machine is idle, and unset UCX_TLS.",
}


def check_transfers(has_gpu: bool) -> Iterator[CheckResult]:
    try:
        with (
            ProbeProcess("source") as source,
            ProbeProcess("memory server") as memory_server,
            ProbeProcess("reader") as reader,
        ):
            version, gpus = reader.receive_result()
            if has_gpu and not gpus:
                fix = "Install a CUDA build of torch, and check CUDA_VISIBLE_DEVICES."
                yield CheckResult("torch", "fail", f"Version {version} sees no GPU.", fix)
            else:
                yield CheckResult("torch", "ok", f"Version {version}, {gpus} GPU(s).")
            reader.send((memory_server.receive_result(), source.receive_result()))
            direct, staged, *others = reader.receive_result()
            yield judge_direct_path(direct, staged)
            yield from map(check_bandwidth, [staged, *others])
    except StartupError as error:
        fix = (
            "Reinstall torch and nixl-cu13, and unset UCX_*. On a GPU, Triton needs gcc and Python's headers."
        )
        yield CheckResult("NIXL", "fail", str(error), fix)


def judge_direct_path(direct: TransferBandwidth, staged: TransferBandwidth) -> CheckResult:
    """A failed direct path is only a warning if the staged path works."""
    if direct.gb_per_s is None and staged.gb_per_s is not None:
        text = f"{direct.path}: NIXL cannot read into memory that another process owns."
        return CheckResult(
            "NIXL", "warn", text, f"Set {STAGING_VARIABLE}=1, so that workers use a staging buffer."
        )
    return check_bandwidth(direct)


def check_bandwidth(bandwidth: TransferBandwidth) -> CheckResult:
    if bandwidth.gb_per_s is None:
        return CheckResult(
            "NIXL", "fail", f"{bandwidth.path}: the blocks did not arrive intact.", _FIXES[bandwidth.tier]
        )
    text = f"{bandwidth.path}: {bandwidth.gb_per_s:.1f} GB/s over {bandwidth.transport}, checksums equal."
    if bandwidth.gb_per_s < _MIN_GB_PER_S[bandwidth.tier]:
        return CheckResult("NIXL", "warn", f"{text} That is a slow path.", _FIXES[bandwidth.tier])
    return CheckResult("NIXL", "ok", text)
