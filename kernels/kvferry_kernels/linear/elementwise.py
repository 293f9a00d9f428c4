"""Normalization, activation, gating and soft-capping operations."""

import torch
from torch.nn import functional

from kvferry_kernels.linear import triton_elementwise as gpu
from kvferry_kernels.linear.tensors import Activation, NormWeight
from kvferry_kernels.linear.triton_activation import act_norm_quantize


def act_and_mul(y: torch.Tensor, activation: Activation = "silu") -> torch.Tensor:
    """Map rows of [gate | up] to activation(gate) * up."""
    if y.is_cuda:
        return act_norm_quantize(y, gate=activation)[0]
    gate, up = y.chunk(2, dim=1)
    activated = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return activated.mul_(up)


def rms_norm(x: torch.Tensor, norm: NormWeight) -> torch.Tensor:
    if x.is_cuda:
        return act_norm_quantize(x, norm)[0]
    if norm.weight.dtype != x.dtype:
        return rms_norm(x.float(), norm).to(x.dtype)
    return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def add_rms_norm(y: torch.Tensor, norm: NormWeight, x: torch.Tensor) -> None:
    """Add the normalized `y` to `x` in place."""
    if x.is_cuda:
        return gpu.add_rms_norm(y, norm, x)
    x.add_(torch.rms_norm(y.float(), norm.weight.shape, norm.weight.float(), norm.eps))


def apply_output_gate(heads: torch.Tensor, qkv: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Multiply `heads` by sigmoid(gates) in place. In `qkv`, each head's gates follow its query."""
    if heads.is_cuda:
        return gpu.apply_output_gate(heads, qkv, head_dim)
    gates = qkv[:, : 2 * heads.shape[1]].unflatten(1, (-1, 2, head_dim))[:, :, 1]
    return heads.mul_(gates.float().sigmoid().flatten(1))


def apply_softcap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """Replace `logits` by cap * tanh(logits / cap) in place."""
    if logits.is_cuda:
        return gpu.apply_softcap(logits, cap)
    return logits.copy_((logits.float() / cap).tanh_().mul_(cap))
