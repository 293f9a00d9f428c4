"""The device inputs of a forward pass, at fixed addresses so that CUDA graphs can read them."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import product
from typing import cast

import numpy as np
import torch

from kvferry.core.math_utils import ceil_div
from kvferry.device.runtime import to_pinned_tensor
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.scheduler.output import ScheduledRequest
from kvferry_kernels.attention.ops import CudaGraphMetadataBuilder
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import ForwardBatch, LayerCache

type AttentionMetadataList = Sequence[object]  # One entry for each metadata builder.


class InputBuffers:
    """Owns the attention metadata builders, and one int32 buffer with these sections:

    [previous step's samples | token ids | buffer index of each token id | positions | each group's slots]
    """

    def __init__(
        self, layout: KVCacheLayout, kv_caches: list[torch.Tensor], dtype: torch.dtype, max_num_tokens: int
    ) -> None:
        self._layout = layout
        self._kv_caches = kv_caches
        self._device = kv_caches[0].device
        layer_keys = [
            (offset.group, spec) for offset, spec in zip(layout.layer_offsets, layout.specs, strict=True)
        ]
        self._builder_keys = list(dict.fromkeys(layer_keys))  # The KV cache group and spec of each builder.
        self._layer_builder_indices = [(key[0], self._builder_keys.index(key)) for key in layer_keys]
        self.metadata_builders = [
            spec.create_metadata_builder(
                kv_caches[layer_keys.index((group, spec))], dtype, max_num_tokens, layout.block_size
            )
            for group, spec in self._builder_keys
        ]
        self._token_ids_offset = _align_num_tokens(max_num_tokens)
        self._buffer = kv_caches[0].new_zeros(
            self._token_ids_offset * (4 + len(layout.groups)), dtype=torch.int32
        )

    def store_sampled_tokens(self, token_ids: torch.Tensor) -> None:
        """Make `token_ids` available to the next step before they have reached the host."""
        self._buffer[: len(token_ids)] = token_ids

    def upload(self, requests: list[ScheduledRequest], num_tokens: int) -> None:
        """Queue the copy of the inputs of `requests`. Padding up to `num_tokens` gets slot -1."""
        block_size = self._layout.block_size
        token_ids, positions = array("i"), array("i")
        slots = [array("i") for _ in self._layout.groups]
        pending_sample_indices = {}
        for request in requests:
            token_ids += request.token_ids
            if request.pending_sample_index is not None:
                pending_sample_indices[len(token_ids)] = request.pending_sample_index
                token_ids.append(0)
            token_ids.extend(request.draft_token_ids)
            span = range(request.start, request.end + len(request.draft_token_ids))
            positions.extend(span)
            for group_slots, table in zip(slots, request.block_ids, strict=True):
                group_slots.extend([table[p // block_size] * block_size + p % block_size for p in span])
        values = np.zeros((3 + len(slots), _align_num_tokens(num_tokens)), np.int32)
        values[1] = np.arange(self._token_ids_offset, self._token_ids_offset + values.shape[1])
        values[1, list(pending_sample_indices)] = list(pending_sample_indices.values())
        values[3:] = -1
        for row, section in zip([0, *range(2, len(values))], [token_ids, positions, *slots], strict=True):
            values[row, : len(token_ids)] = section
        self._get_sections(num_tokens).copy_(to_pinned_tensor(values, self._device), non_blocking=True)

    def build_attention_metadata(
        self, requests: list[ScheduledRequest], query_lengths: list[int]
    ) -> AttentionMetadataList:
        return [
            builder.build(
                [
                    QuerySpan(request.block_ids[group], request.start, length, len(request.draft_token_ids))
                    for request, length in zip(requests, query_lengths, strict=True)
                ]
            )
            for (group, _), builder in zip(self._builder_keys, self.metadata_builders, strict=True)
        ]

    def iter_capture_metadata(self, num_tokens: int) -> Iterator[AttentionMetadataList]:
        """Yield each combination of attention variants that a step of `num_tokens` can use.

        Builders with equal specs receive spans of equal lengths, so they always select the same variant.
        """
        variants = [
            cast(CudaGraphMetadataBuilder, builder).get_capture_metadata(num_tokens)
            for builder in self.metadata_builders
        ]
        specs = [spec for _, spec in self._builder_keys]
        num_variants = dict(zip(specs, map(len, variants), strict=True))
        for indices in product(*map(range, num_variants.values())):
            selected = dict(zip(num_variants, indices, strict=True))
            yield [each[selected[spec]] for spec, each in zip(specs, variants, strict=True)]

    def build_forward_batch(
        self, num_tokens: int, metadata: AttentionMetadataList
    ) -> tuple[torch.Tensor, ForwardBatch]:
        """Return the token ids and the batch of the last `upload`."""
        _, indices, positions, *slots = (section[:num_tokens] for section in self._get_sections(num_tokens))
        layers = [
            LayerCache(cache, slots[group], metadata[builder_index])
            for cache, (group, builder_index) in zip(
                self._kv_caches, self._layer_builder_indices, strict=True
            )
        ]
        return self._buffer.index_select(0, indices), ForwardBatch(positions, layers)

    def _get_sections(self, num_tokens: int) -> torch.Tensor:
        num_sections, start = 3 + len(self._layout.groups), self._token_ids_offset
        end = start + num_sections * _align_num_tokens(num_tokens)
        return self._buffer[start:end].view(num_sections, -1)


def _align_num_tokens(num_tokens: int) -> int:
    """Round up so that each section is 16-byte aligned, which the kernels are compiled for."""
    return ceil_div(num_tokens, 4) * 4
