"""The description of a model directory that is available before any weight is loaded."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import torch

from kvferry.core.config import ModelConfig
from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import read_json
from kvferry.distributed.process_group import ProcessGroup
from kvferry.distributed.sharding import TensorParallelGroup
from kvferry.kv_cache.layout import KVCacheSpec
from kvferry.model_loader.checkpoint import Checkpoint
from kvferry.model_loader.dense_parameter import TensorMap, TensorSpecs
from kvferry.model_loader.embedding_checkpoint import to_causal_lm_config
from kvferry.model_loader.hf_config import JsonObject, require_supported_values
from kvferry.model_loader.multimodal_checkpoint import get_text_config
from kvferry.model_loader.parameters import ParameterProvider, ParameterSpec
from kvferry.model_loader.quantization.precision import PrecisionConfig, resolve_precision
from kvferry.models.decoder import Architecture
from kvferry.models.interfaces import CausalLM
from kvferry.models.registry import find_architecture_parser

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    architecture: Architecture
    precision: PrecisionConfig
    has_lm_head: bool = True  # If False, the model can only produce embeddings.
    stored_dtypes: frozenset[torch.dtype] | None = None  # The checkpoint's dtypes, or None for dummy weights.

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.dtype

    @property
    def vocab_size(self) -> int:
        return self.architecture.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.architecture.config.hidden_size

    @property
    def max_model_len(self) -> int:
        return self.architecture.max_model_len

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return self.architecture.get_kv_cache_specs()

    @cached_property
    def tp_group(self) -> TensorParallelGroup:
        """This rank's sharding. It has no process group, so it cannot communicate."""
        tp_group = TensorParallelGroup(self.config.rank, self.config.ranks, self.config.expert_parallel)
        tp_group.get_num_local_heads(self.architecture.config.num_attention_heads, exact=True)
        return tp_group

    @cached_property
    def parameters(self) -> list[ParameterSpec]:
        parameters = ParameterProvider(self.precision, tp_group=self.tp_group)
        self.architecture.build_model(parameters)
        return parameters.requested

    def get_tensor_specs(self) -> TensorSpecs:
        """Return the shape and dtype of every loaded tensor, in the same order in every process."""
        return {name: spec for parameter in self.parameters for name, spec in parameter.get_shapes().items()}

    def build_model(
        self, tensors: TensorMap, *, packed: bool = False, process_group: ProcessGroup | None = None
    ) -> CausalLM:
        """Build a model over views of `tensors`, or over `packed` copies of its matrices (CPU only).

        A tensor-parallel model requires the `process_group` of its ranks.
        """
        tp_group = replace(self.tp_group, process_group=process_group)
        return self.architecture.build_model(ParameterProvider(self.precision, tensors, packed, tp_group))

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise `StartupError` if a tensor is missing, unused, or has the wrong shape or dtype."""
        used = {name for parameter in self.parameters for name in parameter.validate(checkpoint)}
        if unused := sorted(checkpoint.tensors.keys() - used):
            suffix = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(
                f"the model that config.json describes does not use tensor {unused[0]}{suffix}"
            )


def load_model_spec(config: ModelConfig, device: torch.device) -> ModelSpec:
    directory = Path(config.path)
    raw = get_text_config(read_json(directory / "config.json"))
    raw, has_head = to_causal_lm_config(raw, config)
    architecture: Architecture = resolve_name(find_architecture_parser(raw))(raw)
    if config.speculative_method == "mtp":
        architecture = architecture.enable_mtp()
    dtype = _resolve_auto_dtype(raw, device) if config.dtype == "auto" else DTYPES[config.dtype]
    checkpoint = None if config.load_format == "dummy" else Checkpoint(directory)
    stored_dtypes = frozenset(tensor.dtype for tensor in checkpoint.tensors.values()) if checkpoint else None
    precision = resolve_precision(raw, config, dtype, checkpoint)
    spec = ModelSpec(config, architecture, precision, has_head, stored_dtypes)
    if checkpoint:
        spec.validate_checkpoint(checkpoint)
    return spec


def _resolve_auto_dtype(raw: JsonObject, device: torch.device) -> torch.dtype:
    """Return the checkpoint's dtype, or float32 on a CPU that would have to emulate that dtype."""
    key = "dtype" if raw.get("dtype") else "torch_dtype"
    require_supported_values(raw, **{key: tuple(DTYPES)})
    stored = DTYPES[raw.get(key) or "float32"]
    if device.type != "cpu" or (stored == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()):
        return stored
    return torch.float32
