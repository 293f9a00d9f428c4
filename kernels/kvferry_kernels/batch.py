"""The inputs of one forward pass, which are built once per step and shared by the layers."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class LayerCache[MetadataT]:
    """One layer's cache and step metadata. Each operation declares the metadata type that it requires."""

    cache: torch.Tensor  # [block, ...]; for keys and values, [block, key or value, head, token, channel]
    slot_mapping: torch.Tensor  # [tokens]: block * block_size + offset of each new token; -1 for padding
    metadata: MetadataT  # from the metadata builder of the layer's cache group


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    positions: torch.Tensor  # [tokens]
    layers: list[LayerCache[Any]]  # The metadata type differs between the layers of a hybrid model.
