"""The LoRA weights of one linear layer, which may fuse several projections."""

from dataclasses import dataclass

import torch

MAX_FUSED_PROJECTIONS = 3


@dataclass(slots=True)
class LoraMapping:
    """Maps each token to its adapter slot. All layers of a model share one instance."""

    slots: torch.Tensor | None = None  # int32, -1 for no adapter; None if no token has one


@dataclass(frozen=True, slots=True)
class LoraLayerWeights:
    """Weights are zero-padded where an adapter has a lower rank or does not target a projection."""

    lora_a: torch.Tensor  # [slot, projection * rank, in]
    lora_b: torch.Tensor  # [slot, out, rank], multiplied by the adapter's scale
    output_sizes: tuple[int, ...]  # per projection; the sum is `out`
    mapping: LoraMapping

    @property
    def is_active(self) -> bool:
        return self.mapping.slots is not None
