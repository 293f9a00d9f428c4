"""Multi-token prediction (MTP): an extra decoder layer that predicts the token after the sampled one.

Its input at each position concatenates that position's token embedding with the target model's final
hidden state at the previous position. A block's contents therefore depend only on the tokens up to the
block's end. For known tokens the layer only writes its cache. The whole layer runs only for drafts.
"""

from dataclasses import dataclass
from typing import cast

import torch

from kvferry.kv_cache.block_table import FULL_RETENTION, KVRetention
from kvferry.kv_cache.layout import BlockFormat, KVCacheLayout
from kvferry.layers.mla import MlaAttention
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.models.decoder import Architecture, DecoderModel
from kvferry.models.interfaces import ModelOutput
from kvferry_kernels.attention.ops import AttentionMetadataBuilder
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.kv_ops import hidden_state
from kvferry_kernels.linear.ops import linear, rms_norm


@dataclass(frozen=True)
class HiddenStateCacheSpec:
    """Stores the target model's final hidden state at the last token of each block."""

    width: int

    @property
    def retention(self) -> KVRetention:
        return FULL_RETENTION

    def get_block_format(self, layout: KVCacheLayout) -> BlockFormat:
        return (self.width,), torch.float32

    def shard(self, ranks: int) -> "HiddenStateCacheSpec":
        return self

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return hidden_state.HiddenStateMetadataBuilder(block_size, max_tokens, cache.device)


class MtpModel:
    """A `DraftModel` that shares the embeddings and the LM head of `target`."""

    def __init__(
        self,
        architecture: Architecture,
        parameters: ParameterProvider,
        target: DecoderModel,
        reuses_topk: bool,
    ) -> None:
        """With `reuses_topk`, all drafts of a sequence attend to the keys selected for its first draft."""
        layer_index, hidden_size = len(target.layers), architecture.config.hidden_size
        prefix = f"model.layers.{layer_index}"
        self.reuses_topk = reuses_topk
        # Keep the shared weights and not `target`: a reference cycle would delay freeing the weights.
        self._embedding_weight, self._target_norm = target.embedding_weight, target.norm
        self._lm_head, self._vocab_shard = target.lm_head, target.vocab_shard
        self._tp_group = parameters.tp_group
        self._hidden_state_cache_index = layer_index + 1  # An index into the model's KV cache specs.
        self.enorm = architecture.build_norm(parameters, f"{prefix}.enorm")
        self.hnorm = architecture.build_norm(parameters, f"{prefix}.hnorm")
        self.eh_proj = parameters.get_linear(prefix, 2 * hidden_size, quantize=False, eh_proj=hidden_size)
        self.mtp_block = architecture.build_layer(parameters, layer_index)
        self.head_norm = architecture.build_norm(parameters, f"{prefix}.shared_head.norm")
        self._attention = cast(MlaAttention, self.mtp_block.self_attn)
        # These tensors are copies of the target model's.
        parameters.ignore_prefixes(f"{prefix}.embed_tokens.", f"{prefix}.shared_head.head.")

    def store_context(self, token_ids: torch.Tensor, output: ModelOutput, batch: ForwardBatch) -> None:
        assert output.attention_output is None, "MTP requires finish_last_layer=True"
        block = self.mtp_block
        with torch.inference_mode(token_ids.is_cpu):
            previous_hidden_states = hidden_state.shift_hidden_states(
                batch.layers[self._hidden_state_cache_index],
                rms_norm(output.hidden_states, self._target_norm),
            )
            hidden_states = self._project_inputs(token_ids, previous_hidden_states, batch)
            self._attention.store_kv(hidden_states, block.input_layernorm, batch, block.layer_index)

    def forward_draft(
        self, token_ids: torch.Tensor, previous_hidden_states: torch.Tensor | None, batch: ForwardBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block, norm = self.mtp_block, self.mtp_block.input_layernorm
        with torch.inference_mode(token_ids.is_cpu):
            skips_indexer = previous_hidden_states is not None and self.reuses_topk
            if previous_hidden_states is None:
                previous_hidden_states = hidden_state.load_previous_hidden_states(
                    batch.layers[self._hidden_state_cache_index], self._embed_tokens(token_ids)
                )
            hidden_states = self._project_inputs(token_ids, previous_hidden_states, batch)
            if skips_indexer:
                q_latent = self._attention.store_kv(hidden_states, norm, batch, block.layer_index)
                attention_output = self._attention.compute_attention(
                    hidden_states, norm, q_latent, batch, block.layer_index
                )
            else:
                attention_output = block.forward_attention(hidden_states, batch)
            block.forward_post_attention(attention_output, hidden_states, batch.layers[0].slot_mapping)
            hidden_states = rms_norm(hidden_states, self.head_norm)
            logits = self._tp_group.all_gather(linear(hidden_states, self._lm_head), self._vocab_shard)
            return logits, hidden_states

    def store_hidden_states(
        self, output: ModelOutput, kv_caches: list[torch.Tensor], block_ids: torch.Tensor
    ) -> None:
        hidden_states = rms_norm(output.hidden_states, self._target_norm)
        hidden_state.copy_rows(
            hidden_states, kv_caches[self._hidden_state_cache_index], block_ids, to_cache=True
        )

    def _embed_tokens(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self._embedding_weight.index_select(0, token_ids)

    def _project_inputs(
        self, token_ids: torch.Tensor, previous_hidden_states: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        inputs = (
            rms_norm(self._embed_tokens(token_ids), self.enorm),
            rms_norm(previous_hidden_states, self.hnorm),
        )
        return linear(torch.cat(inputs, 1).masked_fill_(batch.positions[:, None] == 0, 0), self.eh_proj)
