"""The implementations of a linear layer, and the selection of one from a weight's device and format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import torch
from torch.nn import functional

from kvferry_kernels import numba_utils
from kvferry_kernels.linear import triton_backend
from kvferry_kernels.linear.elementwise import act_and_mul, rms_norm
from kvferry_kernels.linear.lora import add_lora
from kvferry_kernels.linear.lora_weights import LoraLayerWeights
from kvferry_kernels.linear.tensors import (
    Activation,
    LinearTensors,
    NormWeight,
    dequantize,
    quantize_fp8_per_row,
)

# For more tokens, oneDNN is faster.
_MAX_MATVEC_TOKENS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4


class LinearMethod(ABC):
    @abstractmethod
    def apply(
        self, x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        """Implement `ops.linear` for the `weight` that this method was selected for."""

    def apply_gated_mlp(
        self,
        x: torch.Tensor,
        norm: NormWeight,
        gate_up: LinearTensors,
        down: LinearTensors,
        down_method: "LinearMethod",
        add_to: torch.Tensor | None,
        activation: Activation,
    ) -> torch.Tensor:
        """Implement `ops.gated_mlp` for `gate_up`. A method with a fused activation overrides this."""
        return down_method.apply(
            act_and_mul(self.apply(x, gate_up, norm, None), activation), down, None, add_to
        )


class TritonLinearMethod(LinearMethod):
    """Runs any weight format on a GPU."""

    apply = staticmethod(triton_backend.linear)

    def apply_gated_mlp(
        self,
        x: torch.Tensor,
        norm: NormWeight,
        gate_up: LinearTensors,
        down: LinearTensors,
        down_method: LinearMethod,
        add_to: torch.Tensor | None,
        activation: Activation,
    ) -> torch.Tensor:
        return triton_backend.gated_mlp(x, norm, gate_up, down, add_to, activation)


class TorchLinearMethod(LinearMethod):
    """Runs the norm, the `matmul` of one weight format and the residual addition as separate calls."""

    def __init__(self, matmul: Callable[[torch.Tensor, LinearTensors], torch.Tensor]) -> None:
        self._matmul = matmul

    def apply(
        self, x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        y = self._matmul(x if norm is None else rms_norm(x, norm), weight)
        return y if add_to is None else add_to.add_(y)


class NumbaMatvecMethod(LinearMethod):
    """Runs up to `_MAX_MATVEC_TOKENS` tokens in one fused kernel, and other inputs through `fallback`."""

    def __init__(self, fallback: LinearMethod) -> None:
        self._fallback = fallback

    def apply(
        self, x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        if x.shape[0] <= _MAX_MATVEC_TOKENS and _are_valid_numba_inputs(x, weight, norm, add_to):
            return _import_numba_matvec()(x, weight, norm, False, add_to)
        return self._fallback.apply(x, weight, norm, add_to)

    def apply_gated_mlp(
        self,
        x: torch.Tensor,
        norm: NormWeight,
        gate_up: LinearTensors,
        down: LinearTensors,
        down_method: LinearMethod,
        add_to: torch.Tensor | None,
        activation: Activation,
    ) -> torch.Tensor:
        if (
            activation == "silu"
            and x.shape[0] <= _MAX_MATVEC_TOKENS
            and _are_valid_numba_inputs(x, gate_up, norm, None)
        ):
            return down_method.apply(_import_numba_matvec()(x, gate_up, norm, True, None), down, None, add_to)
        return super().apply_gated_mlp(x, norm, gate_up, down, down_method, add_to, activation)


class NumbaPanelMethod(LinearMethod):
    """Multiplies float32 inputs by a weight that is packed into bfloat16 panels."""

    def apply(
        self, x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        if _are_valid_numba_inputs(x, weight, norm, add_to):
            return _import_numba_matmul()(x, weight, norm, add_to)
        return _UNQUANTIZED.apply(x, weight, norm, add_to)


class LoraLinearMethod(LinearMethod):
    """Adds each token's LoRA update to the output of `base`, in steps where any token has an adapter."""

    def __init__(self, base: LinearMethod, lora: LoraLayerWeights) -> None:
        self._base = base
        self._lora = lora

    def apply(
        self, x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
    ) -> torch.Tensor:
        if not self._lora.is_active:
            return self._base.apply(x, weight, norm, add_to)
        x = x if norm is None else rms_norm(x, norm)
        y = self._base.apply(x, weight, None, add_to)
        add_lora(x, self._lora, y)
        return y

    def apply_gated_mlp(
        self,
        x: torch.Tensor,
        norm: NormWeight,
        gate_up: LinearTensors,
        down: LinearTensors,
        down_method: LinearMethod,
        add_to: torch.Tensor | None,
        activation: Activation,
    ) -> torch.Tensor:
        if self._lora.is_active:  # The update precedes the activation, which therefore cannot be fused.
            return super().apply_gated_mlp(x, norm, gate_up, down, down_method, add_to, activation)
        return self._base.apply_gated_mlp(x, norm, gate_up, down, down_method, add_to, activation)


def _matmul_unquantized(x: torch.Tensor, weight: LinearTensors) -> torch.Tensor:
    return functional.linear(x, weight.data, weight.bias)


def _matmul_onednn(x: torch.Tensor, weight: LinearTensors) -> torch.Tensor:
    y: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight.packed, weight.bias, "none", [], ""
    )
    return y


def _matmul_fp8(x: torch.Tensor, weight: LinearTensors) -> torch.Tensor:
    quantized, x_scale = quantize_fp8_per_row(x)
    y = functional.linear(quantized.float(), dequantize(weight)) * x_scale[:, None]
    return (y if weight.bias is None else y + weight.bias).to(x.dtype)


def _matmul_weight_only(x: torch.Tensor, weight: LinearTensors) -> torch.Tensor:
    y = functional.linear(x.float(), dequantize(weight))
    return (y if weight.bias is None else y + weight.bias).to(x.dtype)


_TRITON = TritonLinearMethod()
_UNQUANTIZED = TorchLinearMethod(_matmul_unquantized)
_ONEDNN = TorchLinearMethod(_matmul_onednn)
_FP8 = TorchLinearMethod(_matmul_fp8)
_WEIGHT_ONLY = TorchLinearMethod(_matmul_weight_only)


def select_linear_method(weight: LinearTensors) -> LinearMethod:
    method = _TRITON if weight.data.is_cuda else _select_cpu_method(weight)
    return LoraLinearMethod(method, weight.lora) if weight.lora else method


def _select_cpu_method(weight: LinearTensors) -> LinearMethod:
    if weight.scale is not None:
        return _FP8 if weight.quantizes_input else _WEIGHT_ONLY
    data, bias, packed = weight.data, weight.bias, weight.packed
    supports_numba = (
        data.dtype in numba_utils.DTYPE_TAGS
        and data.is_contiguous()
        and (bias is None or bias.dtype == data.dtype)
    )
    if packed is not None and not packed.is_mkldnn:
        return NumbaPanelMethod() if supports_numba else _UNQUANTIZED
    method = _UNQUANTIZED if packed is None else _ONEDNN
    return NumbaMatvecMethod(method) if supports_numba and data.shape[-1] % 32 == 0 else method


def _are_valid_numba_inputs(
    x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
) -> bool:
    """Check dtypes, shapes and contiguity, because the Numba kernels take raw addresses."""
    dtype, data = x.dtype, weight.data
    return (
        data.dtype == dtype
        and data.shape[1] == x.shape[1]
        and x.is_contiguous()
        and (norm is None or norm.weight.dtype == dtype)
        and (add_to is None or (add_to.dtype == dtype and add_to.is_contiguous()))
    )


# These imports are deferred to the first call, so that a process that only loads weights never imports Numba.
@cache
def _import_numba_matvec() -> Callable[..., torch.Tensor]:
    from kvferry_kernels.linear.numba_matvec import matvec

    return matvec


@cache
def _import_numba_matmul() -> Callable[..., torch.Tensor]:
    from kvferry_kernels.linear.numba_matmul import matmul

    return matmul
