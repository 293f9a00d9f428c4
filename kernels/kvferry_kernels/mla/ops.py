"""Multi-head latent attention: all heads read one cached row, [latent | rotary key], per token.

A head's key projection is absorbed into its query, and its value projection is applied to its output, so
the cache is never expanded. The cache is [block, token, channel], and RoPE pairs adjacent channels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kvferry_kernels.attention.ops import AttentionMetadataBuilder
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.linear.weights import FP8_DTYPE, FP8_MAX, NormWeight
from kvferry_kernels.mla import triton_attention as gpu
from kvferry_kernels.mla import triton_cache

_MAX_TEMPORARY_NUMEL = 1 << 24  # elements in the largest temporary of the torch back end


class MlaBackend(AttentionMetadataBuilder, Protocol):
    def attend_latents(
        self,
        q_absorbed: torch.Tensor,
        q_rotary: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[Any],
        scale: float,
    ) -> None:
        """Replace each query in `q_absorbed` [tokens, heads, latent] by its attention output."""


class MlaMetadata(Protocol):
    @property
    def backend(self) -> MlaBackend: ...


@dataclass(slots=True)
class TorchMlaMetadata:
    backend: "TorchMlaBackend"
    spans: list[tuple[int, int, torch.Tensor]]  # (first row, start position, slots of all keys)
    topk_slots: torch.Tensor | None  # [tokens, top_k]: the slots that the indexer selected, left-aligned

    def iter_chunks(self, numel_per_key: int) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yield (rows, their key counts, key slots) for temporaries of `numel_per_key` per row and key."""
        for first, start, slots in self.spans:
            for counts in torch.arange(start + 1, len(slots) + 1).split(
                _MAX_TEMPORARY_NUMEL // (numel_per_key * len(slots)) + 1
            ):
                yield slice(first, first + len(counts)), counts[:, None], slots[: counts[-1]]
                first += len(counts)


@dataclass(frozen=True)
class TorchMlaBackend:
    block_size: int
    topk_slots: torch.Tensor | None = None

    def build(self, spans: Sequence[QuerySpan]) -> TorchMlaMetadata:
        span_slots, first = [], 0
        for span in spans:
            slots = torch.tensor(span.block_table)[:, None] * self.block_size + torch.arange(self.block_size)
            span_slots.append((first, span.start, slots.flatten()[: span.start + span.length]))
            first += span.length
        return TorchMlaMetadata(self, span_slots, self.topk_slots)

    def attend_latents(
        self,
        q_absorbed: torch.Tensor,
        q_rotary: torch.Tensor,
        cos_sin: torch.Tensor,
        positions: torch.Tensor,
        layer: LayerCache[TorchMlaMetadata],
        scale: float,
    ) -> None:
        metadata = layer.metadata
        q = (
            torch.cat([q_absorbed.float(), apply_interleaved_rope(q_rotary, cos_sin[positions, None])], 2)
            * scale
        )
        for rows, counts, slots in metadata.iter_chunks(
            q.shape[1] if metadata.topk_slots is None else sum(q.shape[1:])
        ):
            if metadata.topk_slots is not None and len(slots) > metadata.topk_slots.shape[1]:
                selected = metadata.topk_slots[rows]
                slots = selected.where(torch.arange(selected.shape[1]) < counts, selected[:, :1])
            keys = read_cache_rows(layer.cache, slots)
            masked = torch.arange(slots.shape[-1]) >= counts
            weights = (q[rows] @ keys.mT).masked_fill_(masked[:, None], -torch.inf).softmax(2)
            q_absorbed[rows] = weights @ keys[..., : q_absorbed.shape[2]]


def create_mla_metadata_builder(
    cache: torch.Tensor, heads: int, rank: int, top_k: int | None, dtype: torch.dtype, max_tokens: int
) -> MlaBackend:
    """Select the back end. With `top_k`, tokens attend only to the metadata's `topk_slots`."""
    topk_slots = cache.new_zeros(max_tokens, top_k, dtype=torch.int32) if top_k else None
    if cache.is_cuda:
        return gpu.TritonMlaBackend(cache, heads, rank, topk_slots, dtype)
    return TorchMlaBackend(cache.shape[1], topk_slots)


def store_latents(
    x: torch.Tensor,
    q_norm: NormWeight | None,
    kv_norm: NormWeight,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[object],
) -> torch.Tensor:
    """Split `x` as [query latent | latent | rotary key], cache the last two, return the normalized first."""
    if x.is_cuda:
        return triton_cache.store_latents(x, q_norm, kv_norm, cos_sin, positions, layer)
    q, latent, key = x.tensor_split([-layer.cache.shape[2], -cos_sin.shape[1]], 1)
    latent = torch.rms_norm(latent, kv_norm.weight.shape, kv_norm.weight, kv_norm.eps)
    write_cache_rows(layer, torch.cat([latent, apply_interleaved_rope(key, cos_sin[positions])], 1))
    return torch.rms_norm(q, q_norm.weight.shape, q_norm.weight, q_norm.eps) if q_norm else q


def mla_attention(
    q: torch.Tensor,
    kv_b: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    layer: LayerCache[MlaMetadata],
    scale: float,
) -> torch.Tensor:
    """Map `q` [tokens, heads, non-rotary | rotary before RoPE] to [tokens, heads * value].

    `kv_b` is [heads, key | value, latent].
    """
    nope_dim = q.shape[2] - cos_sin.shape[1]
    q_absorbed = _matmul_per_head(q[..., :nope_dim], kv_b[:, :nope_dim])
    layer.metadata.backend.attend_latents(q_absorbed, q[..., nope_dim:], cos_sin, positions, layer, scale)
    return _matmul_per_head(q_absorbed, kv_b[:, nope_dim:].mT).flatten(1)


def apply_interleaved_rope(x: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Rotate the first `cos_sin.shape[-1]` channels of `x`, in float32."""
    cos, sin = cos_sin.chunk(2, -1)
    rotary, unrotated = x.float().tensor_split([cos_sin.shape[-1]], -1)
    even, odd = rotary[..., ::2], rotary[..., 1::2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([rotated.flatten(-2), unrotated], -1)


def read_cache_rows(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    return cache[slots // cache.shape[1], slots % cache.shape[1]].float()


def write_cache_rows(layer: LayerCache[object], rows: torch.Tensor) -> None:
    cache, slots = layer.cache, layer.slot_mapping
    rows = rows.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8_DTYPE else rows
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows.to(cache.dtype)


def _matmul_per_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Multiply [tokens, heads, in] by [heads, in, out]. cuBLAS accepts these strides without a copy."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
