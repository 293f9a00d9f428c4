"""The parameters of a model: their shapes and dtypes when loaded, and their sources in a checkpoint.

Layers request their tensors from a `ParameterProvider`. Building a model on the meta device therefore lists
its tensors, and no family maintains a separate list.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from kvferry.core.errors import StartupError
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.distributed.sharding import SINGLE_RANK_GROUP, TensorParallelGroup
from kvferry.model_loader.checkpoint import EMBEDDING_WEIGHT, HEAD_WEIGHT, Checkpoint, Shape
from kvferry.model_loader.dense_parameter import DenseParameter, TensorMap, TensorSource, TensorSpecs
from kvferry.model_loader.quantization.parameters import DequantizedParameter
from kvferry.model_loader.quantization.precision import KV_SCALE_SUFFIXES, PrecisionConfig
from kvferry.model_loader.rope import RopeConfig
from kvferry_kernels.linear.onednn import pack_weight
from kvferry_kernels.linear.weights import LinearWeight

# Early Llama checkpoints store RoPE frequencies that their config already determines. Quantized checkpoints
# may store scales for an FP8 KV cache, but the FP8 cache here is unscaled.
_UNUSED_ATTENTION_SUFFIXES = (".rotary_emb.inv_freq", ".q_scale", *KV_SCALE_SUFFIXES)


class ParameterSpec(Protocol):
    def get_shapes(self) -> TensorSpecs:
        """Return the shape and dtype of each tensor that stores the loaded parameter."""

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        """Return the names of the checkpoint tensors that it uses. Raise `StartupError` if one is invalid."""

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None: ...

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None: ...


@dataclass(frozen=True)
class RopeTableParameter:
    """A RoPE table, which is computed and not read from the checkpoint."""

    name: str
    shape: Shape
    rope: RopeConfig

    def get_shapes(self) -> TensorSpecs:
        return {self.name: (self.shape, torch.float32)}

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        return [name for name in checkpoint.tensors if name.endswith(_UNUSED_ATTENTION_SUFFIXES)]

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None:
        self.rope.fill_cos_sin_table(tensors[self.name])

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        self.rope.fill_cos_sin_table(tensors[self.name])


@dataclass(frozen=True)
class TiedHeadParameter:
    """An output head that shares the embeddings' memory. Some checkpoints store a copy of it."""

    def get_shapes(self) -> TensorSpecs:
        return {}

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        return [HEAD_WEIGHT] if HEAD_WEIGHT in checkpoint.tensors else []

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None:
        if checkpoint.has_distinct_head():
            raise StartupError(f"tensor {HEAD_WEIGHT} changed while the checkpoint was being loaded")

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        pass


@dataclass(frozen=True)
class IgnoredParameters:
    """Checkpoint tensors that are not loaded, such as those of a vision tower."""

    prefixes: tuple[str, ...]

    def get_shapes(self) -> TensorSpecs:
        return {}

    def validate(self, checkpoint: Checkpoint) -> list[str]:
        return [name for name in checkpoint.tensors if name.startswith(self.prefixes)]

    def load(self, checkpoint: Checkpoint, tensors: TensorMap) -> None:
        pass

    def randomize(self, generator: torch.Generator, tensors: TensorMap) -> None:
        pass


class ParameterProvider:
    """Supplies tensors to layers and records the requests. Without `tensors`, it returns meta tensors.

    Any size may be a `ShardSpec`. The whole tensor is then validated, and only the shard is loaded.
    """

    def __init__(
        self,
        precision: PrecisionConfig,
        tensors: TensorMap | None = None,
        packed: bool = False,
        tp_group: TensorParallelGroup = SINGLE_RANK_GROUP,
    ) -> None:
        self.tp_group = tp_group
        self.requested: list[ParameterSpec] = []
        self._precision = precision
        self._tensors = tensors
        self._pack_weights = packed
        self._rope_tables: dict[tuple[RopeConfig, int, int], torch.Tensor] = {}

    def has_tensor(self, name: str) -> bool:
        """Return whether the checkpoint stores tensor `name`. This is always True for dummy weights."""
        return self._precision.tensor_names is None or name in self._precision.tensor_names

    def get_tensor(
        self,
        name: str,
        rows: int | ShardSpec,
        *columns: int | ShardSpec,
        dtype: torch.dtype | None = None,
        offset: float = 0.0,
    ) -> torch.Tensor:
        """Return a tensor that is never quantized, with `offset` added to the stored values."""
        sources = (TensorSource(name, ShardSpec.from_size(rows)),)
        shards = tuple(map(ShardSpec.from_size, columns))
        return self._register(DenseParameter(name, sources, shards, dtype or self._precision.dtype, offset))[
            0
        ]

    def get_linear(
        self,
        module: str,
        in_features: int | ShardSpec,
        *,
        bias: bool = False,
        quantize: bool = True,
        **projections: int | ShardSpec,
    ) -> LinearWeight:
        """Return one fused weight for the `projections` of `module`, which map names to output sizes.

        If `quantize` is False, the weight is quantized only if the checkpoint stores it quantized.
        """
        name = f"{module}.{'+'.join(projections)}"

        def list_sources(suffix: str) -> tuple[TensorSource, ...]:
            return tuple(
                TensorSource(f"{module}.{projection}.{suffix}", ShardSpec.from_size(rows))
                for projection, rows in projections.items()
            )

        weight = self.get_stacked_weight(f"{name}.weight", list_sources("weight"), in_features, quantize)
        if bias:
            (bias_tensor,) = self._register(
                DenseParameter(f"{name}.bias", list_sources("bias"), (), self._precision.dtype)
            )
            # The outputs of a row-parallel projection are summed, so only the first shard adds the bias.
            if ShardSpec.from_size(in_features).ranges[0].start == 0:
                weight = replace(weight, bias=bias_tensor)
        return self.maybe_pack(weight)

    def get_stacked_weight(
        self, name: str, sources: Sequence[TensorSource], columns: int | ShardSpec, quantize: bool = True
    ) -> LinearWeight:
        """Return the concatenated rows of `sources`, in their stored quantization format."""
        parameter = self._precision.create_linear_parameter(
            name, tuple(sources), ShardSpec.from_size(columns), quantize
        )
        return parameter.to_linear_weight(*self._register(parameter))

    def get_dequantized_weight(
        self, module: str, rows: int | ShardSpec, columns: int | ShardSpec
    ) -> torch.Tensor:
        """Return the weight of `module` in the model's dtype, whatever its stored format."""
        name = f"{module}.weight"
        return self.get_dense_matrix(name, [TensorSource(name, ShardSpec.from_size(rows))], columns)

    def get_dense_matrix(
        self, name: str, sources: Sequence[TensorSource], columns: int | ShardSpec
    ) -> torch.Tensor:
        stored = self._precision.create_linear_parameter(
            name, tuple(sources), ShardSpec.from_size(columns), False
        )
        return self._register(stored if type(stored) is DenseParameter else DequantizedParameter(stored))[0]

    def ignore_prefixes(self, *prefixes: str) -> None:
        self._register(IgnoredParameters(prefixes))

    def maybe_pack(self, weight: LinearWeight) -> LinearWeight:
        return pack_weight(weight) if self._pack_weights else weight

    def get_rope_table(self, rope: RopeConfig, num_positions: int, head_dim: int) -> torch.Tensor:
        """Return a [position, cos | sin] table. Calls with equal arguments return the same tensor."""
        key = rope, num_positions, head_dim
        if key not in self._rope_tables:
            name = f"rope.{len(self._rope_tables)}.cos_sin"
            (self._rope_tables[key],) = self._register(
                RopeTableParameter(name, (num_positions, head_dim), rope)
            )
        return self._rope_tables[key]

    @property
    def has_distinct_head(self) -> bool:
        return self._precision.has_distinct_head

    def get_tied_embeddings(self, vocab_size: int, hidden_size: int) -> torch.Tensor:
        """Return the matrix that the embeddings and the LM head share. It may be stored under either name."""
        self._register(TiedHeadParameter())
        stores_only_head = self.has_tensor(HEAD_WEIGHT) and not self.has_tensor(EMBEDDING_WEIGHT)
        name = HEAD_WEIGHT if stores_only_head else EMBEDDING_WEIGHT
        sources = (TensorSource(name, ShardSpec.from_size(vocab_size)),)
        columns = (ShardSpec.from_size(hidden_size),)
        return self._register(DenseParameter(EMBEDDING_WEIGHT, sources, columns, self._precision.dtype))[0]

    def _register(self, parameter: ParameterSpec) -> list[torch.Tensor]:
        self.requested.append(parameter)
        shapes = parameter.get_shapes()
        if self._tensors is None:
            return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes.values()]
        return [self._tensors[name] for name in shapes]
