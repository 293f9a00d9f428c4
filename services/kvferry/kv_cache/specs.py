"""The KV cache specs of sliding-window and gated-delta layers."""

from dataclasses import dataclass

import torch

from kvferry.kv_cache.block_table import FULL_RETENTION, RECURRENT_RETENTION, KVRetention
from kvferry.kv_cache.layout import BlockFormat, FullAttentionSpec, KVCacheLayout
from kvferry_kernels.attention.ops import AttentionMetadataBuilder, create_metadata_builder
from kvferry_kernels.attention.shared_prefix import AttentionOptions
from kvferry_kernels.gated_delta.ops import GatedDeltaShape, create_delta_metadata_builder


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Keys and values that attention reads with a sliding window, a soft cap or both."""

    scoring: AttentionOptions

    @property
    def retention(self) -> KVRetention:
        return KVRetention(self.scoring.window - 1) if self.scoring.window else FULL_RETENTION

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return create_metadata_builder(cache, self.num_heads, dtype, max_tokens, self.scoring)


@dataclass(frozen=True)
class GatedDeltaStateSpec:
    """A recurrent state, [key head, word]. It is always float32, because rounding errors would accumulate."""

    shape: GatedDeltaShape

    @property
    def retention(self) -> KVRetention:
        return RECURRENT_RETENTION

    def shard(self, tp_size: int) -> "GatedDeltaStateSpec":
        return GatedDeltaStateSpec(self.shape._replace(key_heads=self.shape.key_heads // tp_size))

    def get_block_format(self, layout: KVCacheLayout) -> BlockFormat:
        return (self.shape.key_heads, self.shape.state_size), torch.float32

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return create_delta_metadata_builder(cache, self.shape, dtype, block_size, max_tokens)
