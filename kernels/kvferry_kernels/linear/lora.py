"""LoRA updates to a linear layer's output, with a separate adapter per token."""

import torch

from kvferry_kernels.linear import triton_lora as gpu
from kvferry_kernels.linear.lora_weights import LoraLayerWeights


def add_lora(x: torch.Tensor, lora: LoraLayerWeights, y: torch.Tensor) -> None:
    """Add B(A(x)) to `y`, the output of the base weight, for each token that has an adapter."""
    assert lora.mapping.slots is not None
    slots = lora.mapping.slots[: len(x)]
    if x.is_cuda:
        return gpu.add_lora(x, lora, slots, y)
    for slot in set(slots.tolist()) - {-1}:
        rows = (slots == slot).nonzero()[:, 0]
        low_rank = (x[rows] @ lora.lora_a[slot].T).chunk(len(lora.output_sizes), 1)
        lora_bs = lora.lora_b[slot].split(list(lora.output_sizes))
        y.index_add_(
            0,
            rows,
            torch.cat([projected @ lora_b.T for projected, lora_b in zip(low_rank, lora_bs, strict=True)], 1),
        )
