"""Unquantized parameters, and the checkpoint rows from which a parameter is loaded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.checkpoint import Checkpoint, Shape
from kvferry_kernels.linear.weights import LinearWeight

TensorMap = Mapping[str, torch.Tensor]
TensorSpecs = dict[str, tuple[Shape, torch.dtype]]


@dataclass(frozen=True)
class TensorSource:
    """Rows of a checkpoint tensor. A source without rows is validated but not loaded."""

    name: str
    rows: ShardSpec
    # If the tensor stacks several matrices: (index of this matrix, number of matrices).
    stack_position: tuple[int, int] | None = None

    def get_stored_shape(self, *shape: int) -> Shape:
        return shape if self.stack_position is None else (self.stack_position[1], *shape)

    def read(self, checkpoint: Checkpoint, suffix: str = "") -> torch.Tensor:
        tensor = checkpoint.tensors[self.name + suffix]
        return tensor if self.stack_position is None else tensor[self.stack_position[0]]


@dataclass(frozen=True)
class DenseParameter:
    """A norm weight, bias or matrix that concatenates the rows of `sources`."""

    name: str
    sources: tuple[TensorSource, ...]
    columns: tuple[ShardSpec, ...]
    dtype: torch.dtype
    offset: float = 0.0

    @property
    def shape(self) -> Shape:
        return (sum(source.rows.size for source in self.sources), *(shard.size for shard in self.columns))

    def get_shapes(self) -> TensorSpecs:
        return {self.name: (self.shape, self.dtype)}

    def to_linear_weight(self, *tensors: torch.Tensor) -> LinearWeight:
        """Wrap the tensors that `get_shapes` lists, passed in that order."""
        return LinearWeight(*tensors)

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        return [name for source in self.sources for name in self._validate_source(checkpoint, source)]

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None:
        for source, destinations in self._iter_destinations(tensors):
            values = self._read_source(checkpoint, source, destinations[0].device)
            for destination, value in zip(destinations, values, strict=True):
                destination.copy_(value)
        if self.offset:
            tensors[self.name].add_(self.offset)

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        if self.columns:
            randomize_matrix(tensors[self.name], generator)
        else:
            tensors[self.name].fill_(0 if self.name.endswith("bias") else 1)

    def _validate_source(self, checkpoint: Checkpoint, source: TensorSource) -> list[str]:
        checkpoint.validate_tensor(
            source.name,
            source.get_stored_shape(source.rows.full_size, *(shard.full_size for shard in self.columns)),
        )
        return [source.name]

    def _read_source(
        self, checkpoint: Checkpoint, source: TensorSource, device: torch.device
    ) -> list[torch.Tensor]:
        """Return the rows that `source` contributes to each tensor that `get_shapes` lists."""
        tensor = source.read(checkpoint)
        for dim, shard in enumerate((source.rows, *self.columns)):
            tensor = shard.select(tensor, dim)
        return [tensor]

    def _iter_destinations(self, tensors: TensorMap) -> Iterator[tuple[TensorSource, list[torch.Tensor]]]:
        sizes = [source.rows.size for source in self.sources]
        splits = [tensors[name].split(sizes) for name in self.get_shapes()]
        for source, *destinations in zip(self.sources, *splits, strict=True):
            if source.rows.size:
                yield source, destinations


def randomize_matrix(matrix: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Fill `matrix` with values of variance 1 / num_columns, which preserves the scale of its input."""
    bound = math.sqrt(3 / matrix.shape[1])
    return matrix.uniform_(-bound, bound, generator=generator)
