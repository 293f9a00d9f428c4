"""Chooses the data type and the block size of a model's KV cache."""

from dataclasses import replace

import torch

from kvferry.core.config import CacheConfig
from kvferry.kv_cache.block_table import FULL_RETENTION, RECURRENT_RETENTION
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.sharding import shard_layout
from kvferry.models.spec import ModelSpec
from kvferry_kernels.kv_ops import turboquant
from kvferry_kernels.linear.weights import FP8_DTYPE

_MAX_RECURRENT_GROUPS = 8


def build_kv_cache_layout(spec: ModelSpec, cache: CacheConfig, device: torch.device) -> KVCacheLayout:
    """Return the layout of one rank's blocks."""
    value_bits = turboquant.VALUE_BITS.get(cache.kv_cache_dtype)
    dtype = (
        turboquant.STORAGE_DTYPE if value_bits else FP8_DTYPE if cache.kv_cache_dtype == "fp8" else spec.dtype
    )
    if dtype == FP8_DTYPE:
        spec.precision.validate_fp8_kv_cache()
    block_size = cache.block_size or (64 if device.type == "cuda" else 16)
    layout = KVCacheLayout(spec.kv_cache_specs, dtype, block_size, value_bits)
    while not cache.block_size and FULL_RETENTION in layout.groups and _needs_larger_blocks(layout):
        layout = replace(layout, block_size=2 * layout.block_size)
    return shard_layout(layout, spec.config.ranks) if spec.config.ranks > 1 else layout


def _needs_larger_blocks(layout: KVCacheLayout) -> bool:
    """A recurrent state does not grow with `block_size`, so a block must be large enough to hold several."""
    kv_bytes = max(offset.end for offset in layout.layer_offsets if offset.group == 0)
    has_too_many_groups = layout.groups.count(RECURRENT_RETENTION) > _MAX_RECURRENT_GROUPS
    return RECURRENT_RETENTION in layout.groups and (
        has_too_many_groups or kv_bytes < 0.9 * layout.block_bytes
    )
