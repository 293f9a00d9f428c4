"""Copies small arrays to and from a device without waiting for its queued work."""

import asyncio
import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy.typing as npt
import torch

from kvferry.core.errors import StartupError

# Separate from the event loop's default executor, so that a step never waits behind grammar compilation.
_EVENT_WAIT_EXECUTOR = ThreadPoolExecutor(32, "device-event")


def get_local_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def require_gpu() -> None:
    """Raise `StartupError` with CUDA's error message if `get_local_device` would return the CPU."""
    if torch.cuda.is_available():
        return
    reason = "CUDA reports no device"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        reason = " ".join(str(error).split())
    raise StartupError(
        f"A worker on {socket.gethostname()} was assigned a GPU "
        f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}), "
        f"but torch {torch.__version__} cannot use it: {reason.rstrip('.')}. "
        "Run `kvferry doctor` on that node. To serve on the CPU, start with CUDA_VISIBLE_DEVICES empty."
    )


def create_background_executor(name: str) -> ThreadPoolExecutor:
    """Return an executor for torch calls that run concurrently with steps. Its thread uses no OpenMP team.

    With more OpenMP threads than cores, they sleep at every barrier, which slows CPU steps by half.
    """

    def disable_openmp() -> None:
        # Trigger torch's lazy per-thread initialization. `torch.set_num_threads` would affect all threads.
        torch.get_num_threads()
        getattr(ctypes.CDLL(None), "omp_set_num_threads", int)(1)

    return ThreadPoolExecutor(1, name, disable_openmp)


def to_pinned_tensor(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return a host tensor that `device` can copy from without blocking."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def copy_to_device(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    return to_pinned_tensor(values, device).to(device, non_blocking=True)


class DeviceEvent:
    """Marks the device work that is queued so far, and copies `tensors` to the host after it."""

    def __init__(self, device: torch.device, *tensors: torch.Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def result(self) -> list[Any]:
        """The blocking equivalent of `wait`."""
        self.synchronize()
        return [tensor.tolist() for tensor in self._tensors]

    async def wait(self) -> list[Any]:
        """Wait for the marked work, and return the tensors as lists."""
        if self._event is not None and not self._event.query():
            await asyncio.get_running_loop().run_in_executor(_EVENT_WAIT_EXECUTOR, self.synchronize)
        return [tensor.tolist() for tensor in self._tensors]
