"""The tensors of a linear layer in each format (unquantized, FP8, NVFP4), and of the preceding norm."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from kvferry_kernels.linear.lora_weights import LoraLayerWeights
from kvferry_kernels.linear.scale_groups import FP4_GROUP_SIZE, FP8_GROUP_SIZE

FP8_DTYPE = torch.float8_e4m3fn
FP8_MAX = 448.0
Activation = Literal["silu", "gelu_tanh"]

_E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = torch.cat([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1)  # by byte, low nibble first


@dataclass(frozen=True, slots=True)
class LinearTensors:
    is_weight_only: bool = field(default=False, kw_only=True)  # FP8 with unquantized inputs
    data: torch.Tensor  # [out, in]; for NVFP4, bytes [out, in / 2]
    scale: torch.Tensor | None = None  # if quantized: float32 [out], or [out, ceil(in / FP8_GROUP_SIZE)]
    bias: torch.Tensor | None = None
    fp4_scale: torch.Tensor | None = None  # for NVFP4: FP8 [out, in / FP4_GROUP_SIZE]
    lora: LoraLayerWeights | None = field(default=None, kw_only=True)
    packed: torch.Tensor | None = field(default=None, kw_only=True)  # `data` as repacked by `pack_weight`

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.data.shape
        return rows, columns if self.fp4_scale is None else 2 * columns

    @property
    def is_block_scaled(self) -> bool:
        return self.scale is not None and self.scale.dim() == 2

    @property
    def quantizes_input(self) -> bool:
        """Whether inputs are quantized to FP8. Other quantized weights are upcast to the input dtype."""
        return self.scale is not None and self.fp4_scale is None and not self.is_weight_only


@dataclass(frozen=True, slots=True)
class NormWeight:
    """The parameters of an RMSNorm."""

    weight: torch.Tensor  # in the input dtype or float32
    eps: float


def quantize_fp8_per_row(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `x` to FP8, and also return one float32 scale per row."""
    scale = x.abs().amax(1).float().clamp_min(1e-12) / FP8_MAX
    return (x / scale[:, None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8_DTYPE), scale


def dequantize(weight: LinearTensors) -> torch.Tensor:
    """Return `weight` as a float32 matrix."""
    if weight.fp4_scale is None:
        values = weight.data.float()
    else:
        values = _E2M1_PAIRS.to(weight.data.device)[weight.data.int()].flatten(1)
        values *= weight.fp4_scale.float().repeat_interleave(FP4_GROUP_SIZE, 1)
    if weight.scale is None:
        return values
    if weight.is_block_scaled:
        return values * weight.scale.repeat_interleave(FP8_GROUP_SIZE, 1)[:, : values.shape[1]]
    return values * weight.scale[:, None]
