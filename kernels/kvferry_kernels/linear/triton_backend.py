"""Selection of a GPU matmul kernel: Triton for memory-bound batch sizes, and cuBLAS for larger ones."""

import torch

from kvferry_kernels.linear import triton_grouped_matmul, triton_matmul, triton_matvec
from kvferry_kernels.linear.tensors import Activation, LinearTensors, NormWeight
from kvferry_kernels.linear.triton_activation import act_norm_quantize
from kvferry_kernels.linear.triton_matmul import MatmulTileConfig
from kvferry_kernels.triton_utils.launch import is_hopper


def linear(
    x: torch.Tensor, weight: LinearTensors, norm: NormWeight | None, add_to: torch.Tensor | None
) -> torch.Tensor:
    if _should_use_matvec(len(x), weight):
        return _run_matvec(x, weight, norm, None, add_to)
    return _run_matmul(*act_norm_quantize(x, norm, quantize=weight.quantizes_input), weight, x.dtype, add_to)


def gated_mlp(
    x: torch.Tensor,
    norm: NormWeight,
    gate_up: LinearTensors,
    down: LinearTensors,
    add_to: torch.Tensor | None,
    gate: Activation = "silu",
) -> torch.Tensor:
    if _should_use_matvec(len(x), gate_up):
        return linear(_run_matvec(x, gate_up, norm, gate, None), down, None, add_to)
    normed = act_norm_quantize(x, norm, quantize=gate_up.quantizes_input)
    shape, pending_activation = (len(x), len(gate_up.data) // 2), None
    if _is_weight_only_quantized(gate_up):
        intermediate = triton_grouped_matmul.launch_grouped_matmul(*normed, gate_up, gate, x.new_empty(shape))
    elif tile := choose_tile_config(len(x), gate_up, x.dtype, gated=True):
        intermediate = triton_matmul.launch_matmul(*normed, gate_up, gate, x.new_empty(shape), False, tile)
    else:
        intermediate, pending_activation = _run_matmul(*normed, gate_up, x.dtype, None, use_cublas=True), gate
    return _run_matmul(
        *act_norm_quantize(intermediate, gate=pending_activation, quantize=down.quantizes_input),
        down,
        x.dtype,
        add_to,
    )


def choose_tile_config(
    num_tokens: int, weight: LinearTensors, dtype: torch.dtype, gated: bool = False
) -> MatmulTileConfig | None:
    """Return the tile that was fastest on an H100, or None to use cuBLAS."""
    fp8, has_few_columns = weight.scale is not None, len(weight.data) <= 4096
    if is_hopper() and weight.data.dtype != torch.float32:
        if num_tokens <= 64 and (
            weight.is_block_scaled or (num_tokens <= 16 and fp8 and weight.data.shape[1] <= 2048)
        ):
            return MatmulTileConfig(16 if num_tokens <= 16 else 64, 32, 256, 4, 4)
        if num_tokens <= 16:
            return (
                MatmulTileConfig(16, 64, 256, 4, 4)
                if gated
                else MatmulTileConfig(16, 32, 512, 4, 6 if has_few_columns else 4)
            )
        if num_tokens <= 64:
            return (
                MatmulTileConfig(64, 64, 128, 4, 5)
                if gated
                else MatmulTileConfig(64, 32 if has_few_columns else 64, 256, 4, 6)
            )
        if num_tokens <= 128 and gated:
            return MatmulTileConfig(128, 128, 128, 8, 3) if fp8 else MatmulTileConfig(128, 64, 256, 8, 4)
        if num_tokens <= 128 and fp8:
            return (
                MatmulTileConfig(64, 64, 256, 4, 6)
                if has_few_columns
                else MatmulTileConfig(128, 64, 256, 8, 4)
            )
    aligned = not any(size % 16 for size in weight.data.shape)
    cublas_supports = not fp8 or (aligned and dtype == torch.bfloat16 and not weight.is_block_scaled)
    return None if cublas_supports else MatmulTileConfig(128, 128, 128, 8, 3)


def _is_weight_only_quantized(weight: LinearTensors) -> bool:
    return weight.scale is not None and not weight.quantizes_input


def _should_use_matvec(num_tokens: int, weight: LinearTensors) -> bool:
    return num_tokens <= 2 and triton_matvec.is_faster_than_matmul(num_tokens, weight)


def _run_matvec(
    x: torch.Tensor,
    weight: LinearTensors,
    norm: NormWeight | None,
    gate: Activation | None,
    add_to: torch.Tensor | None,
) -> torch.Tensor:
    out = x.new_empty(len(x), len(weight.data) // (2 if gate else 1)) if add_to is None else add_to
    return triton_matvec.launch_matvec(x, weight, norm, gate, out, add_to is not None)


def _run_matmul(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: LinearTensors,
    dtype: torch.dtype,
    add_to: torch.Tensor | None,
    use_cublas: bool = False,
) -> torch.Tensor:
    if _is_weight_only_quantized(weight):
        out = x.new_empty(len(x), len(weight.data)) if add_to is None else add_to
        return triton_grouped_matmul.launch_grouped_matmul(x, None, weight, None, out, add_to is not None)
    if not use_cublas and (tile := choose_tile_config(len(x), weight, dtype)):
        out = x.new_empty(len(x), len(weight.data), dtype=dtype) if add_to is None else add_to
        return triton_matmul.launch_matmul(x, x_scale, weight, None, out, add_to is not None, tile)
    if weight.scale is not None and x_scale is not None:
        scales = x_scale[:, None], weight.scale[None]
        y = torch._scaled_mm(x, weight.data.T, *scales, weight.bias, out_dtype=dtype, use_fast_accum=True)
    elif add_to is not None and weight.bias is None:
        return add_to.addmm_(x, weight.data.T)
    else:
        y = torch.nn.functional.linear(x, weight.data, weight.bias)
    return y if add_to is None else add_to.add_(y)
