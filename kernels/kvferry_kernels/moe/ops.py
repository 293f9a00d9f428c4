"""A mixture-of-experts layer: each token goes through the gated MLPs that a router selects for it."""

import torch
from torch.nn import functional

from kvferry_kernels.linear.ops import act_and_mul, linear, rms_norm
from kvferry_kernels.linear.weights import LinearWeight, NormWeight
from kvferry_kernels.moe import triton_backend as gpu
from kvferry_kernels.moe.routing import MoeWeights, select_experts


def fused_moe(
    x: torch.Tensor,
    norm: NormWeight,
    experts: MoeWeights,
    out: torch.Tensor,
    slots: torch.Tensor | None = None,
) -> None:
    """Add the local and shared experts' outputs for the normalized `x` to `out`, which may be `x`.

    A token whose entry in `slots` is negative is padding, for which a GPU reads no expert.
    """
    if x.is_cuda:
        return gpu.fused_moe(x, norm, experts, out, slots)
    normed = rms_norm(x, norm)
    logits = functional.linear(normed.float(), experts.router.float())
    expert_ids, weights = select_experts(logits[:, : experts.num_experts], experts.bias, experts.routing)
    total = torch.zeros_like(x, dtype=torch.float32)
    if experts.shared:
        total += _run_expert(normed, *experts.shared) * (
            logits[:, -1:].sigmoid() if experts.shared_is_gated else 1
        )
    for expert in expert_ids.unique().tolist():
        if expert in experts.local_experts:
            tokens, ranks = (expert_ids == expert).nonzero(as_tuple=True)
            y = _run_expert(normed[tokens], *experts.get_expert(expert))
            total.index_add_(0, tokens, y * weights[tokens, ranks, None])
    out += total


def _run_expert(x: torch.Tensor, gate_up: LinearWeight, down: LinearWeight) -> torch.Tensor:
    return linear(act_and_mul(linear(x, gate_up)), down)
