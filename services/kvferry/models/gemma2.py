"""Gemma 2: norms before and after each sublayer, a GELU MLP, sliding windows, and logit soft-capping."""

from dataclasses import dataclass

import torch

from kvferry.core.errors import StartupError
from kvferry.kv_cache.layout import KVCacheSpec
from kvferry.kv_cache.specs import SlidingWindowSpec
from kvferry.layers.attention import DecoderAttention
from kvferry.layers.decoder import AttentionLayer, DecoderLayer, GatedMLP
from kvferry.model_loader.hf_config import (
    DecoderConfig,
    JsonObject,
    PositiveFloat,
    PositiveInt,
    parse_config_value,
    parse_layer_types,
    require_supported_values,
)
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.model_loader.rope import RopeConfig, parse_rope_config
from kvferry.models.decoder import Architecture, DecoderModel
from kvferry.models.interfaces import CausalLM, ModelOutput
from kvferry_kernels.attention.shared_prefix import AttentionOptions
from kvferry_kernels.linear.elementwise import add_rms_norm, apply_softcap
from kvferry_kernels.linear.ops import NormWeight, gated_mlp, linear

SLIDING_ATTENTION = "sliding_attention"


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    LAYER_TYPES = DecoderConfig.LAYER_TYPES | {SLIDING_ATTENTION}

    layer_types: tuple[str, ...]
    head_dim: PositiveInt = 256
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt = 4096
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None


@dataclass(frozen=True, kw_only=True)
class GemmaArchitecture(Architecture):
    config: GemmaConfig
    sliding_rope: RopeConfig

    def get_kv_cache_specs(self) -> list[KVCacheSpec]:
        config = self.config
        head_shape = config.num_attention_heads, config.num_kv_heads, config.head_size
        windows = [
            config.sliding_window if layer_type == SLIDING_ATTENTION else None
            for layer_type in config.layer_types
        ]
        return [
            SlidingWindowSpec(*head_shape, AttentionOptions(window, config.attn_logit_softcapping))
            for window in windows
        ]

    def build_model(self, parameters: ParameterProvider) -> CausalLM:
        parameters.ignore_prefixes(
            "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."
        )
        return GemmaModel(self, parameters)

    def build_layer(self, parameters: ParameterProvider, layer_index: int) -> DecoderLayer:
        prefix = f"model.layers.{layer_index}"
        return GemmaDecoderLayer(
            **vars(super().build_layer(parameters, layer_index)),
            pre_feedforward_layernorm=self.build_norm(parameters, f"{prefix}.pre_feedforward_layernorm"),
            post_feedforward_layernorm=self.build_norm(parameters, f"{prefix}.post_feedforward_layernorm"),
        )

    def build_attention(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> AttentionLayer:
        rope = self.sliding_rope if self.config.layer_types[layer_index] == SLIDING_ATTENTION else self.rope
        cos_sin_cache = parameters.get_rope_table(rope, self.max_model_len, self.config.head_size)
        scale = self.config.query_pre_attn_scalar**-0.5
        return self._build_softmax_attention(DecoderAttention, parameters, prefix, cos_sin_cache, scale)


@dataclass(eq=False)
class GemmaDecoderLayer(DecoderLayer):
    mlp: GatedMLP
    pre_feedforward_layernorm: NormWeight
    post_feedforward_layernorm: NormWeight

    def forward_post_attention(
        self,
        attention_output: torch.Tensor,
        hidden_states: torch.Tensor,
        slot_mapping: torch.Tensor | None = None,
    ) -> None:
        output = linear(attention_output, self.self_attn.o_proj)
        add_rms_norm(self.tp_group.all_reduce_sum(output), self.post_attention_layernorm, hidden_states)
        weights = self.mlp.gate_up_proj, self.mlp.down_proj
        output = gated_mlp(hidden_states, self.pre_feedforward_layernorm, *weights, activation="gelu_tanh")
        add_rms_norm(self.tp_group.all_reduce_sum(output), self.post_feedforward_layernorm, hidden_states)


class GemmaModel(DecoderModel):
    def __init__(self, architecture: GemmaArchitecture, parameters: ParameterProvider) -> None:
        super().__init__(architecture, parameters)
        config, dtype = architecture.config, self.embedding_weight.dtype
        if dtype == torch.float16:
            raise StartupError("Gemma's activations can overflow float16: pass --dtype bfloat16 or float32")
        self._final_logit_softcap = config.final_logit_softcapping
        # The scale is rounded to the model's dtype, as it was in training.
        self._embedding_scale = torch.tensor(config.hidden_size**0.5).to(dtype).item()

    def embed_tokens(self, token_ids: torch.Tensor) -> torch.Tensor:
        return super().embed_tokens(token_ids).mul_(self._embedding_scale)

    def compute_logits(self, output: ModelOutput) -> torch.Tensor:
        logits = super().compute_logits(output)
        return apply_softcap(logits, self._final_logit_softcap) if self._final_logit_softcap else logits


def parse_gemma_architecture(
    raw: JsonObject, period: object, rope: RopeConfig, sliding_rope: RopeConfig, qk_norm: bool
) -> GemmaArchitecture:
    """Unless `raw` has `layer_types`, the last of every `period` layers uses full attention."""
    require_supported_values(
        raw, hidden_activation=("gelu_pytorch_tanh",), use_bidirectional_attention=(False,), is_causal=(True,)
    )
    config = parse_config_value(
        {**raw, "layer_types": parse_layer_types(raw, SLIDING_ATTENTION, period)}, GemmaConfig
    )
    bias = config.attention_bias
    return GemmaArchitecture(
        config=config,
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=qk_norm,
        centred_norms=True,
        sliding_rope=sliding_rope,
    )


def parse_architecture(raw: JsonObject) -> Architecture:
    rope = parse_rope_config(raw)
    defaults = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return parse_gemma_architecture({**defaults, **raw}, 2, rope, rope, qk_norm=False)
