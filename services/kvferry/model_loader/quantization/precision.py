"""Selects each matrix's quantization format from the config and from the checkpoint's tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from kvferry.core.config import ModelConfig
from kvferry.core.errors import StartupError
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.checkpoint import Checkpoint
from kvferry.model_loader.dense_parameter import DenseParameter, TensorSource
from kvferry.model_loader.hf_config import JsonObject
from kvferry.model_loader.quantization.config import QuantFormat, read_quantization_config
from kvferry.model_loader.quantization.parameters import Fp8Parameter, Nvfp4Parameter, OnlineFp8Parameter
from kvferry_kernels.linear.weights import FP8_DTYPE, FP8_GROUP_SIZE, FP8_MAX

KV_SCALE_SUFFIXES = (".k_scale", ".v_scale", ".kv_scale")  # Each is a calibrated maximum divided by FP8_MAX.


@dataclass(frozen=True)
class PrecisionConfig:
    dtype: torch.dtype
    quantize_on_load: bool = False  # Quantize the projections of an unquantized checkpoint to FP8.
    declared_format: QuantFormat | None = None
    fp8_inputs: bool = False  # Quantize the inputs of FP8 matrices to FP8.
    # The names of the checkpoint's tensors, or None for dummy weights.
    tensor_names: frozenset[str] | None = field(default=None, repr=False)
    # The format of each quantized matrix in the checkpoint.
    tensor_formats: Mapping[str, QuantFormat] = field(default_factory=dict, repr=False)
    # The name and calibrated maximum of a KV scale whose values exceed the range of unscaled FP8.
    out_of_range_kv_scale: tuple[str, float] | None = None
    # The checkpoint stores an LM head that differs from the embeddings, regardless of config.json.
    has_distinct_head: bool = False

    def validate_fp8_kv_cache(self) -> None:
        """Raise `StartupError` if calibrated KV values exceed the range of the unscaled FP8 cache."""
        if self.out_of_range_kv_scale:
            name, maximum = self.out_of_range_kv_scale
            raise StartupError(
                f"--kv-cache-dtype fp8 would clamp values to {FP8_MAX:.0f}, but tensor {name} "
                f"implies values up to {maximum:.0f}: choose another --kv-cache-dtype"
            )

    def create_linear_parameter(
        self, name: str, sources: tuple[TensorSource, ...], columns: ShardSpec, quantize: bool
    ) -> DenseParameter:
        if self.tensor_names is not None:
            quant_format = self._get_stored_format(sources)
        else:
            quant_format = self.declared_format if quantize else None
        if quant_format is None:
            is_online = quantize and self.quantize_on_load and not self.tensor_formats
            return (OnlineFp8Parameter if is_online else DenseParameter)(
                name, sources, (columns,), self.dtype
            )
        if quant_format.kind == "fp8":
            return Fp8Parameter(
                name,
                sources,
                (columns,),
                self.dtype,
                block_rows=quant_format.block_rows,
                is_weight_only=not self.fp8_inputs,
            )
        return Nvfp4Parameter(
            name, sources, (columns,), self.dtype, is_compressed_tensors=quant_format.is_compressed_tensors
        )

    def _get_stored_format(self, sources: tuple[TensorSource, ...]) -> QuantFormat | None:
        formats = {
            source.name: self.tensor_formats[source.name]
            for source in sources
            if source.name in self.tensor_formats
        }
        if not formats:
            return None
        reference_name, quant_format = max(formats.items(), key=lambda item: item[1].block_rows or 0)
        for source in sources:
            source_format = formats.get(source.name)
            is_unquantized = source_format is None and source.name in (self.tensor_names or ())
            if is_unquantized or (source_format and source_format.kind != quant_format.kind):
                raise StartupError(
                    f"tensor {source.name} should be {quant_format.kind.upper()} like {reference_name}, "
                    "because they are fused"
                )
        return quant_format


def resolve_precision(
    raw: JsonObject, config: ModelConfig, dtype: torch.dtype, checkpoint: Checkpoint | None
) -> PrecisionConfig:
    """Without a `checkpoint`, every projection has the format that the config declares."""
    declared_format, fp8_inputs = read_quantization_config(raw, Path(config.path))
    quantize = config.quantization == "fp8"
    precision = PrecisionConfig(dtype, quantize, declared_format, fp8_inputs or quantize)
    if checkpoint is None:
        return precision
    formats = {}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(("_packed", ".weight_global_scale")):
            formats[name.removesuffix("_packed").removesuffix("_global_scale")] = QuantFormat(
                "nvfp4", is_compressed_tensors=True
            )
        elif tensor.dtype == torch.uint8:
            formats[name] = QuantFormat("nvfp4")
        elif tensor.dtype == FP8_DTYPE and not name.endswith("_scale"):
            formats[name] = (
                declared_format
                if declared_format and declared_format.kind == "fp8"
                else _infer_fp8_format(checkpoint, name)
            )
    return replace(
        precision,
        tensor_names=frozenset(checkpoint.tensors),
        tensor_formats=formats,
        out_of_range_kv_scale=_find_out_of_range_kv_scale(checkpoint),
        has_distinct_head=checkpoint.has_distinct_head(),
    )


def _find_out_of_range_kv_scale(checkpoint: Checkpoint) -> tuple[str, float] | None:
    scales = {name: tensor for name, tensor in checkpoint.tensors.items() if name.endswith(KV_SCALE_SUFFIXES)}
    maxima = [(name, scale.float().max().item() * FP8_MAX) for name, scale in scales.items() if scale.numel()]
    return max((item for item in maxima if item[1] > FP8_MAX), key=lambda item: item[1], default=None)


def _infer_fp8_format(checkpoint: Checkpoint, name: str) -> QuantFormat:
    scale = checkpoint.tensors.get(f"{name}_scale_inv", checkpoint.tensors.get(f"{name}_scale"))
    if scale is None:
        raise StartupError(f"tensor {name} is {FP8_DTYPE}, but the checkpoint lacks tensor {name}_scale")
    shape = checkpoint.tensors[name].shape
    is_per_tensor_or_row = scale.numel() in (shape[:-2].numel(), shape[:-1].numel())
    return QuantFormat("fp8", None if is_per_tensor_or_row else FP8_GROUP_SIZE)
