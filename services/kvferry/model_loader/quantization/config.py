"""Parsing of a checkpoint's quantization config. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import read_json
from kvferry.model_loader.hf_config import (
    JsonObject,
    PositiveInt,
    parse_config_value,
    require_supported_values,
)
from kvferry_kernels.linear.scale_groups import FP4_GROUP_SIZE, FP8_GROUP_SIZE

_ERROR_PREFIX = "config.json: quantization_config"


@dataclass(frozen=True)
class QuantFormat:
    kind: Literal["fp8", "nvfp4"]
    block_rows: int | None = None  # The block height of block-scaled FP8.
    is_compressed_tensors: bool = False  # NVFP4 with compressed-tensors' tensor names.


class QuantizationConfig(NamedTuple):
    quant_format: QuantFormat | None = None  # None if the config declares no format, or several.
    fp8_inputs: bool = False  # All FP8 weights were calibrated for FP8 inputs.


_MODELOPT_FORMATS: dict[str, QuantFormat | None] = {
    "FP8": QuantFormat("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantFormat("fp8"),
    "FP8_PB_WO": QuantFormat("fp8", FP8_GROUP_SIZE),
    "NVFP4": QuantFormat("nvfp4"),
    "W4A16_NVFP4": QuantFormat("nvfp4"),
    "MIXED_PRECISION": None,
}
_MODELOPT_WEIGHT_ONLY = "FP8_PB_WO"


class _Fp8Config(Struct):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"


class _CompressedWeightsConfig(Struct):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    symmetric: Literal[True] = True


class _CompressedGroupConfig(Struct):
    weights: _CompressedWeightsConfig | None = None
    input_activations: JsonObject | None = None


class _CompressedTensorsConfig(Struct):
    config_groups: dict[str, _CompressedGroupConfig] | None = None


def read_quantization_config(raw: JsonObject, directory: Path) -> QuantizationConfig:
    if raw.get("quantization_config") is not None:
        settings = parse_config_value(raw["quantization_config"], dict, _ERROR_PREFIX)
    elif (path := directory / "hf_quant_config.json").exists():  # Written by earlier ModelOpt releases.
        settings = read_json(path) | {"quant_method": "modelopt"}
    else:
        return QuantizationConfig()
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "")
    require_supported_values({"quant_method": method}, quant_method=("fp8", "modelopt", "compressed-tensors"))
    if method == "fp8":
        return QuantizationConfig(
            _make_fp8_format(parse_config_value(settings, _Fp8Config, _ERROR_PREFIX).weight_block_size), True
        )
    if method == "modelopt":
        return _parse_modelopt_config(
            parse_config_value(settings.get("quantization", settings), dict, _ERROR_PREFIX)
        )
    formats = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense")
    require_supported_values(settings, format=formats, transform_config=({},))
    groups = parse_config_value(settings, _CompressedTensorsConfig, _ERROR_PREFIX).config_groups or {}
    group_formats = {
        name: _parse_compressed_tensors_format(name, group.weights)
        for name, group in groups.items()
        if group.weights
    }
    inputs = [
        groups[name].input_activations
        for name, quant_format in group_formats.items()
        if quant_format.kind == "fp8"
    ]
    distinct_formats = set(group_formats.values())
    return QuantizationConfig(
        distinct_formats.pop() if len(distinct_formats) == 1 else None, bool(inputs) and all(inputs)
    )


def _parse_modelopt_config(settings: JsonObject) -> QuantizationConfig:
    require_supported_values(settings, quant_algo=tuple(_MODELOPT_FORMATS))
    layers = parse_config_value(
        settings.get("quantized_layers") or {}, dict[str, JsonObject], f"{_ERROR_PREFIX}: quantized_layers"
    )
    algorithms = {str(each.get("quant_algo")) for each in (settings, *layers.values())}
    fp8_algorithms = {name for name in algorithms if name.startswith("FP8")}
    quant_format = _MODELOPT_FORMATS.get(settings.get("quant_algo", ""))
    return QuantizationConfig(
        quant_format, bool(fp8_algorithms) and _MODELOPT_WEIGHT_ONLY not in fp8_algorithms
    )


def _make_fp8_format(block: tuple[int, int] | None) -> QuantFormat:
    if block and block[1] != FP8_GROUP_SIZE:
        raise StartupError(
            f"{_ERROR_PREFIX}: blocks of weights must be {FP8_GROUP_SIZE} wide, not {block[1]}"
        )
    return QuantFormat("fp8", block[0] if block else None)


def _parse_compressed_tensors_format(name: str, weights: _CompressedWeightsConfig) -> QuantFormat:
    if weights.type == "float" and weights.num_bits == 4 and weights.group_size == FP4_GROUP_SIZE:
        return QuantFormat("nvfp4", is_compressed_tensors=True)
    if weights.type == "float" and weights.num_bits == 8 and (weights.group_size or 0) <= 0:
        return _make_fp8_format(weights.block_structure)
    raise StartupError(
        f"{_ERROR_PREFIX}: {name} has {weights.num_bits}-bit {weights.type} weights by {weights.strategy}, "
        "which is not supported (supported: FP8 by tensor, channel or block, and NVFP4)"
    )
