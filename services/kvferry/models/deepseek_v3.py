"""DeepSeek-V3: multi-head latent attention, sigmoid-routed experts, and multi-token prediction (MTP)."""

from dataclasses import dataclass, replace

from msgspec import Struct

from kvferry.kv_cache.layout import KVCacheSpec
from kvferry.layers.decoder import AttentionLayer, FeedForwardLayer
from kvferry.layers.mla import MlaAttention, MlaCacheSpec, MlaConfig, SparseAttentionIndexer
from kvferry.layers.moe import MoeConfig, SparseMoeBlock, parse_deepseek_moe_config
from kvferry.model_loader.hf_config import (
    JsonObject,
    NonNegativeInt,
    parse_config_value,
    require_supported_values,
)
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture, DecoderModel
from kvferry.models.interfaces import CausalLM, DraftModel
from kvferry.models.mtp import HiddenStateCacheSpec, MtpModel


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Architecture(Architecture):
    config: MlaConfig
    moe: MoeConfig
    dense_layers: tuple[int, ...]
    mtp_layers: int  # The number of MTP layers that the checkpoint may store after the decoder layers.
    drafting: bool = False  # If True, the first MTP layer is loaded as the draft model.
    selects_once: bool = False  # The `reuses_topk` of the draft model.
    # DeepSeek's reference code ignores `rms_norm_eps` in the latent norms. As a field, this value is part of
    # the weights' digest, and therefore of every block hash.
    latent_norm_eps: float = 1e-6

    @property
    def peak_activation_size(self) -> int:
        config = self.config
        head_size = (
            config.qk_nope_head_dim + config.qk_rope_head_dim + config.kv_lora_rank + config.v_head_dim
        )
        attention_size = config.num_attention_heads * head_size
        moe_size = self.moe.get_peak_activation_size(config.hidden_size)
        return super().peak_activation_size + max(attention_size, moe_size)

    def get_mla_cache_spec(self) -> MlaCacheSpec:
        config = self.config
        return MlaCacheSpec(
            config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank, config.num_attention_heads
        )

    def enable_mtp(self) -> Architecture:
        return replace(self, drafting=True) if self.mtp_layers else super().enable_mtp()

    def get_kv_cache_specs(self) -> list[KVCacheSpec]:
        specs: list[KVCacheSpec] = [self.get_mla_cache_spec()] * self.config.num_hidden_layers
        if self.drafting:
            specs += [self.get_mla_cache_spec(), HiddenStateCacheSpec(self.config.hidden_size)]
        return specs

    def build_model(self, parameters: ParameterProvider) -> CausalLM:
        num_layers = self.config.num_hidden_layers
        unused_layers = range(num_layers + self.drafting, num_layers + self.mtp_layers)
        parameters.ignore_prefixes(*(f"model.layers.{index}." for index in unused_layers))
        return super().build_model(parameters)

    def build_draft_model(self, parameters: ParameterProvider, target: DecoderModel) -> DraftModel | None:
        return MtpModel(self, parameters, target, self.selects_once) if self.drafting else None

    def build_indexer(
        self, parameters: ParameterProvider, name: str, layer_index: int
    ) -> SparseAttentionIndexer | None:
        return None

    def build_attention(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> AttentionLayer:
        name = f"{prefix}.self_attn"
        indexer = self.build_indexer(parameters, f"{name}.indexer", layer_index)
        return MlaAttention(self.config, self.rope, parameters, name, indexer, self.latent_norm_eps)

    def build_mlp(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> FeedForwardLayer:
        if layer_index in self.dense_layers:
            return super().build_mlp(parameters, prefix, layer_index)
        return SparseMoeBlock(self.moe, parameters, f"{prefix}.mlp", self.config.hidden_size)


class _LayerCountsConfig(Struct):
    first_k_dense_replace: NonNegativeInt = 3
    num_nextn_predict_layers: NonNegativeInt = 1


def parse_architecture(raw: JsonObject) -> DeepseekV3Architecture:
    require_supported_values(raw, hidden_act=("silu", "swish"), rope_interleave=(True,), moe_layer_freq=(1,))
    raw = {"n_group": 8, "topk_group": 4, **raw}
    if "num_mtp_layers" in raw:
        raw["num_nextn_predict_layers"] = raw["num_mtp_layers"]
    # Only the rotary dimension must be even, so validate it in place of the `head_dim` in config.json.
    config = parse_config_value(
        {**raw, "head_dim": raw.get("qk_rope_head_dim"), "num_key_value_heads": None}, MlaConfig
    )
    layers = parse_config_value(raw, _LayerCountsConfig)
    return DeepseekV3Architecture(
        config=config,
        rope=parse_rope_config(raw),
        moe=parse_deepseek_moe_config(raw),
        dense_layers=tuple(range(min(layers.first_k_dense_replace, config.num_hidden_layers))),
        mtp_layers=layers.num_nextn_predict_layers,
    )
