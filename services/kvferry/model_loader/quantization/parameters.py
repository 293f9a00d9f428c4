"""Matrices that are loaded in FP8 or NVFP4.

Per-tensor and per-block scales are expanded to one entry per row, so matrices can be stacked, and sharded
at any row.
"""

import math
from dataclasses import dataclass

import torch

from kvferry.core.errors import StartupError
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.checkpoint import Checkpoint, Shape
from kvferry.model_loader.dense_parameter import (
    DenseParameter,
    TensorMap,
    TensorSource,
    TensorSpecs,
    randomize_matrix,
)
from kvferry_kernels.linear.ops import quantize_fp8_per_row
from kvferry_kernels.linear.weights import FP4_GROUP_SIZE, FP8_DTYPE, FP8_GROUP_SIZE, LinearWeight, dequantize

_SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]
_E2M1_RMS = math.sqrt(68.5 / 8)  # The root mean square of uniformly sampled E2M1 values.


@dataclass(frozen=True)
class OnlineFp8Parameter(DenseParameter):
    """A matrix that is quantized to FP8 while it is loaded, with one scale per row."""

    def get_shapes(self) -> TensorSpecs:
        return {
            self.name: (self.shape, FP8_DTYPE),
            f"{self.name}_scale": (self._get_scale_shape(), torch.float32),
        }

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        for _, (data, scale) in self._iter_destinations(tensors):
            matrix = randomize_matrix(torch.empty_like(data, dtype=self.dtype), generator)
            codes, row_scales = quantize_fp8_per_row(matrix)
            data.copy_(codes)
            scale.view(len(scale), -1).copy_(row_scales[:, None])

    def _read_source(
        self, checkpoint: Checkpoint, source: TensorSource, device: torch.device
    ) -> list[torch.Tensor]:
        # Quantize whole rows, so that the values do not depend on how the columns are sharded.
        codes, scale = quantize_fp8_per_row(source.rows.select(source.read(checkpoint)).to(device))
        return [self.columns[0].select(codes, 1), scale]

    def _get_scale_shape(self) -> Shape:
        return self.shape[:1]


@dataclass(frozen=True)
class Fp8Parameter(OnlineFp8Parameter):
    """A matrix stored in FP8, with a scale per tensor or row, or per block if `block_rows` is set."""

    block_rows: int | None = None
    is_weight_only: bool = False

    def to_linear_weight(self, *tensors: torch.Tensor) -> LinearWeight:
        return LinearWeight(*tensors, is_weight_only=self.is_weight_only)

    def _get_scale_shape(self) -> Shape:
        return (self.shape[0], self._get_group_shard().size) if self.block_rows else self.shape[:1]

    def _get_group_shard(self) -> ShardSpec:
        return _get_column_group_shard(self, FP8_GROUP_SIZE)

    def _validate_source(self, checkpoint: Checkpoint, source: TensorSource) -> list[str]:
        rows, scale = source.rows.full_size, source.name + self._get_scale_suffix(checkpoint, source)
        checkpoint.validate_tensor(
            source.name, source.get_stored_shape(rows, self.columns[0].full_size), dtypes=(FP8_DTYPE,)
        )
        shapes = [(rows, 1), (rows,), *_SCALAR_SHAPES]
        if self.block_rows:
            num_row_blocks, num_column_blocks = (
                math.ceil(rows / self.block_rows),
                self._get_group_shard().full_size,
            )
            modelopt_shape = num_row_blocks, 1, num_column_blocks, 1
            shapes = [(num_row_blocks, num_column_blocks), modelopt_shape, *shapes]
        checkpoint.validate_tensor(scale, *(source.get_stored_shape(*shape) for shape in shapes))
        return [source.name, scale, *_list_input_scale_names(checkpoint, source)]

    def _read_source(
        self, checkpoint: Checkpoint, source: TensorSource, device: torch.device
    ) -> list[torch.Tensor]:
        rows = source.rows.full_size
        scale = source.read(checkpoint, self._get_scale_suffix(checkpoint, source)).float()
        scale = scale.reshape(len(scale) if scale.dim() else 1, -1)
        if self.block_rows and len(scale) not in (1, rows):
            scale = scale[torch.arange(rows) // self.block_rows]
        if self.block_rows:
            scale = self._get_group_shard().select(scale.expand(rows, self._get_group_shard().full_size), 1)
        else:
            scale = scale[:, 0].expand(rows)
        return [
            *DenseParameter._read_source(self, checkpoint, source, device),
            _validate_scale(source, source.rows.select(scale)),
        ]

    def _get_scale_suffix(self, checkpoint: Checkpoint, source: TensorSource) -> str:
        """Return the suffix that the checkpoint uses. `_scale_inv` is a multiplier too, despite its name."""
        default, alternative = ("_scale_inv", "_scale") if self.block_rows else ("_scale", "_scale_inv")
        return alternative if source.name + alternative in checkpoint.tensors else default


@dataclass(frozen=True)
class Nvfp4Parameter(DenseParameter):
    """A matrix of 4-bit floats, two per byte, with an FP8 scale per 16 columns and one global scale."""

    is_compressed_tensors: bool = False  # Use compressed-tensors' tensor names instead of ModelOpt's.

    def get_shapes(self) -> TensorSpecs:
        rows, groups = self.shape[0], _get_column_group_shard(self, FP4_GROUP_SIZE).size
        return {
            self.name: ((rows, groups * FP4_GROUP_SIZE // 2), torch.uint8),
            f"{self.name}_scale": ((rows,), torch.float32),
            f"{self.name}_fp4_scale": ((rows, groups), FP8_DTYPE),
        }

    def to_linear_weight(self, *tensors: torch.Tensor) -> LinearWeight:
        return LinearWeight(tensors[0], tensors[1], fp4_scale=tensors[2])

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        data, scale, fp4_scale = (tensors[name] for name in self.get_shapes())
        data.random_(0, 256, generator=generator)
        scale.fill_(1 / (_E2M1_RMS * math.sqrt(self.shape[1])))
        fp4_scale.fill_(1)

    @property
    def _suffixes(self) -> tuple[str, str]:
        return ("_packed", "_global_scale") if self.is_compressed_tensors else ("", "_scale_2")

    def _validate_source(self, checkpoint: Checkpoint, source: TensorSource) -> list[str]:
        rows, columns = source.rows.full_size, self.columns[0].full_size
        data, scale, fp4_scale = (source.name + suffix for suffix in (*self._suffixes, "_scale"))
        if columns % FP4_GROUP_SIZE:
            raise StartupError(
                f"tensor {data} is NVFP4, but its {columns} columns are not a multiple of {FP4_GROUP_SIZE}"
            )
        checkpoint.validate_tensor(data, source.get_stored_shape(rows, columns // 2), dtypes=(torch.uint8,))
        checkpoint.validate_tensor(
            fp4_scale, source.get_stored_shape(rows, columns // FP4_GROUP_SIZE), dtypes=(FP8_DTYPE,)
        )
        checkpoint.validate_tensor(scale, *(source.get_stored_shape(*shape) for shape in _SCALAR_SHAPES))
        return [data, scale, fp4_scale, *_list_input_scale_names(checkpoint, source)]

    def _read_source(
        self, checkpoint: Checkpoint, source: TensorSource, device: torch.device
    ) -> list[torch.Tensor]:
        data, scale, fp4_scale = (source.read(checkpoint, suffix) for suffix in (*self._suffixes, "_scale"))
        scale = scale.float().reshape(1)
        return [
            _get_column_group_shard(self, 2).select(source.rows.select(data), 1),
            _validate_scale(source, 1 / scale if self.is_compressed_tensors else scale),
            _get_column_group_shard(self, FP4_GROUP_SIZE).select(source.rows.select(fp4_scale), 1),
        ]


@dataclass(frozen=True)
class DequantizedParameter:
    """A quantized matrix that is loaded in the model's dtype."""

    stored: DenseParameter

    def get_shapes(self) -> TensorSpecs:
        return DenseParameter.get_shapes(self.stored)

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        return self.stored.validate(checkpoint)

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None:
        destination, shapes = tensors[self.stored.name], self.stored.get_shapes()
        parts = {name: destination.new_empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
        self.stored.load(checkpoint, parts)
        destination.copy_(dequantize(self.stored.to_linear_weight(*parts.values())))

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        DenseParameter.randomize(self.stored, generator, tensors)


def _get_column_group_shard(matrix: DenseParameter, group: int) -> ShardSpec:
    if shard := matrix.columns[0].to_groups(group):
        return shard
    raise StartupError(
        f"tensor {matrix.sources[0].name} has a scale for each {group} columns, so its "
        f"{matrix.columns[0].full_size} cannot be divided into parts of {matrix.columns[0].size}"
    )


def _validate_scale(source: TensorSource, scale: torch.Tensor) -> torch.Tensor:
    if not scale.isfinite().all():
        raise StartupError(f"tensor {source.name} has a scale that is not finite, or a global scale of zero")
    return scale


def _list_input_scale_names(checkpoint: Checkpoint, source: TensorSource) -> list[str]:
    """List the static input scales. They are unused, because inputs are scaled per token or not at all."""
    stem = source.name.removesuffix("weight") if source.stack_position is None else f"{source.name}_"
    names = [stem + kind for kind in ("input_scale", "input_global_scale", "activation_scale")]
    return [name for name in names if name in checkpoint.tensors]
