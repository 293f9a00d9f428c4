"""A memory-bound matmul for a few tokens, fused with the norm, bias, activation and residual addition."""

from typing import Any

import numpy as np
import torch
from numba import prange

from kvferry_kernels.linear.tensors import LinearTensors, NormWeight
from kvferry_kernels.numba_utils import DTYPE_TAGS, launch, simd
from kvferry_kernels.numba_utils.launch import ThreadScratch, get_address, jit_kernel, jit_parallel_kernel
from kvferry_kernels.numba_utils.simd import LANES, NARROW


def matvec(
    x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, gated: bool, add_to: torch.Tensor | None
) -> torch.Tensor:
    """Multiply `x` by `weight`. With `gated`, its rows are [gate | up] and the result is silu(gate) * up."""
    (num_tokens, columns), rows = x.shape, weight.data.shape[0] >> gated
    out = x.new_empty(num_tokens, rows) if add_to is None else add_to
    _matvec_kernel(
        x.data_ptr(),
        *get_norm_arguments(norm),
        weight.data.data_ptr(),
        get_address(weight.bias),
        out.data_ptr(),
        num_tokens,
        rows,
        columns,
        gated,
        add_to is not None,
        launch.prepare_threads(x.nbytes),
        DTYPE_TAGS[x.dtype],
    )
    return out


def get_norm_arguments(norm: NormWeight | None) -> tuple[int, float]:
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


@jit_parallel_kernel
def _matvec_kernel(
    x: int,
    norm_weight: int,
    eps: float,
    weight: int,
    bias: int,
    out: int,
    num_tokens: int,
    rows: int,
    columns: int,
    gated: bool,
    add: bool,
    thread_scratch: ThreadScratch,
    dtype_tag: Any,
) -> None:
    num_threads, scratch, stride = thread_scratch
    for thread in prange(num_threads):
        first, last = rows * np.int64(thread) // num_threads, rows * (np.int64(thread) + 1) // num_threads
        _matvec_rows(
            x,
            norm_weight,
            eps,
            weight,
            bias,
            out,
            num_tokens,
            rows,
            columns,
            gated,
            add,
            first,
            last,
            scratch + np.int64(thread) * stride,
            dtype_tag,
        )


@jit_kernel
def _matvec_rows(
    x: int,
    norm_weight: int,
    eps: float,
    weight: int,
    bias: int,
    out: int,
    num_tokens: int,
    rows: int,
    columns: int,
    gated: bool,
    add: bool,
    first: int,
    last: int,
    normed: int,
    dtype_tag: Any,
) -> None:
    row_bytes = columns * simd.itemsize(dtype_tag)
    if norm_weight:
        for offset in range(0, num_tokens * row_bytes, row_bytes):
            rms_norm(normed + offset, x + offset, norm_weight, columns, eps, dtype_tag)
        x = normed

    def compute_dot(row: int, token: int) -> Any:
        total, weight_row, x_row = simd.splat(0, NARROW), weight + row * row_bytes, x + token * row_bytes
        for offset in range(0, row_bytes, 4 * LANES):
            simd.prefetch(weight_row + offset + simd.PREFETCH_DISTANCE_BYTES)
            total = simd.mac(
                total, simd.load(weight_row + offset, NARROW), simd.load(x_row + offset, NARROW), dtype_tag
            )
        return simd.reduce_sum(total) + (simd.load_scalar(bias, row, dtype_tag) if bias else np.float32(0))

    for row in range(first, last):
        for token in range(num_tokens):
            y = compute_dot(row, token)
            if gated:
                y *= compute_dot(rows + row, token) / (np.float32(1) + np.exp(-y))
            simd.store_scalar(
                out,
                token * rows + row,
                dtype_tag,
                y + simd.load_scalar(out, token * rows + row, dtype_tag) if add else y,
            )


@jit_kernel
def rms_norm(target: int, x: int, norm_weight: int, count: int, eps: float, dtype_tag: Any) -> None:
    factor = inverse_rms(x, count, eps, dtype_tag)
    for i in range(count):
        simd.store_scalar(
            target,
            i,
            dtype_tag,
            simd.load_scalar(x, i, dtype_tag) * factor * simd.load_scalar(norm_weight, i, dtype_tag),
        )


@jit_kernel
def inverse_rms(x: int, count: int, eps: float, dtype_tag: Any) -> Any:
    sum_squares = np.float32(0)
    for i in range(count):
        sum_squares += simd.load_scalar(x, i, dtype_tag) * simd.load_scalar(x, i, dtype_tag)
    return np.float32(1 / np.sqrt(sum_squares / count + eps))
