"""The JIT options and the per-thread scratch memory of the Numba kernels."""

import threading

import numba
import torch

from kvferry_kernels.math_utils import ceil_div

# Reassociation lets loops be vectorized. NaN and infinity keep their IEEE semantics.
_JIT_OPTIONS = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "arcp"},
}
jit_kernel = numba.njit(**_JIT_OPTIONS)
jit_parallel_kernel = numba.njit(parallel=True, **_JIT_OPTIONS)
ThreadScratch = tuple[int, int, int]  # thread count, base address, and bytes per thread


def get_address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _ThreadState(threading.local):
    num_requested_threads = num_threads = 0
    scratch = torch.empty(0, dtype=torch.uint8)


_thread_state = _ThreadState()


def prepare_threads(scratch_bytes: int) -> ThreadScratch:
    """Match Numba's thread count to torch's, and return `scratch_bytes` of memory for each thread.

    Both use one OpenMP team, which is rebuilt whenever its size changes. A kernel cannot allocate the scratch
    itself, because Numba frees an array as soon as only its address is in use.
    """
    if (requested := torch.get_num_threads()) != _thread_state.num_requested_threads:
        _thread_state.num_requested_threads = requested
        _thread_state.num_threads = min(requested, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_thread_state.num_threads)
        if torch.get_num_threads() != requested:  # Numba's initialization resets it.
            torch.set_num_threads(requested)
    stride = ceil_div(scratch_bytes, 64) * 64
    if _thread_state.scratch.numel() < _thread_state.num_threads * stride:
        _thread_state.scratch = torch.empty(_thread_state.num_threads * stride, dtype=torch.uint8)
    return _thread_state.num_threads, _thread_state.scratch.data_ptr(), stride
