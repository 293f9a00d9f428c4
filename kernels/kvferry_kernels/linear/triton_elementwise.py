"""The Triton kernels of `elementwise`."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear.tensors import NormWeight
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait

_TILE_SIZE = 1024


def add_rms_norm(y: torch.Tensor, norm: NormWeight, x: torch.Tensor) -> None:
    warps = min(max(triton.next_power_of_2(x.shape[1]) // 512, 1), 16)
    add_rms_norm_kernel[(len(x),)](
        y, norm.weight, x, norm.eps, x.shape[1], num_warps=warps, **get_pdl_kwargs()
    )


def apply_output_gate(heads: torch.Tensor, qkv: torch.Tensor, head_dim: int) -> torch.Tensor:
    grid = len(heads), triton.cdiv(heads.shape[1], _TILE_SIZE)
    output_gate_kernel[grid](
        heads, qkv, heads.shape[1], qkv.shape[1], head_dim, _TILE_SIZE, **get_pdl_kwargs()
    )
    return heads


def apply_softcap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    grid = len(logits), triton.cdiv(logits.shape[1], _TILE_SIZE)
    softcap_kernel[grid](logits, cap, logits.shape[1], _TILE_SIZE, **get_pdl_kwargs())
    return logits


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh via exp. The hardware instruction has 11-bit precision, and a cap scales the error."""
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def add_rms_norm_kernel(
    y_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    x_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + channels, channels < WIDTH
    norm_weight = tl.load(norm_weight_ptr + channels, mask, 0.0)
    pdl_launch_and_wait(USE_PDL)
    x, y = tl.load(x_ptr + offsets, mask), tl.load(y_ptr + offsets, mask, 0.0).to(tl.float32)
    tl.store(x_ptr + offsets, x + y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * norm_weight, mask)


@triton.jit
def output_gate_kernel(
    heads_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    ptrs, mask = heads_ptr + token * WIDTH + channels, channels < WIDTH
    pdl_launch_and_wait(USE_PDL)
    gates = tl.load(qkv_ptr + token * QKV_WIDTH + (channels // DIM + 1) * DIM + channels, mask, 0.0)
    tl.store(ptrs, tl.load(ptrs, mask) * tl.sigmoid(gates.to(tl.float32)), mask)


@triton.jit
def softcap_kernel(
    logits_ptr: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    ptrs, mask = logits_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    pdl_launch_and_wait(USE_PDL)
    tl.store(ptrs, cap * tanh(tl.load(ptrs, mask, 0.0).to(tl.float32) / cap), mask)
