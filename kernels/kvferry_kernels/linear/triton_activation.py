"""The fused activation, RMSNorm and FP8 quantization kernel that runs between two matmuls."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear import tensors
from kvferry_kernels.linear.tensors import FP8_DTYPE, Activation, NormWeight
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait


def act_norm_quantize(
    x: torch.Tensor, norm: NormWeight | None = None, gate: Activation | None = None, quantize: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the result and, with `quantize`, its row scales. With `gate`, input rows are [gate | up]."""
    if norm is None and not gate and not quantize:
        return x, None
    rows, width = len(x), x.shape[1] // (2 if gate else 1)
    out = x.new_empty(rows, width, dtype=FP8_DTYPE if quantize else x.dtype)
    scale = x.new_empty(rows, dtype=torch.float32) if quantize else None
    padded = triton.next_power_of_2(width)
    chunk = padded if norm or quantize else min(padded, 2048)  # Only those reduce over the whole row.
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    act_norm_quantize_kernel[(rows, triton.cdiv(width, chunk))](
        x,
        norm_weight,
        out,
        scale,
        eps,
        width,
        chunk,
        gate,
        num_warps=min(max(chunk // 512, 1), 16),
        **get_pdl_kwargs(),
    )
    return out, scale


@triton.jit
def activation_factor(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return activation(x) / x."""
    if ACTIVATION == "gelu_tanh":
        x *= 1.5957691216 + 0.0713548163 * x * x  # (1 + tanh u) / 2 is the sigmoid of 2u
    return tl.sigmoid(x)


@triton.jit
def act_norm_quantize_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    mask = channels < WIDTH
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + channels, mask, 0.0)
    pdl_launch_and_wait(USE_PDL)
    x_ptrs = x_ptr + row * (2 * WIDTH if ACTIVATION is not None else WIDTH) + channels
    x = tl.load(x_ptrs, mask, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        x *= activation_factor(x, ACTIVATION) * tl.load(x_ptrs + WIDTH, mask, 0.0)
    if norm_weight_ptr is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * norm_weight
    if scale_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / tensors.FP8_MAX
        tl.store(scale_ptr + row, scale)
        x *= 1 / scale
    tl.store(out_ptr + row * WIDTH + channels, x, mask)
