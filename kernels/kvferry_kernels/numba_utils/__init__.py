"""Support for the Numba kernels, each of which fuses about a dozen torch calls on AVX2 or AVX-512.

The kernels take tensors as raw addresses, with a `dtype_tag` for the element type. Modules that import
Numba are imported only on first use, so a GPU worker never loads it.
"""

from importlib.util import find_spec

import numpy as np
import torch

DtypeTag = np.float32 | np.uint16  # a zero of the element type; uint16 represents bfloat16
DTYPE_TAGS: dict[torch.dtype, DtypeTag] = {}
if find_spec("numba") and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    DTYPE_TAGS[torch.float32] = np.float32(0)
    if torch.cpu._is_avx512_bf16_supported():
        DTYPE_TAGS[torch.bfloat16] = np.uint16(0)


def preload_numba() -> None:
    """Import and initialise Numba, which would otherwise add a second to the first kernel call."""
    if DTYPE_TAGS:
        from numba.core.registry import cpu_target

        cpu_target.target_context.refresh()
