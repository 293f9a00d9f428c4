"""Repacking of CPU weights into the layout that their matrix kernel reads.

oneDNN reorders an unpacked matrix on every call, which doubles the duration of a decode step. torch
cannot store that layout in shared memory, so each process has its own copy of a packed weight.
"""

from dataclasses import replace

import torch

from kvferry_kernels import numba_utils
from kvferry_kernels.linear.weights import LinearWeight

_TYPICAL_ROWS = 16


def pack_weight(weight: LinearWeight) -> LinearWeight:
    """Return `weight` with a packed copy of its data, or unchanged if the CPU has no kernel for its dtype."""
    data = weight.data
    if data.dtype not in numba_utils.DTYPE_TAGS:
        return weight
    if data.dtype == torch.float32 and data.shape[1] % 2 == 0 and _is_exact_in_bfloat16(data):
        from kvferry_kernels.linear.numba_matmul import pack_panels  # A GPU worker never imports Numba.

        return replace(weight, packed=pack_panels(data.bfloat16()))
    return replace(weight, packed=torch.ops.mkldnn._reorder_linear_weight(data, _TYPICAL_ROWS))


def _is_exact_in_bfloat16(data: torch.Tensor) -> bool:
    """Test whether the lower 16 bits, which bfloat16 drops, are zero in every element."""
    return not (data.view(torch.int32) & 0xFFFF).count_nonzero()
