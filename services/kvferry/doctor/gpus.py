"""Checks of the GPUs, their driver and their topology, through NVML."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import pynvml

from kvferry.doctor.check_result import CheckResult

_GIB = 1 << 30
_NIXL_MIN_CUDA_VERSION = 13000  # In NVML's encoding: 1000 * major + 10 * minor.
_P2P_READ = 0  # pynvml's own constant is a tuple
_RDMA_DEVICES = Path("/sys/class/infiniband")


def check_gpus() -> Iterator[CheckResult]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        fix = "If this machine has a GPU, install NVIDIA's driver, or start the container with access to it."
        yield CheckResult("GPU", "warn", "There is no NVIDIA driver, so models run on the CPU.", fix)
        return
    except pynvml.NVMLError as error:
        fix = "Run nvidia-smi. After a driver update, reboot so that the module and the library match."
        yield CheckResult("Driver", "fail", f"NVML does not start: {error}.", fix)
        return
    try:
        yield _check_driver()
        handles = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        yield from (_check_gpu(f"GPU {index}", handle) for index, handle in enumerate(handles))
        if len(handles) > 1:
            yield _check_topology(handles)
    except pynvml.NVMLError as error:
        yield CheckResult(
            "GPU", "fail", f"NVML reports: {error}.", "Run nvidia-smi, and read dmesg for Xid errors."
        )
    finally:
        pynvml.nvmlShutdown()


def list_active_rdma_ports() -> list[str]:
    """Return the ports under their UCX names, such as `mlx5_0:1`."""
    states = sorted(_RDMA_DEVICES.glob("*/ports/*/state"))
    return [
        f"{path.parts[-4]}:{path.parts[-2]}" for path in states if path.read_text().split()[-1] == "ACTIVE"
    ]


def check_network() -> Iterator[CheckResult]:
    devices = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if not devices:
        yield CheckResult(
            "Network", "ok", "No RDMA device. One node needs none; between nodes, KV goes over TCP."
        )
    elif resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        yield CheckResult("Network", "ok", f"RDMA devices: {', '.join(devices)}.")
    else:
        fix = "Set `ulimit -l unlimited`, or give the container the IPC_LOCK capability."
        yield CheckResult(
            "Network", "warn", f"Locked memory is limited, which RDMA on {devices[0]} needs.", fix
        )


def _check_driver() -> CheckResult:
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    text = f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}."
    if cuda >= _NIXL_MIN_CUDA_VERSION:
        return CheckResult("Driver", "ok", text)
    return CheckResult("Driver", "fail", f"{text} NIXL is built for CUDA 13.", "Install driver 580 or newer.")


def _check_gpu(topic: str, handle: Any) -> CheckResult:
    memory, (major, minor) = (
        pynvml.nvmlDeviceGetMemoryInfo(handle),
        pynvml.nvmlDeviceGetCudaComputeCapability(handle),
    )
    text = (
        f"{pynvml.nvmlDeviceGetName(handle)}, compute capability {major}.{minor}, "
        f"{memory.free / _GIB:.1f} of {memory.total / _GIB:.1f} GiB free."
    )
    if major < 8:
        return CheckResult(topic, "fail", text, "Use a GPU of compute capability 8.0 or more.")
    if pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT:
        text += " It admits one process at most, and a memory server shares it with its workers."
        return CheckResult(topic, "fail", text, "Have its owner run `nvidia-smi --compute-mode=DEFAULT`.")
    with suppress(pynvml.NVMLError_NotSupported):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            text += " It is split by MIG, whose instances cannot read each other's KV directly."
            return CheckResult(topic, "warn", text, "Give kvferry whole GPUs.")
    if memory.free < 0.9 * memory.total:
        return CheckResult(
            topic, "warn", text, "Other processes reduce the KV cache size; nvidia-smi lists them."
        )
    return CheckResult(topic, "ok", text)


def _check_topology(handles: list[Any]) -> CheckResult:
    def list_pairs_without(capability: int) -> str:
        return ", ".join(
            f"{i}-{j}"
            for (i, first), (j, second) in combinations(enumerate(handles), 2)
            if pynvml.nvmlDeviceGetP2PStatus(first, second, capability) != pynvml.NVML_P2P_STATUS_OK
        )

    if pairs := list_pairs_without(_P2P_READ):
        fix = (
            "Choose linked GPUs with CUDA_VISIBLE_DEVICES (`nvidia-smi topo -m`), or check ACS and the IOMMU."
        )
        return CheckResult("Topology", "warn", f"KV between GPUs {pairs} passes through host memory.", fix)
    if pairs := list_pairs_without(pynvml.NVML_P2P_CAPS_INDEX_NVLINK):
        return CheckResult("Topology", "ok", f"All GPUs reach each other; {pairs} over PCIe, not NVLink.")
    return CheckResult("Topology", "ok", "Every pair of GPUs has NVLink.")
