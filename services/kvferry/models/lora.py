"""Device memory for LoRA adapters, and the conversion of PEFT tensors to its layout."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import safetensors.torch
import torch
from msgspec import structs
from safetensors import SafetensorError

from kvferry.core.lora import ADAPTER_WEIGHTS_FILE, LoraAdapterError, LoraAdapterFiles, PeftConfig
from kvferry.core.math_utils import ceil_div
from kvferry.distributed.process_group import ProcessGroup
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.dense_parameter import TensorMap
from kvferry.model_loader.multimodal_checkpoint import to_text_model_name
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.models.interfaces import CausalLM
from kvferry.models.spec import ModelSpec
from kvferry_kernels.linear.lora_weights import MAX_FUSED_PROJECTIONS, LoraLayerWeights, LoraMapping
from kvferry_kernels.linear.weights import LinearWeight

# Every family applies these modules to all rows of a step, in order, through `linear` or `gated_mlp`.
_TARGET_MODULE_PATTERN = re.compile(
    r"model\.layers\.\d+\.(self_attn\.(([qkvo]|q_[ab])_proj|kv_a_proj_with_mqa)"
    r"|linear_attn\.(in_proj_\w+|out_proj)|mlp\.(gate|up|down)_proj)"
)
_TENSOR_NAME_PATTERN = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_ALIGNMENT = 64  # In elements.


@dataclass(frozen=True)
class _LoraTarget:
    """Projections that are fused into one matmul, and the location of their LoRA matrices in a slot."""

    projections: dict[str, ShardSpec]
    columns: ShardSpec
    max_rank: int
    offset: int

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(shard.size for shard in self.projections.values())

    @property
    def bounds(self) -> tuple[int, int, int]:
        """The offsets in a slot of the A matrices, of the B matrices, and of their end."""
        b_offset = self.offset + _align_size(len(self.projections) * self.max_rank * self.columns.size)
        return self.offset, b_offset, b_offset + _align_size(sum(self.output_sizes) * self.max_rank)

    def get_views(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the stacked A and B matrices as views of `slots`, which is [slot, element]."""
        a_shape = len(self.projections) * self.max_rank, self.columns.size
        b_shape = sum(self.output_sizes), self.max_rank
        lora_a, lora_b = (
            slots[:, start : start + num_rows * num_columns].unflatten(1, (num_rows, num_columns))
            for start, (num_rows, num_columns) in zip(self.bounds, (a_shape, b_shape), strict=False)
        )
        return lora_a, lora_b

    def write_projection(
        self, slot: torch.Tensor, projection: str, lora_a: torch.Tensor, lora_b: torch.Tensor
    ) -> list[torch.Tensor]:
        """Write the matrices of `projection` to `slot`, and return views of the stored values."""
        stacked_a, stacked_b = self.get_views(slot[None])
        index, rank = list(self.projections).index(projection), len(lora_a)
        return [
            stacked_a[0].split(self.max_rank)[index][:rank].copy_(lora_a),
            stacked_b[0].split(list(self.output_sizes))[index][:, :rank].copy_(lora_b),
        ]


class _LoraParameterProvider(ParameterProvider):
    """Collects LoRA targets while a model is built. With `slots`, it attaches their `LoraLayerWeights`."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: TensorMap | None = None,
        packed: bool = False,
        process_group: ProcessGroup | None = None,
        slots: torch.Tensor | None = None,
        mapping: LoraMapping | None = None,
    ) -> None:
        super().__init__(spec.precision, tensors, packed, replace(spec.tp_group, process_group=process_group))
        assert spec.config.lora is not None
        self.targets: list[_LoraTarget] = []
        self.slot_size = 0
        self._max_rank, self._slots, self._mapping = spec.config.lora.max_lora_rank, slots, mapping
        # An MTP layer follows the decoder layers, and always uses its base weights.
        self._draft_layer_prefix = f"model.layers.{spec.architecture.config.num_hidden_layers}."

    def get_linear(
        self,
        module: str,
        in_features: int | ShardSpec,
        *,
        bias: bool = False,
        quantize: bool = True,
        **projections: int | ShardSpec,
    ) -> LinearWeight:
        weight = super().get_linear(module, in_features, bias=bias, quantize=quantize, **projections)
        shards = {f"{module}.{name}": ShardSpec.from_size(rows) for name, rows in projections.items()}
        if (
            len(shards) > MAX_FUSED_PROJECTIONS
            or module.startswith(self._draft_layer_prefix)
            or not all(map(_TARGET_MODULE_PATTERN.fullmatch, shards))
        ):
            return weight
        target = _LoraTarget(shards, ShardSpec.from_size(in_features), self._max_rank, self.slot_size)
        self.targets.append(target)
        self.slot_size = target.bounds[-1]
        if self._slots is None or self._mapping is None:
            return weight
        lora = LoraLayerWeights(*target.get_views(self._slots), target.output_sizes, self._mapping)
        return replace(weight, lora=lora)


def get_lora_pool_bytes(spec: ModelSpec) -> int:
    """Return the device memory that each worker's `LoraWeightPool` uses."""
    if not spec.config.lora:
        return 0
    return spec.config.lora.max_loras * _collect_targets(spec).slot_size * spec.dtype.itemsize


class LoraWeightPool:
    """Adapter slots on the device. Each is one contiguous row, so loading an adapter takes one copy."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        assert spec.config.lora is not None
        self.config = spec.config.lora
        self._spec = spec
        rank_configs = (structs.replace(spec.config, rank=rank) for rank in range(spec.config.ranks))
        providers = [_collect_targets(replace(spec, config=config)) for config in rank_configs]
        self._targets_by_rank = [
            {name: target for target in provider.targets for name in target.projections}
            for provider in providers
        ]
        slot_size = max(provider.slot_size for provider in providers)
        self.slots = torch.zeros(self.config.max_loras, slot_size, dtype=spec.dtype, device=device)
        self._mapping = LoraMapping()

    def build_model(
        self, tensors: TensorMap, *, packed: bool = False, process_group: ProcessGroup | None = None
    ) -> CausalLM:
        """Like `ModelSpec.build_model`, but the model's projections apply the adapters in this pool."""
        parameters = _LoraParameterProvider(
            self._spec, tensors, packed, process_group, self.slots, self._mapping
        )
        return self._spec.architecture.build_model(parameters)

    @contextmanager
    def activate_slots(self, slots: torch.Tensor) -> Iterator[None]:
        """Within the context, row `i` of each projection applies the adapter in slot `slots[i]`."""
        previous_slots, self._mapping.slots = self._mapping.slots, slots
        try:
            yield
        finally:
            self._mapping.slots = previous_slots

    def write_slot(self, slot: int, packed_adapter: torch.Tensor) -> None:
        """Enqueue the copy after the steps in flight, which still read the previous contents of `slot`."""
        self.slots[slot].copy_(packed_adapter[self._spec.config.rank], non_blocking=True)

    def pack_adapter(self, files: LoraAdapterFiles) -> torch.Tensor:
        """Return every rank's slot contents as a [rank, element] host tensor. This method is thread-safe."""
        peft_config = files.parse_config()
        try:
            tensors = safetensors.torch.load(files.weights)
        except (SafetensorError, KeyError, ValueError) as error:
            raise LoraAdapterError(f"Cannot read {ADAPTER_WEIGHTS_FILE}: {error}") from None
        if not tensors:
            raise LoraAdapterError(f"{ADAPTER_WEIGHTS_FILE} contains no tensor.")
        shape = len(self._targets_by_rank), self.slots.shape[1]
        packed_adapter = torch.zeros(shape, dtype=self.slots.dtype, pin_memory=self.slots.is_cuda)
        for module, projection in dict(map(self._resolve_module_names, sorted(tensors))).items():
            for targets, slot in zip(self._targets_by_rank, packed_adapter, strict=True):
                target = targets[projection]
                matrices = _read_lora_matrices(tensors, module, peft_config, target, projection)
                written = target.write_projection(slot, projection, *matrices)
                # A non-finite value would propagate to other sequences in the batch.
                if not all(matrix.isfinite().all() for matrix in written):
                    raise LoraAdapterError(
                        f"The adapter's values for {module} are not finite in {packed_adapter.dtype}."
                    )
        return packed_adapter

    def _resolve_module_names(self, tensor_name: str) -> tuple[str, str]:
        """Return the name of the tensor's module in the adapter, and in the model."""
        match, targets = _TENSOR_NAME_PATTERN.fullmatch(tensor_name), self._targets_by_rank[0]
        if match is None or to_text_model_name(match[1]) not in targets:
            supported = sorted({name.rpartition(".")[2] for name in targets})
            raise LoraAdapterError(
                f"The adapter's tensor {tensor_name[:200]} is not supported. "
                f"This model supports lora_A and lora_B only for the decoder layers' {', '.join(supported)}."
            )
        return match[1], to_text_model_name(match[1])


def _read_lora_matrices(
    tensors: TensorMap, module: str, peft_config: PeftConfig, target: _LoraTarget, projection: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return A and the scaled B of `module`, sharded like the base weight."""
    rank, rows = peft_config.get_rank(module), target.projections[projection]
    if rank > target.max_rank:
        raise LoraAdapterError(f"The adapter's rank is {rank}, and --max-lora-rank is {target.max_rank}.")

    def read_matrix(suffix: str, *shape: int) -> torch.Tensor:
        name = f"base_model.model.{module}.lora_{suffix}.weight"
        if (tensor := tensors.get(name)) is None:
            raise LoraAdapterError(f"The adapter lacks tensor {name}.")
        if tensor.shape != shape or not tensor.is_floating_point():
            raise LoraAdapterError(
                f"The adapter's tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but this model and a rank of {rank} need floats of shape {list(shape)}."
            )
        return tensor

    lora_a, lora_b = read_matrix("A", rank, target.columns.full_size), read_matrix("B", rows.full_size, rank)
    return target.columns.select(lora_a, 1), rows.select(lora_b).float() * peft_config.get_scaling(module)


def _collect_targets(spec: ModelSpec) -> _LoraParameterProvider:
    parameters = _LoraParameterProvider(spec)
    spec.architecture.build_model(parameters)
    return parameters


def _align_size(num_elements: int) -> int:
    return ceil_div(num_elements, _ALIGNMENT) * _ALIGNMENT
