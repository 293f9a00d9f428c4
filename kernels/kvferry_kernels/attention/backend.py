"""The interfaces of metadata builders and attention back ends."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from kvferry_kernels.attention.shared_prefix import KVRange, QuerySpan
from kvferry_kernels.batch import LayerCache


class AttentionMetadataBuilder(Protocol):
    def build(self, spans: Sequence[QuerySpan]) -> object:
        """Build one step's metadata, which all layers of a cache group share."""


class CudaGraphMetadataBuilder(AttentionMetadataBuilder, Protocol):
    """A builder whose metadata is a hashable kernel selection. All other inputs are in static buffers."""

    def get_capture_metadata(self, num_tokens: int) -> Sequence[object]:
        """Return every metadata value for a step of `num_tokens`. The kernels are no-ops until `build`."""


class AttentionMetadata(Protocol):
    @property
    def backend(self) -> "AttentionBackend":
        """The back end that built this metadata, and the only one that can read it."""


class AttentionBackend(AttentionMetadataBuilder, Protocol):
    """One implementation of paged attention, selected at load time for a cache group."""

    def build(self, spans: Sequence[QuerySpan]) -> AttentionMetadata: ...

    def forward(self, q: torch.Tensor, layer: LayerCache[Any], scale: float) -> torch.Tensor:
        """Implement `ops.paged_attention`. `layer.metadata` must come from this object's `build`."""

    def forward_range(
        self, q: torch.Tensor, cache: torch.Tensor, span: QuerySpan, kv_range: KVRange, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attend to `kv_range` only, and return the output and the natural log-sum-exp [tokens, heads].

        For a TurboQuant cache, the caller must apply the inverse rotation to the output.
        """
