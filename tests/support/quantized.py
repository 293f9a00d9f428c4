"""Quantization of checkpoints, and a reference for FP8 activations. Neither uses the code under test."""

from functools import partial

import torch
from torch.nn import functional

from tests.support.tiny_models import (
    convert_to_block_fp8,
    edit_config,
    load_reference_model,
    read_tensors,
    write_tensors,
)

FP8_DTYPE = torch.float8_e4m3fn
FP8_MAX = 448
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _make_compressed_tensors_config(format_name, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": {"group_0": group}}


QUANTIZATION_CONFIGS = {
    "tensor": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "channel": _make_compressed_tensors_config("float-quantized", num_bits=8, strategy="channel"),
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "nvfp4 packed": _make_compressed_tensors_config(
        "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16
    ),
}
QUANTIZATION_FORMATS = [*QUANTIZATION_CONFIGS, "block"]
FP8_ACTIVATION_FORMATS = ("tensor", "block")  # Their configs also quantize each projection's input.


def quantize_checkpoint(directory, quant_format, skip=(), suffix="_proj.weight"):
    """Quantize the tensors whose names end in `suffix`, and return all tensors dequantized."""
    if quant_format == "block":
        return convert_to_block_fp8(directory, skip=skip)
    stored, dequantized = read_tensors(directory), read_tensors(directory)
    quantize = _quantize_nvfp4 if "nvfp4" in quant_format else _quantize_fp8
    for name in [n for n in stored if n.endswith(suffix) and not any(part in n for part in skip)]:
        parts, dequantized[name] = quantize(stored.pop(name).float(), quant_format)
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    write_tensors(directory, stored)
    edit_config(directory, quantization_config=QUANTIZATION_CONFIGS[quant_format])
    return dequantized


def load_quantized_reference(directory, quant_format, skip=()):
    """Load dequantized weights into transformers, and round activations as `quant_format` requires.

    `skip` lists parts of the names of unquantized projections, as in `quantize_checkpoint`.
    """
    model = load_reference_model(directory)
    if quant_format in FP8_ACTIVATION_FORMATS:
        for name, module in model.named_modules():
            if name.endswith("_proj") and not any(part in name for part in skip):
                module.register_forward_pre_hook(lambda _, inputs: _round_tokens_to_fp8(*inputs))
            elif name.endswith(".experts"):
                module.forward = partial(_run_experts_with_fp8_inputs, module)
    return model


def _round_tokens_to_fp8(activations):
    scale = activations.abs().amax(-1, keepdim=True) / FP8_MAX
    return (activations / scale).to(FP8_DTYPE).float() * scale


def _run_experts_with_fp8_inputs(experts, hidden_states, top_k_index, top_k_weights):
    """Replace the forward pass of transformers' experts, whose projections are not modules with hooks."""
    inputs, output = _round_tokens_to_fp8(hidden_states), torch.zeros_like(hidden_states)
    for index, (gate_up_proj, down_proj) in enumerate(
        zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ):
        gate, up = functional.linear(inputs, gate_up_proj).chunk(2, dim=-1)
        weights = (top_k_weights * (top_k_index == index)).sum(1, keepdim=True)
        output += weights * functional.linear(_round_tokens_to_fp8(experts.act_fn(gate) * up), down_proj)
    return output


def _quantize_fp8(matrix, quant_format):
    is_per_tensor = quant_format == "tensor"
    scale = (matrix.abs().max() if is_per_tensor else matrix.abs().amax(1, keepdim=True)) / FP8_MAX
    codes = (matrix / scale).to(FP8_DTYPE)
    input_scale = {"input_scale": torch.tensor(0.1)} if is_per_tensor else {}
    return {"weight": codes, "weight_scale": scale} | input_scale, codes.float() * scale


def _quantize_nvfp4(matrix, quant_format):
    global_scale, groups = matrix.abs().max() / (FP8_MAX * 6), matrix.unflatten(1, (-1, 16))
    group_scales = (groups.abs().amax(2) / 6 / global_scale).to(FP8_DTYPE)
    scales = group_scales.float()[..., None] * global_scale
    nearest = ((groups / scales).abs()[..., None] - E2M1_VALUES).abs().argmin(3)
    nibbles = (nearest + 8 * (groups < 0)).flatten(1)
    codes = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    if "packed" in quant_format:
        parts = {
            "weight_packed": codes,
            "weight_global_scale": 1 / global_scale[None],
            "input_global_scale": torch.ones(1),
        }
    else:
        parts = {"weight": codes, "weight_scale_2": global_scale, "input_scale": torch.tensor(0.1)}
    return parts | {"weight_scale": group_scales}, (E2M1_VALUES[nearest] * groups.sign() * scales).flatten(1)
