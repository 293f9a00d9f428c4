"""The sparse-attention indexer, which selects the cached tokens that each new token attends to.

A key's score is the sum over heads of gate * ReLU(query . key). Only the order of the scores matters, so
constant factors are omitted. The earliest key wins a tie.
"""

from typing import Any, Protocol

import torch
from torch.nn import functional

from kvferry_kernels.attention.ops import AttentionMetadataBuilder
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.linear.weights import NormWeight
from kvferry_kernels.mla import triton_cache
from kvferry_kernels.mla import triton_indexer as gpu
from kvferry_kernels.mla.ops import (
    TorchMlaBackend,
    TorchMlaMetadata,
    apply_interleaved_rope,
    read_cache_rows,
    write_cache_rows,
)


class IndexerBackend(AttentionMetadataBuilder, Protocol):
    def select_topk_slots(
        self,
        q: torch.Tensor,
        gates: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[Any],
        selected: torch.Tensor,
    ) -> None: ...


class IndexerMetadata(Protocol):
    @property
    def backend(self) -> IndexerBackend: ...


class TorchIndexerBackend(TorchMlaBackend):
    """Reads the same metadata as latent attention."""

    def select_topk_slots(
        self,
        q: torch.Tensor,
        gates: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[TorchMlaMetadata],
        selected: torch.Tensor,
    ) -> None:
        q, top_k = apply_interleaved_rope(q, cos_sin[positions, None]), selected.shape[1]
        for rows, counts, slots in layer.metadata.iter_chunks(q.shape[1]):
            if len(slots) <= top_k:
                selected[rows, : len(slots)] = slots
                continue
            keys = read_cache_rows(layer.cache, slots)
            scores = (gates[rows, None].float() @ (q[rows] @ keys.T).relu_())[:, 0]
            scores.nan_to_num_().masked_fill_(torch.arange(len(slots)) >= counts, -torch.inf)
            selected[rows] = slots[scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]]


def create_indexer_metadata_builder(cache: torch.Tensor, top_k: int, window: int) -> IndexerBackend:
    return (
        gpu.TritonIndexerBackend(cache, top_k, window)
        if cache.is_cuda
        else TorchIndexerBackend(cache.shape[1])
    )


def store_index_keys(
    keys: torch.Tensor,
    norm: NormWeight,
    bias: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
) -> None:
    """Apply a layer norm and RoPE to `keys` [tokens, channels], and write them to the cache."""
    if keys.is_cuda:
        return triton_cache.store_index_keys(keys, norm, bias, cos_sin, positions, layer)
    keys = functional.layer_norm(keys, bias.shape, norm.weight, bias, norm.eps)
    write_cache_rows(layer, apply_interleaved_rope(keys, cos_sin[positions]))


def select_topk_slots(
    q: torch.Tensor,
    gates: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[IndexerMetadata],
    selected: torch.Tensor,
) -> None:
    """Write the slots of each token's highest-scoring keys to its row of `selected`, left-aligned.

    `q` is [tokens, heads, channels] before RoPE, and `gates` is [tokens, heads].
    """
    layer.metadata.backend.select_topk_slots(q, gates, cos_sin, positions, layer, selected)
