"""Softmax attention over the paged KV cache."""

import torch

from kvferry.layers.norm import load_norm
from kvferry.model_loader.hf_config import DecoderConfig
from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.attention.ops import paged_attention
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.kv_ops.rope import apply_rope_and_cache
from kvferry_kernels.linear.elementwise import apply_output_gate
from kvferry_kernels.linear.ops import NormWeight, linear


class PagedAttention:
    """Causal attention for a model that computes its own projections, norms and position encoding.

    The model declares a `FullAttentionSpec` or `SlidingWindowSpec` at `layer_index`, which determines the
    number of KV heads and any sliding window. `num_heads` counts this rank's query heads.
    """

    def __init__(
        self,
        layer_index: int,
        num_heads: int,
        head_dim: int,
        device: torch.device,
        scale: float | None = None,
    ) -> None:
        self.layer_index = layer_index
        self.num_heads = num_heads
        self.scale = head_dim**-0.5 if scale is None else scale
        # The kernel that writes each cache format also applies RoPE. With cos = 1 and sin = 0 it is exact.
        self._identity_rope_table = torch.zeros(1, head_dim, dtype=torch.float32, device=device)
        self._identity_rope_table[:, : head_dim // 2] = 1

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        """Write `key` and `value` to the cache, and return [num_tokens, num_heads * head_dim].

        Each input is [num_tokens, heads * head_dim] or [num_tokens, heads, head_dim].
        """
        cache = batch.layers[self.layer_index]
        qkv = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1)
        table_rows = torch.zeros_like(batch.positions)
        query = apply_rope_and_cache(qkv, self.num_heads, self._identity_rope_table, table_rows, cache)
        return paged_attention(query, cache, self.scale)


class DecoderAttention:
    """Attention that fuses the input norm into the QKV projection, and RoPE into the cache write."""

    Q_PROJ_MULTIPLIER = 1  # The number of `q_proj` rows per query channel.

    def __init__(
        self,
        config: DecoderConfig,
        parameters: ParameterProvider,
        name: str,
        cos_sin_cache: torch.Tensor,
        *,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm: bool,
        zero_centered_norms: bool,
        scale: float | None = None,
    ) -> None:
        tp_group, head_dim = parameters.tp_group, config.head_size
        query_shard = tp_group.shard_heads(config.num_attention_heads, head_dim)
        kv_shard = tp_group.shard_heads(config.num_kv_heads, head_dim)
        self.num_heads = tp_group.get_num_local_heads(config.num_attention_heads)
        self.scale = head_dim**-0.5 if scale is None else scale
        self.eps = config.rms_norm_eps
        self.cos_sin_cache = cos_sin_cache
        self.qkv_proj = parameters.get_linear(
            name,
            config.hidden_size,
            bias=qkv_bias,
            q_proj=tp_group.shard_heads(config.num_attention_heads, self.Q_PROJ_MULTIPLIER * head_dim),
            k_proj=kv_shard,
            v_proj=kv_shard,
        )
        self.o_proj = parameters.get_linear(name, query_shard, bias=output_bias, o_proj=config.hidden_size)
        self.q_norm, self.k_norm = (
            load_norm(parameters, f"{name}.{norm_name}", head_dim, self.eps, zero_centered_norms).weight
            if qk_norm
            else None
            for norm_name in ("q_norm", "k_norm")
        )

    def forward(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        query = self.project_qkv_and_cache(hidden_states, norm, batch, layer_index)
        return paged_attention(query, batch.layers[layer_index], self.scale)

    def project_qkv_and_cache(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        """Write the keys and values to the cache, and return the rotated queries."""
        return apply_rope_and_cache(
            linear(hidden_states, self.qkv_proj, norm),
            self.num_heads,
            self.cos_sin_cache,
            batch.positions,
            batch.layers[layer_index],
            self.q_norm,
            self.k_norm,
            self.eps,
        )


class GatedAttention(DecoderAttention):
    """Attention with a sigmoid gate on its output, as in Qwen3-Next and Qwen3.5."""

    Q_PROJ_MULTIPLIER = 2  # Each head's query is followed by its gate.

    def forward(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        cache, qkv = batch.layers[layer_index], linear(hidden_states, self.qkv_proj, norm)
        norms = self.q_norm, self.k_norm, self.eps
        query = apply_rope_and_cache(
            qkv, self.num_heads, self.cos_sin_cache, batch.positions, cache, *norms, gated=True
        )
        return apply_output_gate(paged_attention(query, cache, self.scale), qkv, query.shape[2])
