"""Qwen3-Next: gated delta layers between gated attention layers, and MoE with a shared expert."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.core.errors import StartupError
from kvferry.kv_cache.layout import KVCacheSpec
from kvferry.kv_cache.specs import GatedDeltaStateSpec
from kvferry.layers.attention import GatedAttention
from kvferry.layers.decoder import AttentionLayer, FeedForwardLayer
from kvferry.layers.gated_delta import GatedDeltaNet
from kvferry.layers.moe import MoeConfig, SparseMoeBlock, parse_qwen_moe_config, parse_qwen_moe_layers
from kvferry.model_loader.hf_config import (
    FULL_ATTENTION,
    DecoderConfig,
    JsonObject,
    PositiveFloat,
    PositiveInt,
    parse_config_value,
    parse_layer_types,
    require_supported_values,
)
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.model_loader.rope import get_rope_parameters, parse_rope_config
from kvferry.models.decoder import Architecture
from kvferry.models.interfaces import CausalLM
from kvferry_kernels.gated_delta.ops import GatedDeltaShape

LINEAR_ATTENTION = "linear_attention"
_HeadDim = Literal[16, 32, 64, 128]  # The GPU kernel holds rows of the recurrent state in registers.


class HybridConfig(DecoderConfig, frozen=True, kw_only=True):
    LAYER_TYPES = DecoderConfig.LAYER_TYPES | {LINEAR_ATTENTION}

    layer_types: tuple[str, ...]
    head_dim: PositiveInt = 256
    partial_rotary_factor: PositiveFloat = 0.25
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: _HeadDim = 128
    linear_value_head_dim: _HeadDim = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=8)] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_size:
            raise ValueError(
                f"partial_rotary_factor rotates {self.rotary_dim} of {self.head_size} channels, "
                "but the count must be positive, even and at most head_dim"
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_size * self.partial_rotary_factor)

    @property
    def delta_shape(self) -> GatedDeltaShape:
        num_key_heads = self.linear_num_key_heads
        group_size = self.linear_num_value_heads // num_key_heads
        head_dims = self.linear_key_head_dim, self.linear_value_head_dim
        return GatedDeltaShape(num_key_heads, group_size, *head_dims, self.linear_conv_kernel_dim)


@dataclass(frozen=True, kw_only=True)
class HybridArchitecture(Architecture):
    config: HybridConfig
    interleaved: bool = False
    moe: MoeConfig | None = None
    sparse_layers: tuple[int, ...] = ()

    @property
    def peak_activation_size(self) -> int:
        moe_size = self.moe.get_peak_activation_size(self.config.hidden_size) if self.moe else 0
        return super().peak_activation_size + moe_size + 3 * sum(self.config.delta_shape.qkv_sizes)

    def get_kv_cache_specs(self) -> list[KVCacheSpec]:
        return [
            GatedDeltaStateSpec(self.config.delta_shape) if layer_type == LINEAR_ATTENTION else spec
            for layer_type, spec in zip(self.config.layer_types, super().get_kv_cache_specs(), strict=True)
        ]

    def build_model(self, parameters: ParameterProvider) -> CausalLM:
        parameters.ignore_prefixes("mtp.", "model.visual.")
        return super().build_model(parameters)

    def build_attention(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> AttentionLayer:
        config = self.config
        if config.layer_types[layer_index] == LINEAR_ATTENTION:
            return GatedDeltaNet(
                config, config.delta_shape, parameters, f"{prefix}.linear_attn", self.interleaved
            )
        cos_sin_cache = parameters.get_rope_table(self.rope, self.max_model_len, config.rotary_dim)
        return self._build_softmax_attention(GatedAttention, parameters, prefix, cos_sin_cache)

    def build_mlp(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> FeedForwardLayer:
        if self.moe and layer_index in self.sparse_layers:
            return SparseMoeBlock(self.moe, parameters, f"{prefix}.mlp", self.config.hidden_size)
        return super().build_mlp(parameters, prefix, layer_index)


def parse_hybrid_architecture(raw: JsonObject) -> HybridArchitecture:
    """Return the architecture with a dense MLP in every layer."""
    require_supported_values(
        raw,
        hidden_act=("silu", "swish"),
        use_sliding_window=(False,),
        attn_output_gate=(True,),
        output_gate_type=("silu", "swish"),
        is_causal=(True,),
    )
    rope_key, rope_parameters = get_rope_parameters(raw)
    for name in "mrope_section", "mrope_interleaved":  # A text token has the same position on every axis.
        rope_parameters.pop(name, None)
    rotary_factor = rope_parameters.pop("partial_rotary_factor", raw.get("partial_rotary_factor", 0.25))
    layer_types = parse_layer_types(raw, LINEAR_ATTENTION, raw.get("full_attention_interval", 4))
    if len(missing := {FULL_ATTENTION, LINEAR_ATTENTION} - set(layer_types)) == 1:
        raise StartupError(f"config.json: layer_types has no {missing.pop()} layer, which is not supported")
    config = parse_config_value(
        {**raw, "layer_types": layer_types, "partial_rotary_factor": rotary_factor}, HybridConfig
    )
    bias = config.attention_bias
    rope = parse_rope_config(
        {**raw, "rope_parameters": None, rope_key: rope_parameters, "partial_rotary_factor": None}
    )
    return HybridArchitecture(
        config=config, rope=rope, qkv_bias=bias, output_bias=bias, qk_norm=True, centred_norms=True
    )


def parse_architecture(raw: JsonObject) -> Architecture:
    dense = parse_hybrid_architecture(raw)
    return replace(
        dense,
        interleaved=True,
        moe=parse_qwen_moe_config({"norm_topk_prob": True, **raw}),
        sparse_layers=parse_qwen_moe_layers(raw, dense.config.num_hidden_layers),
    )
