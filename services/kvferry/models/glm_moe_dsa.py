"""GLM-5.2: DeepSeek-V3 layers in which each token attends only to the keys that an indexer selects.

Most layers have no indexer and reuse the selection of the closest preceding indexer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.core.errors import StartupError
from kvferry.kv_cache.layout import KVCacheSpec
from kvferry.layers.mla import IndexerCacheSpec, MlaCacheSpec, SparseAttentionIndexer
from kvferry.model_loader.hf_config import (
    JsonObject,
    PositiveInt,
    parse_config_value,
    require_supported_values,
)
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.models import deepseek_v3
from kvferry.models.deepseek_v3 import DeepseekV3Architecture

MAX_TOP_K = 4096  # The GPU kernel sorts 4 * top_k candidates in registers.
_IndexerTypes = list[Literal["full", "shared"]]


@dataclass(frozen=True, kw_only=True)
class GlmMoeDsaArchitecture(DeepseekV3Architecture):
    keys: IndexerCacheSpec
    indexed_layers: tuple[int, ...]  # The decoder layers with an indexer. The MTP layer always has one.

    @property
    def peak_activation_size(self) -> int:
        return super().peak_activation_size + self.keys.num_heads * self.keys.width + 2 * self.keys.top_k

    def get_mla_cache_spec(self) -> MlaCacheSpec:
        return replace(super().get_mla_cache_spec(), top_k=self.keys.top_k)

    def get_kv_cache_specs(self) -> list[KVCacheSpec]:
        return [*super().get_kv_cache_specs(), *[self.keys] * (len(self.indexed_layers) + self.drafting)]

    def build_indexer(
        self, parameters: ParameterProvider, name: str, layer_index: int
    ) -> SparseAttentionIndexer | None:
        indexer_layers = (*self.indexed_layers, self.config.num_hidden_layers)
        if layer_index not in indexer_layers:
            return None
        cache_index = len(super().get_kv_cache_specs()) + indexer_layers.index(layer_index)
        return SparseAttentionIndexer(self.config, self.rope, parameters, name, self.keys, cache_index)


class _IndexerConfig(Struct):
    q_lora_rank: PositiveInt  # The indexer computes its queries from the attention's query latent.
    index_n_heads: PositiveInt = 32
    index_head_dim: PositiveInt = 128
    index_topk: Annotated[int, Meta(gt=0, le=MAX_TOP_K)] = 2048
    indexer_types: _IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Meta(pattern=r"^[FS]*\Z")] | _IndexerTypes | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    index_share_for_mtp_iteration: bool = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


def parse_architecture(raw: JsonObject) -> GlmMoeDsaArchitecture:
    require_supported_values(raw, indexer_rope_interleave=(True,))
    base = deepseek_v3.parse_architecture({"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, **raw})
    config, num_layers = parse_config_value(raw, _IndexerConfig), base.config.num_hidden_layers
    if config.index_head_dim < base.config.qk_rope_head_dim:
        raise StartupError("config.json: index_head_dim is less than qk_rope_head_dim")
    if config.mlp_layer_types:
        base = replace(
            base,
            dense_layers=_find_layers_of_type("mlp_layer_types", config.mlp_layer_types, num_layers, "dense"),
        )
    # vLLM and SGLang use `rms_norm_eps` in the latent norms. transformers' constant 1e-6 is wrong for GLM.
    base = replace(
        base, selects_once=config.index_share_for_mtp_iteration, latent_norm_eps=base.config.rms_norm_eps
    )
    indexer_spec = IndexerCacheSpec(
        config.index_head_dim, config.index_n_heads, config.index_topk, base.max_model_len
    )
    return GlmMoeDsaArchitecture(
        **vars(base), keys=indexer_spec, indexed_layers=_find_indexer_layers(config, num_layers)
    )


def _find_indexer_layers(config: _IndexerConfig, num_layers: int) -> tuple[int, ...]:
    key = "indexer_types" if config.indexer_types else "index_topk_pattern"
    if not (layer_types := config.indexer_types or config.index_topk_pattern):
        key, period = "index_skip_topk_offset", max(config.index_topk_freq, 1)
        layer_types = "".join(
            "S" if max(i - config.index_skip_topk_offset + 1, 0) % period else "F" for i in range(num_layers)
        )
    layers = _find_layers_of_type(key, layer_types, num_layers, "full", "F")
    if 0 not in layers:
        raise StartupError(f"config.json: {key} leaves the first layer without an indexer")
    return layers


def _find_layers_of_type(
    key: str, layer_types: Sequence[str], num_layers: int, *selected_types: str
) -> tuple[int, ...]:
    if len(layer_types) < num_layers:
        raise StartupError(f"config.json: {key} has {len(layer_types)} entries for {num_layers} layers")
    return tuple(i for i in range(num_layers) if layer_types[i] in selected_types)
