"""The position of each layer's state within a KV block.

A model declares a `KVCacheSpec` for each state that its layers keep. States with equal retention form a
group, which has its own block table. A block holds `block_size` tokens of all states of one group
contiguously, so that a transfer needs one descriptor for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol

import torch

from kvferry.core.errors import StartupError
from kvferry.core.kv_identity import describe_for_identity
from kvferry.core.math_utils import ceil_div
from kvferry.kv_cache.block_table import FULL_RETENTION, KVRetention
from kvferry_kernels.attention.ops import AttentionMetadataBuilder, create_metadata_builder
from kvferry_kernels.kv_ops import turboquant

_ALIGNMENT_BYTES = 16

BlockFormat = tuple[tuple[int, ...], torch.dtype]


class KVCacheSpec(Protocol):
    """A hashable description of a layer's state. Equal specs in one group share a metadata builder."""

    @property
    def retention(self) -> KVRetention: ...

    def get_block_format(self, layout: "KVCacheLayout") -> BlockFormat:
        """Return the shape and data type of this state within one block."""

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        """`cache` is this state's view, [block, *shape]. `dtype` is the data type of the activations."""

    def shard(self, tp_size: int) -> "KVCacheSpec":
        """Return one rank's spec. Its shape may be shorter along one axis, which the ranks split in order."""


@dataclass(frozen=True)
class FullAttentionSpec:
    """A key and a value for every token: [key or value, head, token, channel], or TurboQuant words."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def retention(self) -> KVRetention:
        return FULL_RETENTION

    def get_block_format(self, layout: "KVCacheLayout") -> BlockFormat:
        if not layout.value_bits:
            return (2, self.num_kv_heads, layout.block_size, self.head_dim), layout.dtype
        if self.head_dim not in turboquant.HEAD_DIMS:
            raise StartupError(
                f"TurboQuant (--kv-cache-dtype) takes a head_dim in {turboquant.HEAD_DIMS}, "
                f"and this model's is {self.head_dim}"
            )
        words = turboquant.TurboQuantFormat(self.head_dim, layout.value_bits).words_per_token
        return (1, self.num_kv_heads, layout.block_size, words), layout.dtype

    def create_metadata_builder(
        self, cache: torch.Tensor, dtype: torch.dtype, max_tokens: int, block_size: int
    ) -> AttentionMetadataBuilder:
        return create_metadata_builder(cache, self.num_heads, dtype, max_tokens)

    def shard(self, tp_size: int) -> "FullAttentionSpec":
        return replace(
            self, num_heads=self.num_heads // tp_size, num_kv_heads=max(self.num_kv_heads // tp_size, 1)
        )


class LayerOffset(NamedTuple):
    group: int
    start: int  # A byte offset within a block, as is `end`.
    end: int


@dataclass(frozen=True)
class KVCacheLayout:
    specs: Sequence[KVCacheSpec]  # A layer that keeps two states has two entries.
    dtype: torch.dtype
    block_size: int
    value_bits: int | None = None  # Bits per TurboQuant value code. If set, `dtype` is the storage word.

    @cached_property
    def layer_offsets(self) -> list[LayerOffset]:
        """All groups share one pool. Group 0 sets the block's size, and the others are split to fit it.

        Full-attention states come first, because the prefix index lists the blocks of group 0.
        """
        sizes = [
            prod(shape) * dtype.itemsize for shape, dtype in (s.get_block_format(self) for s in self.specs)
        ]
        retentions = sorted(
            dict.fromkeys(s.retention for s in self.specs), key=lambda retention: retention != FULL_RETENTION
        )
        offsets: dict[int, LayerOffset] = {}
        group, capacity = 0, None
        for retention in retentions:
            start = 0
            for index in (i for i, spec in enumerate(self.specs) if spec.retention == retention):
                if capacity and start + sizes[index] > capacity:
                    group, start = group + 1, 0
                offsets[index] = LayerOffset(group, start, start + sizes[index])
                start += align_bytes(sizes[index])
            group, capacity = group + 1, capacity or max(start, *sizes)
        return [offsets[index] for index in range(len(sizes))]

    @cached_property
    def groups(self) -> list[KVRetention]:
        retentions = {
            offset.group: spec.retention for offset, spec in zip(self.layer_offsets, self.specs, strict=True)
        }
        return [retentions[group] for group in range(len(retentions))]

    @cached_property
    def block_bytes(self) -> int:
        return align_bytes(max(offset.end for offset in self.layer_offsets))

    @property
    def bytes_per_token(self) -> int:
        """The KV bytes that each further token needs once every window is full."""
        return self.block_bytes * self.groups.count(FULL_RETENTION) // self.block_size

    @property
    def is_uniform_full_attention(self) -> bool:
        """Whether all layers use full attention with the same shape."""
        return len(set(self.specs)) == 1 and type(self.specs[0]) is FullAttentionSpec

    def get_min_num_blocks(self, num_tokens: int) -> int:
        """Return the minimum number of blocks with which a sequence can reach `num_tokens`."""
        return sum(retention.get_num_blocks(num_tokens, self.block_size) for retention in self.groups)

    def get_identity_string(self) -> str:
        """Return a string that is equal for two layouts if and only if their blocks are interchangeable."""
        return f"{describe_for_identity(list(self.specs))} {self.dtype} {self.block_size} {self.value_bits}"

    def get_layer_views(self, kv_cache_buffer: torch.Tensor) -> list[torch.Tensor]:
        """Return each state's view [block, *shape] of `kv_cache_buffer`, which is [block, block_bytes]."""
        formats = (spec.get_block_format(self) for spec in self.specs)
        return [
            kv_cache_buffer[:, offset.start : offset.end].view(dtype).unflatten(1, shape)
            for offset, (shape, dtype) in zip(self.layer_offsets, formats, strict=True)
        ]


def align_bytes(size: int) -> int:
    return ceil_div(size, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
