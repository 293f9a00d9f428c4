"""Loading of RMSNorm weights."""

import torch

from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.linear.weights import NormWeight


def load_norm(
    parameters: ParameterProvider, name: str, size: int, eps: float, zero_centered: bool = False
) -> NormWeight:
    """Load the RMSNorm module `name`. A `zero_centered` norm multiplies by 1 + its stored weight."""
    if zero_centered:  # In a 16-bit dtype, adding 1 would discard most of a small weight's precision.
        return NormWeight(parameters.get_tensor(f"{name}.weight", size, dtype=torch.float32, offset=1.0), eps)
    return NormWeight(parameters.get_tensor(f"{name}.weight", size), eps)
