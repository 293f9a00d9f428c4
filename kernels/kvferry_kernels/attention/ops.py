"""Causal attention over a paged KV cache, for any mix of prefill and decode.

Each range from `shared_prefix.find_kv_ranges` is read once for the stacked queries of all spans that
share it. A token's partial outputs are merged by their log-sum-exp, which is exact.
"""

import torch

from kvferry_kernels import numba_utils
from kvferry_kernels.attention.backend import AttentionBackend, AttentionMetadata
from kvferry_kernels.attention.backend import AttentionMetadataBuilder as AttentionMetadataBuilder
from kvferry_kernels.attention.backend import CudaGraphMetadataBuilder as CudaGraphMetadataBuilder
from kvferry_kernels.attention.shared_prefix import DEFAULT_ATTENTION_OPTIONS, AttentionOptions
from kvferry_kernels.attention.torch_backend import TorchAttentionBackend
from kvferry_kernels.attention.torch_turboquant import DequantAttentionBackend
from kvferry_kernels.attention.triton_backend import TritonAttentionBackend
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops.turboquant import get_turboquant_format


def create_metadata_builder(
    cache: torch.Tensor,
    num_heads: int,
    dtype: torch.dtype,
    max_tokens: int,
    options: AttentionOptions = DEFAULT_ATTENTION_OPTIONS,
) -> AttentionBackend:
    """Select the attention back end for one layer's `cache` and queries of `dtype`."""
    if cache.is_cuda:
        return TritonAttentionBackend(cache, num_heads, dtype, max_tokens, options=options)
    if kv_format := get_turboquant_format(cache):
        return DequantAttentionBackend(cache, kv_format, num_heads, dtype, options)
    is_tile_aligned = cache.shape[3] % 8 == cache.shape[4] % 16 == 0
    if cache.dtype == dtype in numba_utils.DTYPE_TAGS and is_tile_aligned and not options.cap:
        # The import is deferred so that a GPU worker never imports Numba.
        from kvferry_kernels.attention.numba_backend import NumbaAttentionBackend

        return NumbaAttentionBackend(cache, num_heads, options.window)
    return TorchAttentionBackend(cache, num_heads, dtype, options)


def paged_attention(q: torch.Tensor, layer: LayerCache[AttentionMetadata], scale: float) -> torch.Tensor:
    """Map the queries `q` [tokens, heads, head_dim] to outputs [tokens, heads * head_dim]."""
    return layer.metadata.backend.forward(q, layer, scale)
