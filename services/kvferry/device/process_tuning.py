"""Settings that a worker or memory server process must apply before it imports torch."""

import ctypes
import os
import re

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MIB = 1 << 20
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_REQUIRED_ALLOCATOR_OPTIONS = {"expandable_segments": "False", "backend": "native"}


def configure_cuda_allocator() -> None:
    """Override the inherited options that replace `cudaMalloc`: UCX would move such memory over TCP."""
    for variable in _ALLOCATOR_VARIABLES:
        if settings := os.environ.get(variable):
            for option, value in _REQUIRED_ALLOCATOR_OPTIONS.items():
                settings = re.sub(rf"\b{option}\s*:\s*\w+", f"{option}:{value}", settings)
            os.environ[variable] = settings


def tune_process() -> None:
    """Call this before torch is imported, because OpenMP reads its settings once."""
    # By default a waiting thread spins for milliseconds. If another process needs a core, the spinning
    # delays the awaited thread at each of a step's hundreds of barriers.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    # Keep freed activations mapped, so that each layer does not incur page faults for them again.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
    libc.mallopt(_M_TOP_PAD, 64 * _MIB)
