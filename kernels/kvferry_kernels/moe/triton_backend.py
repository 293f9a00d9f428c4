"""The GPU mixture-of-experts layer, whose launches depend only on the token count."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear import triton_grouped_matmul, triton_matvec
from kvferry_kernels.linear.tensors import LinearTensors, NormWeight
from kvferry_kernels.linear.triton_activation import act_norm_quantize
from kvferry_kernels.linear.triton_backend import gated_mlp
from kvferry_kernels.linear.triton_matvec import load_shared_expert_output
from kvferry_kernels.moe.routing import MoeWeights
from kvferry_kernels.moe.triton_routing import group_tokens_by_expert, select_experts
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait

_TILE_SIZE = 1024


def fused_moe(
    x: torch.Tensor,
    norm: NormWeight,
    experts: MoeWeights,
    out: torch.Tensor,
    slots: torch.Tensor | None = None,
) -> None:
    num_tokens, num_pairs = len(x), len(x) * experts.routing.top_k
    logits = x.new_empty(num_tokens, len(experts.router), dtype=torch.float32)
    intermediate = x.new_empty(num_pairs, experts.down.shape[1])
    # A few tokens rarely share an expert, so each reads its own experts and no grouping is needed.
    use_matvec = num_tokens == 1 or (num_tokens <= 8 and 4 * num_pairs <= experts.num_experts)
    router, normed = LinearTensors(experts.router), None
    if use_matvec or (num_tokens <= 32 and triton_matvec.is_faster_than_matmul(num_tokens, router)):
        triton_matvec.launch_matvec(x, router, norm, None, logits)
    else:
        normed, _ = act_norm_quantize(x, norm)
        triton_grouped_matmul.launch_grouped_matmul(normed, None, router, None, logits)
    topk = select_experts(logits, experts, slots)
    shared = gated_mlp(x, norm, *experts.shared, None) if experts.shared else None
    if use_matvec:
        triton_matvec.launch_matvec(x, experts.gate_up, norm, "silu", intermediate, False, topk)
        triton_matvec.launch_matvec(intermediate, experts.down, None, None, out, True, topk, shared)
        return
    assignments = group_tokens_by_expert(topk.expert_ids, len(experts.local_experts), experts.num_experts)
    results = x.new_empty(num_pairs, x.shape[1])
    quantize = experts.gate_up.quantizes_input
    inputs = (
        act_norm_quantize(x, norm, quantize=quantize)
        if normed is None
        else act_norm_quantize(normed, quantize=quantize)
    )
    triton_grouped_matmul.launch_grouped_matmul(
        *inputs, experts.gate_up, "silu", intermediate, False, assignments
    )
    gated = act_norm_quantize(intermediate, quantize=experts.down.quantizes_input)
    triton_grouped_matmul.launch_grouped_matmul(*gated, experts.down, None, results, False, assignments)
    moe_sum_kernel[(num_tokens, triton.cdiv(x.shape[1], _TILE_SIZE))](
        results, *topk, shared, out, x.shape[1], experts.routing.top_k, _TILE_SIZE, **get_pdl_kwargs()
    )


@triton.jit
def moe_sum_kernel(
    results_ptr: tl.tensor,
    expert_ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sum the experts' outputs in a fixed order, so a token's result does not depend on the batch."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    mask, out_ptrs = channels < WIDTH, out_ptr + token * WIDTH + channels
    pdl_launch_and_wait(USE_PDL)
    total = tl.load(out_ptrs, mask, 0.0).to(tl.float32)
    if shared_ptr is not None:
        total += load_shared_expert_output(shared_ptr, shared_weights_ptr, token, channels, WIDTH)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        is_local = tl.broadcast_to(tl.load(expert_ids_ptr + pair), mask.shape) >= 0
        total += tl.load(results_ptr + pair * WIDTH + channels, mask & is_local, 0.0) * tl.load(
            weights_ptr + pair
        )
    tl.store(out_ptrs, total, mask)
