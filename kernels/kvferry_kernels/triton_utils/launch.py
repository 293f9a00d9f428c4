"""Device properties and programmatic dependent launch (PDL) helpers for the Triton kernels."""

import sys
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@cache
def is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


@cache
def get_num_sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 4


@cache
def get_shared_memory_limit() -> int:
    """Return the limit in bytes per thread block. Triton's interpreter has no limit."""
    if not torch.cuda.is_available():
        return sys.maxsize
    limit: int = torch.cuda.get_device_properties().shared_memory_per_block_optin
    return limit


@cache
def get_pdl_kwargs() -> dict[str, Any]:
    """Return launch arguments that let a kernel overlap its predecessor. It must then call `pdl_wait`."""
    return {"USE_PDL": True, "launch_pdl": True} if is_hopper() else {"USE_PDL": False}


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Allow the next kernel to start once all programs of this kernel have called this."""
    if USE_PDL:
        cuda.gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait for the preceding kernel. Before this, write nothing, and read only weights and host uploads."""
    if USE_PDL:
        cuda.gdc_wait()


@triton.jit
def pdl_launch_and_wait(USE_PDL: tl.constexpr) -> None:
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
