"""The CPU back end for a TurboQuant cache, which dequantizes a step's blocks into a temporary cache."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvferry_kernels.attention.shared_prefix import DEFAULT_ATTENTION_OPTIONS, AttentionOptions, QuerySpan
from kvferry_kernels.attention.torch_backend import (
    TorchAttentionBackend,
    TorchAttentionMetadata,
    attend_kv_range,
)
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.kv_ops.turboquant import TurboQuantFormat
from kvferry_kernels.math_utils import ceil_div


class DequantAttentionMetadata(NamedTuple):
    backend: "DequantAttentionBackend"
    block_ids: torch.Tensor
    dequantized: TorchAttentionMetadata  # for a cache of only `block_ids`


class DequantAttentionBackend:
    def __init__(
        self,
        cache: torch.Tensor,
        kv_format: TurboQuantFormat,
        num_heads: int,
        dtype: torch.dtype,
        options: AttentionOptions = DEFAULT_ATTENTION_OPTIONS,
    ) -> None:
        _, _, kv_heads, self._block_size, _ = cache.shape
        self._format = kv_format
        self._inner_backend = TorchAttentionBackend(
            torch.empty(1, 2, kv_heads, self._block_size, kv_format.dim), num_heads, dtype, options
        )

    def build(self, spans: Sequence[QuerySpan]) -> DequantAttentionMetadata:
        block_indices: dict[int, int] = {}
        remapped_spans = []
        for span in spans:
            used = span.block_table[: ceil_div(span.start + span.length, self._block_size)]
            remapped_spans.append(
                span._replace(
                    block_table=array("i", [block_indices.setdefault(b, len(block_indices)) for b in used])
                )
            )
        # The id -1 marks a released block, which is never read.
        blocks = torch.tensor(list(block_indices)).clamp_(min=0)
        return DequantAttentionMetadata(self, blocks, self._inner_backend.build(remapped_spans))

    def forward(
        self, q: torch.Tensor, layer: LayerCache[DequantAttentionMetadata], scale: float
    ) -> torch.Tensor:
        cache = self._format.dequantize(layer.cache.index_select(0, layer.metadata.block_ids))
        dequantized_layer = LayerCache(cache, layer.slot_mapping, layer.metadata.dequantized)
        return self._format.apply_inverse_rotation(self._inner_backend.forward(q, dequantized_layer, scale))

    forward_range = staticmethod(attend_kv_range)
