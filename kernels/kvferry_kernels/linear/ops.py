"""Linear layers and gated MLPs, fused with the preceding norm and the following residual addition."""

import torch

from kvferry_kernels.linear.elementwise import act_and_mul, rms_norm
from kvferry_kernels.linear.tensors import Activation, NormWeight, dequantize, quantize_fp8_per_row
from kvferry_kernels.linear.weights import LinearWeight

__all__ = [
    "LinearWeight",
    "NormWeight",
    "act_and_mul",
    "add_gated_mlp",
    "dequantize",
    "gated_mlp",
    "linear",
    "quantize_fp8_per_row",
    "rms_norm",
]


def linear(
    x: torch.Tensor, weight: LinearWeight, norm: NormWeight | None = None, add_to: torch.Tensor | None = None
) -> torch.Tensor:
    """Map `x` [tokens, in] to [tokens, out], in a new tensor or added to `add_to` in place.

    If `weight.quantizes_input`, each token is quantized to FP8; a GPU may skip that for one or two tokens.
    """
    return weight.method.apply(x, weight, norm, add_to)


def add_gated_mlp(
    x: torch.Tensor,
    norm: NormWeight,
    gate_up: LinearWeight,
    down: LinearWeight,
    out: torch.Tensor | None = None,
    activation: Activation = "silu",
) -> None:
    """Add the output of `gated_mlp` to `out`, or to `x` if `out` is None."""
    gated_mlp(x, norm, gate_up, down, x if out is None else out, activation)


def gated_mlp(
    x: torch.Tensor,
    norm: NormWeight,
    gate_up: LinearWeight,
    down: LinearWeight,
    add_to: torch.Tensor | None = None,
    activation: Activation = "silu",
) -> torch.Tensor:
    """Compute down(activation(gate) * up), where `gate_up` maps the normalized `x` to [gate | up]."""
    return gate_up.method.apply_gated_mlp(x, norm, gate_up, down, down.method, add_to, activation)
