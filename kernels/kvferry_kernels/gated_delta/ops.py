"""The gated delta rule (Yang, Kautz and Hatamizadeh), for any mix of prefill and decode.

Queries, keys and values go through a short causal convolution and SiLU, and queries and keys are
L2-normalized. Each value head has a state matrix S, and for each token:

    S = decay * S;  S += beta * (v - S k) k^T;  result = S q / sqrt(key_dim)

The result is normalized and gated by SiLU(z). `common` describes the layout of the state.
"""

from typing import Any, Protocol

import torch

from kvferry_kernels.attention.ops import AttentionMetadataBuilder
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.gated_delta.common import GatedDeltaShape, GatedDeltaWeights
from kvferry_kernels.gated_delta.torch_backend import TorchDeltaBackend
from kvferry_kernels.gated_delta.triton_backend import TritonDeltaBackend

__all__ = ["GatedDeltaShape", "GatedDeltaWeights", "gated_delta_rule", "create_delta_metadata_builder"]


class GatedDeltaBackend(AttentionMetadataBuilder, Protocol):
    def forward(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        weights: GatedDeltaWeights,
        shape: GatedDeltaShape,
        layer: LayerCache[Any],
    ) -> torch.Tensor: ...


class GatedDeltaMetadata(Protocol):
    @property
    def backend(self) -> GatedDeltaBackend: ...


def create_delta_metadata_builder(
    cache: torch.Tensor, shape: GatedDeltaShape, dtype: torch.dtype, block_size: int, max_tokens: int
) -> GatedDeltaBackend:
    """Select the back end for one layer's `cache` [block, key head, word] and activations of `dtype`."""
    if cache.is_cuda:
        return TritonDeltaBackend(cache.device, dtype, block_size, max_tokens)
    return TorchDeltaBackend(block_size, shape.taps)


def gated_delta_rule(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    weights: GatedDeltaWeights,
    shape: GatedDeltaShape,
    layer: LayerCache[GatedDeltaMetadata],
) -> torch.Tensor:
    """Update the states in the cache, and return the outputs [tokens, value heads * value_dim].

    A row of `qkvz` is [queries | keys | values | z]. A row of `ba` is [b | a], each with one element per
    value head: beta is sigmoid(b), and the decay is exp(-exp(a_log) * softplus(a + dt_bias)).
    """
    return layer.metadata.backend.forward(qkvz, ba, weights, shape, layer)
