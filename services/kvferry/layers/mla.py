"""Multi-head latent attention (MLA), and the indexer that makes it sparse."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from kvferry.core.errors import StartupError
from kvferry.kv_cache.block_table import FULL_RETENTION, KVRetention
from kvferry.kv_cache.layout import BlockFormat, KVCacheLayout
from kvferry.layers.norm import load_norm
from kvferry.model_loader.hf_config import DecoderConfig, PositiveInt
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.model_loader.rope import RopeConfig
from kvferry_kernels.attention.ops import AttentionMetadataBuilder
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.linear.ops import NormWeight, linear
from kvferry_kernels.mla import indexer
from kvferry_kernels.mla import ops as mla_ops

_INDEX_KEY_NORM_EPS = 1e-6  # Independent of `rms_norm_eps`.


class MlaConfig(DecoderConfig, frozen=True, kw_only=True):
    LAYER_TYPES: ClassVar[set[str]] = {"full_attention", "indexed_attention", "deepseek_sparse_attention"}

    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt


@dataclass(frozen=True)
class PerTokenCacheSpec:
    """A [token, channel] cache with one row per token, replicated on every rank."""

    width: int

    @property
    def retention(self) -> KVRetention:
        return FULL_RETENTION

    def get_block_format(self, layout: KVCacheLayout) -> BlockFormat:
        if layout.value_bits:
            raise StartupError("--kv-cache-dtype: latent attention takes auto or fp8, not TurboQuant")
        return (layout.block_size, self.width), layout.dtype


@dataclass(frozen=True)
class MlaCacheSpec(PerTokenCacheSpec):
    """Each row is [latent | rotary key], and `rank` is the size of the latent."""

    rank: int
    num_heads: int
    top_k: int | None = None  # If set, a token attends only to the keys that the last indexer selected.

    def shard(self, ranks: int) -> "MlaCacheSpec":
        return replace(self, num_heads=self.num_heads // ranks)

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return mla_ops.create_mla_metadata_builder(
            cache, self.num_heads, self.rank, self.top_k, dtype, max_tokens
        )


@dataclass(frozen=True)
class IndexerCacheSpec(PerTokenCacheSpec):
    num_heads: int
    top_k: int
    window: int

    def shard(self, ranks: int) -> "IndexerCacheSpec":
        return self

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return indexer.create_indexer_metadata_builder(cache, self.top_k, self.window)


class SparseAttentionIndexer:
    """Selects the `top_k` keys of each query. `spec` is the model's KV cache spec at `cache_index`."""

    def __init__(
        self,
        config: MlaConfig,
        rope: RopeConfig,
        parameters: ParameterProvider,
        name: str,
        spec: IndexerCacheSpec,
        cache_index: int,
    ) -> None:
        assert config.q_lora_rank is not None
        self.cache_index = cache_index
        self.cos_sin_cache = _get_rope_table(config, rope, parameters)
        self.wq_b = parameters.get_linear(name, config.q_lora_rank, wq_b=spec.num_heads * spec.width)
        self.wk = parameters.get_linear(name, config.hidden_size, wk=spec.width)
        self.k_norm = load_norm(parameters, f"{name}.k_norm", spec.width, _INDEX_KEY_NORM_EPS)
        self.k_bias = parameters.get_tensor(f"{name}.k_norm.bias", spec.width)
        self.weights_proj = parameters.get_linear(
            name, config.hidden_size, quantize=False, weights_proj=spec.num_heads
        )

    def store_keys(self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch) -> None:
        keys, cache = linear(hidden_states, self.wk, norm), batch.layers[self.cache_index]
        indexer.store_index_keys(keys, self.k_norm, self.k_bias, self.cos_sin_cache, batch.positions, cache)

    def select_topk(
        self,
        hidden_states: torch.Tensor,
        norm: NormWeight,
        q_latent: torch.Tensor,
        batch: ForwardBatch,
        topk_slots: torch.Tensor,
    ) -> None:
        """Write the cache slots of each token's selected keys to `topk_slots`."""
        head_weights = linear(hidden_states, self.weights_proj, norm)
        query = linear(q_latent, self.wq_b).view(*head_weights.shape, -1)
        cache = batch.layers[self.cache_index]
        indexer.select_topk_slots(query, head_weights, self.cos_sin_cache, batch.positions, cache, topk_slots)


class MlaAttention:
    def __init__(
        self,
        config: MlaConfig,
        rope: RopeConfig,
        parameters: ParameterProvider,
        name: str,
        layer_indexer: SparseAttentionIndexer | None,
        norm_eps: float,
    ) -> None:
        """A sparse layer whose `layer_indexer` is None reuses the selection of the last indexer.

        `norm_eps` is the epsilon of `q_a_layernorm` and `kv_a_layernorm`.
        """
        hidden_size, num_heads, tp_group = config.hidden_size, config.num_attention_heads, parameters.tp_group
        nope_dim, rope_dim, value_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        q_rank, kv_rank, bias = config.q_lora_rank, config.kv_lora_rank, config.attention_bias
        self.indexer = layer_indexer
        self.head_dim = nope_dim + rope_dim
        self.scale = self.head_dim**-0.5 * rope.get_softmax_scale_factor()
        self.cos_sin_cache = _get_rope_table(config, rope, parameters)
        query_shard = tp_group.shard_heads(num_heads, self.head_dim)
        q_a_projection = {"q_a_proj": q_rank} if q_rank else {}
        self.a_proj = parameters.get_linear(
            name,
            hidden_size,
            bias=bias,
            quantize=True,
            **q_a_projection,
            kv_a_proj_with_mqa=kv_rank + rope_dim,
        )
        self.q_a_layernorm: NormWeight | None = None
        if q_rank:
            self.q_a_layernorm = load_norm(parameters, f"{name}.q_a_layernorm", q_rank, norm_eps)
            self.q_proj = parameters.get_linear(name, q_rank, q_b_proj=query_shard)
        else:
            self.q_proj = parameters.get_linear(name, hidden_size, q_proj=query_shard)
        self.kv_a_layernorm = load_norm(parameters, f"{name}.kv_a_layernorm", kv_rank, norm_eps)
        # The key half of `kv_b_proj` is applied transposed, which no quantized format's scales support.
        kv_b_weight = parameters.get_dequantized_weight(
            f"{name}.kv_b_proj", tp_group.shard_heads(num_heads, nope_dim + value_dim), kv_rank
        )
        self.kv_b_proj = kv_b_weight.view(-1, nope_dim + value_dim, kv_rank)
        value_shard = tp_group.shard_heads(num_heads, value_dim)
        self.o_proj = parameters.get_linear(name, value_shard, bias=bias, o_proj=hidden_size)

    def forward(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        q_latent = self.store_kv(hidden_states, norm, batch, layer_index)
        if self.indexer:
            topk_slots = batch.layers[layer_index].metadata.topk_slots
            self.indexer.select_topk(hidden_states, norm, q_latent, batch, topk_slots)
        return self.compute_attention(hidden_states, norm, q_latent, batch, layer_index)

    def store_kv(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        """Write the KV latents and any indexer keys to the cache, and return the query latents."""
        if self.indexer:
            self.indexer.store_keys(hidden_states, norm, batch)
        norms, cache = (self.q_a_layernorm, self.kv_a_layernorm), batch.layers[layer_index]
        return mla_ops.store_latents(
            linear(hidden_states, self.a_proj, norm), *norms, self.cos_sin_cache, batch.positions, cache
        )

    def compute_attention(
        self,
        hidden_states: torch.Tensor,
        norm: NormWeight,
        q_latent: torch.Tensor,
        batch: ForwardBatch,
        layer_index: int,
    ) -> torch.Tensor:
        query = (
            linear(q_latent, self.q_proj) if self.q_a_layernorm else linear(hidden_states, self.q_proj, norm)
        )
        query = query.view(len(hidden_states), -1, self.head_dim)
        return mla_ops.mla_attention(
            query, self.kv_b_proj, self.cos_sin_cache, batch.positions, batch.layers[layer_index], self.scale
        )


def _get_rope_table(config: MlaConfig, rope: RopeConfig, parameters: ParameterProvider) -> torch.Tensor:
    max_model_len = rope.get_max_model_len(config.max_position_embeddings)
    return parameters.get_rope_table(rope, max_model_len, config.qk_rope_head_dim)
