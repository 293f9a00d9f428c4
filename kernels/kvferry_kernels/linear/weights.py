"""The weight of a linear layer, with the `LinearMethod` that multiplies by it."""

from dataclasses import dataclass, field

from kvferry_kernels.linear.methods import LinearMethod, select_linear_method
from kvferry_kernels.linear.scale_groups import FP4_GROUP_SIZE, FP8_GROUP_SIZE
from kvferry_kernels.linear.tensors import FP8_DTYPE, FP8_MAX, LinearTensors, NormWeight, dequantize

__all__ = [
    "FP4_GROUP_SIZE",
    "FP8_DTYPE",
    "FP8_GROUP_SIZE",
    "FP8_MAX",
    "LinearWeight",
    "NormWeight",
    "dequantize",
]


@dataclass(frozen=True, slots=True)
class LinearWeight(LinearTensors):
    """The constructor selects `method`, so `dataclasses.replace` selects it again for the new fields."""

    method: LinearMethod = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", select_linear_method(self))

    def slice_rows(self, start: int, stop: int) -> "LinearWeight":
        tensors = (self.scale, self.bias, self.fp4_scale)
        slices = (tensor if tensor is None else tensor[start:stop] for tensor in tensors)
        return LinearWeight(self.data[start:stop], *slices, is_weight_only=self.is_weight_only)
