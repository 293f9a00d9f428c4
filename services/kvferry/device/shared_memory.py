"""Memory that one process owns and others on its device map: CUDA IPC on a GPU, or a memfd on the host.

Both kinds are freed when the processes that use them exit, even after `kill -9`.
"""

import ctypes
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from kvferry.core.math_utils import ceil_div

TensorSpecMap = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
_ALIGNMENT = 256
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class SharedMemoryHandle:
    size: int
    path: str | None = None
    cuda_ipc: tuple[Any, ...] | None = None


class SharedDeviceMemory:
    """Allocates shareable memory. `data` is a flat tensor of bytes."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._path = None
        if device.type == "cuda":
            self.data = torch.zeros(size, dtype=torch.uint8, device=device)
        else:
            descriptor = _create_memfd()
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
            self.data = attach_shared_memory(self.get_handle())

    def get_handle(self) -> SharedMemoryHandle:
        if self._path is not None:
            return SharedMemoryHandle(os.stat(self._path).st_size, path=self._path)
        torch.cuda.synchronize()
        return SharedMemoryHandle(len(self.data), cuda_ipc=self.data.untyped_storage()._share_cuda_())


def _create_memfd() -> int:
    """Call libc directly: interpreters that were built against an old glibc have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvferry", _MFD_CLOEXEC)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"memfd_create failed: {os.strerror(error_number)}")
    return descriptor


def attach_shared_memory(handle: SharedMemoryHandle) -> torch.Tensor:
    if handle.path is not None:
        with open(handle.path, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), handle.size), dtype=torch.uint8)
    assert handle.cuda_ipc is not None
    torch.cuda.init()
    storage = torch.UntypedStorage._new_shared_cuda(*handle.cuda_ipc)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[: handle.size]


def get_packed_size(tensor_specs: TensorSpecMap) -> int:
    return sum(_align_size(prod(shape) * dtype.itemsize) for shape, dtype in tensor_specs.values())


def unpack_tensors(data: torch.Tensor, tensor_specs: TensorSpecMap) -> dict[str, torch.Tensor]:
    """Return the tensors of `tensor_specs` as consecutive, aligned views of `data`."""
    tensors, start = {}, 0
    for name, (shape, dtype) in tensor_specs.items():
        size = prod(shape) * dtype.itemsize
        tensors[name] = data[start : start + size].view(dtype).view(shape)
        start += _align_size(size)
    return tensors


def _align_size(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
