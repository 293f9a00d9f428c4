"""The pre-norm decoder that implements `CausalLM` for the built-in families, and its factory."""

from dataclasses import dataclass
from typing import cast

import torch

from kvferry.core.errors import StartupError
from kvferry.kv_cache.block_table import FULL_RETENTION
from kvferry.kv_cache.layout import FullAttentionSpec, KVCacheSpec
from kvferry.layers.attention import DecoderAttention
from kvferry.layers.decoder import AttentionLayer, DecoderLayer, FeedForwardLayer, GatedMLP
from kvferry.layers.norm import load_norm
from kvferry.model_loader.checkpoint import EMBEDDING_WEIGHT, HEAD_WEIGHT
from kvferry.model_loader.dense_parameter import TensorSource
from kvferry.model_loader.hf_config import DecoderConfig
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.model_loader.rope import RopeConfig
from kvferry.models.interfaces import CausalLM, DraftModel, ExternalAttention, ModelOutput
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.linear.ops import LinearWeight, NormWeight, linear, rms_norm


@dataclass(frozen=True)
class Architecture:
    """Everything except the weights that determines a model's computation.

    A family overrides the `build_*` methods of the parts that differ, or `build_model` to supply any
    `CausalLM`. The names and values of the fields, also in subclasses, are hashed into the KV identity.
    """

    config: DecoderConfig
    rope: RopeConfig
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    centred_norms: bool = False  # If True, a norm multiplies by 1 + its stored weight.

    @property
    def max_model_len(self) -> int:
        return self.rope.get_max_model_len(self.config.max_position_embeddings)

    @property
    def peak_activation_size(self) -> int:
        """The peak number of activation elements per token in a step."""
        return 3 * self.config.intermediate_size + 6 * self.config.hidden_size

    def enable_mtp(self) -> "Architecture":
        """Return an architecture whose model has the checkpoint's MTP layer as its draft model."""
        raise StartupError("--speculative-method mtp needs a GLM-5.2 or DeepSeek-V3 model with an MTP layer")

    def get_kv_cache_specs(self) -> list[KVCacheSpec]:
        config = self.config
        spec = FullAttentionSpec(config.num_attention_heads, config.num_kv_heads, config.head_size)
        return [spec] * config.num_hidden_layers

    def build_model(self, parameters: ParameterProvider) -> CausalLM:
        return DecoderModel(self, parameters)

    def build_draft_model(self, parameters: ParameterProvider, target: "DecoderModel") -> DraftModel | None:
        return None

    def build_layer(self, parameters: ParameterProvider, layer_index: int) -> DecoderLayer:
        prefix = f"model.layers.{layer_index}"
        return DecoderLayer(
            layer_index,
            parameters.tp_group,
            input_layernorm=self.build_norm(parameters, f"{prefix}.input_layernorm"),
            self_attn=self.build_attention(parameters, prefix, layer_index),
            post_attention_layernorm=self.build_norm(parameters, f"{prefix}.post_attention_layernorm"),
            mlp=self.build_mlp(parameters, prefix, layer_index),
        )

    def build_attention(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> AttentionLayer:
        cos_sin_cache = parameters.get_rope_table(self.rope, self.max_model_len, self.config.head_size)
        return self._build_softmax_attention(DecoderAttention, parameters, prefix, cos_sin_cache)

    def build_mlp(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> FeedForwardLayer:
        return GatedMLP(self.config, parameters, f"{prefix}.mlp", self.mlp_bias)

    def build_norm(self, parameters: ParameterProvider, name: str) -> NormWeight:
        config = self.config
        return load_norm(parameters, name, config.hidden_size, config.rms_norm_eps, self.centred_norms)

    def _build_softmax_attention(
        self,
        attention_class: type[DecoderAttention],
        parameters: ParameterProvider,
        prefix: str,
        cos_sin_cache: torch.Tensor,
        scale: float | None = None,
    ) -> DecoderAttention:
        return attention_class(
            self.config,
            parameters,
            f"{prefix}.self_attn",
            cos_sin_cache,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            qk_norm=self.qk_norm,
            zero_centered_norms=self.centred_norms,
            scale=scale,
        )


class DecoderModel:
    """Implements `CausalLM`, `SupportsExternalAttention` and `SupportsKeyRotation`."""

    def __init__(self, architecture: Architecture, parameters: ParameterProvider) -> None:
        config = architecture.config
        embedding_shape = config.vocab_size, config.hidden_size
        # As in transformers, a stored head that differs from the embeddings overrides config.json.
        is_tied = config.tie_word_embeddings and not parameters.has_distinct_head
        self.embedding_weight = (
            parameters.get_tied_embeddings(*embedding_shape)
            if is_tied
            else parameters.get_tensor(EMBEDDING_WEIGHT, *embedding_shape)
        )
        self.layers = [architecture.build_layer(parameters, i) for i in range(config.num_hidden_layers)]
        self.norm = architecture.build_norm(parameters, "model.norm")
        self.tp_group = parameters.tp_group
        self.vocab_shard = self.tp_group.shard_dimension(config.vocab_size)
        if is_tied:
            head = LinearWeight(self.vocab_shard.select(self.embedding_weight))
        else:
            source = TensorSource(HEAD_WEIGHT, self.vocab_shard)
            head = parameters.get_stacked_weight(source.name, [source], config.hidden_size, quantize=False)
        self.lm_head = parameters.maybe_pack(head)
        # MoE layers detect padding by a negative slot, which identifies padding only in a cache that retains
        # every token. No model without such a cache has experts.
        specs = architecture.get_kv_cache_specs()
        self._full_attention_index = next(
            (i for i, spec in enumerate(specs) if spec.retention == FULL_RETENTION), 0
        )
        self.draft_model = architecture.build_draft_model(parameters, self)

    def embed_tokens(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.embedding_weight.index_select(0, token_ids)

    def forward(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, finish_last_layer: bool = False
    ) -> ModelOutput:
        with torch.inference_mode(hidden_states.is_cpu):  # It lowers the overhead of each small CPU call.
            slot_mapping = batch.layers[self._full_attention_index].slot_mapping
            for layer in self.layers if finish_last_layer else self.layers[:-1]:
                layer.forward_post_attention(
                    layer.forward_attention(hidden_states, batch), hidden_states, slot_mapping
                )
            if finish_last_layer:
                return ModelOutput(hidden_states)
            return ModelOutput(hidden_states, self.layers[-1].forward_attention(hidden_states, batch))

    async def forward_with_external_attention(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, compute_attention: ExternalAttention
    ) -> ModelOutput:
        for layer_index, layer in enumerate(self.layers):
            attention = cast(DecoderAttention, layer.self_attn)  # Implied by a uniform full-attention layout.
            query = attention.project_qkv_and_cache(hidden_states, layer.input_layernorm, batch, layer_index)
            attention_output = await compute_attention(layer_index, query, attention.scale)
            if layer is not self.layers[-1]:
                layer.forward_post_attention(attention_output, hidden_states)
        return ModelOutput(hidden_states, attention_output)

    def get_shared_rope_table(self) -> torch.Tensor | None:
        attentions = [layer.self_attn for layer in self.layers]
        tables = [each.cos_sin_cache if type(each) is DecoderAttention else None for each in attentions]
        return tables[0] if all(table is tables[0] for table in tables) else None

    def compute_logits(self, output: ModelOutput) -> torch.Tensor:
        local_logits = linear(self._finish_last_layer(output), self.lm_head, self.norm)
        return self.tp_group.all_gather(local_logits, self.vocab_shard)

    def compute_final_hidden_states(self, output: ModelOutput) -> torch.Tensor:
        return rms_norm(self._finish_last_layer(output), self.norm)

    def _finish_last_layer(self, output: ModelOutput) -> torch.Tensor:
        hidden_states, attention_output = output
        if attention_output is not None:
            with torch.inference_mode(hidden_states.is_cpu):
                self.layers[-1].forward_post_attention(attention_output, hidden_states)
        return hidden_states
