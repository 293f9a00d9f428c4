"""The kernels that select each token's experts and list each expert's pairs (see `linear.expert_indices`)."""

import torch
import triton
import triton.language as tl

from kvferry_kernels.linear.expert_indices import ExpertAssignments, TopKOutput
from kvferry_kernels.moe.routing import MoeWeights
from kvferry_kernels.triton_utils.launch import get_pdl_kwargs, pdl_launch_and_wait

_INT32_MIN = tl.constexpr(-(2**31))


def select_experts(
    logits: torch.Tensor, experts: MoeWeights, slots: torch.Tensor | None = None
) -> TopKOutput:
    routing, num_tokens = experts.routing, len(logits)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    topk = TopKOutput(
        logits.new_empty(num_tokens, routing.top_k, dtype=torch.int32),
        logits.new_empty(num_tokens, routing.top_k),
        logits.new_empty(num_tokens) if experts.shared_is_gated else None,
    )
    group_size = experts.num_experts // groups
    select_experts_kernel[(num_tokens,)](
        logits, experts.bias, slots, *topk, float(routing.scale), experts.local_experts.start,
        experts.local_experts.stop, logits.shape[1], groups, group_size, triton.next_power_of_2(groups),
        triton.next_power_of_2(group_size), routing.top_groups, routing.top_k, routing.sigmoid,
        routing.normalize, num_warps=1, **get_pdl_kwargs(),
    )  # fmt: skip
    return topk


def group_tokens_by_expert(
    expert_ids: torch.Tensor, num_local_experts: int, num_experts: int
) -> ExpertAssignments:
    num_tokens, top_k = expert_ids.shape
    assignments = ExpertAssignments(
        expert_ids.new_empty(num_local_experts, num_tokens),
        expert_ids.new_empty(num_local_experts),
        top_k,
        num_tokens * top_k // num_experts,
    )
    padded_top_k = triton.next_power_of_2(top_k)
    group_tokens_by_expert_kernel[(num_local_experts,)](
        expert_ids,
        assignments.pairs,
        assignments.counts,
        num_tokens,
        top_k,
        padded_top_k,
        max(4096 // padded_top_k, 1),
        **get_pdl_kwargs(),
    )
    return assignments


@triton.jit
def select_experts_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    expert_ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    SCALE: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    END_EXPERT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    lanes = tl.arange(0, PADDED_GROUPS * PADDED_GROUP_SIZE)
    experts = lanes // PADDED_GROUP_SIZE * GROUP_SIZE + lanes % PADDED_GROUP_SIZE
    valid = (lanes // PADDED_GROUP_SIZE < GROUPS) & (lanes % PADDED_GROUP_SIZE < GROUP_SIZE)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + experts, valid, 0.0)
    stop = END_EXPERT if slots_ptr is None else tl.where(tl.load(slots_ptr + token) < 0, 0, END_EXPERT)
    pdl_launch_and_wait(USE_PDL)

    logits = tl.load(logits_ptr + token * WIDTH + experts, valid, 0.0)
    logits = tl.where(tl.abs(logits) < 1e30, logits, 0.0)  # A padding token's logits may be NaN or infinite.
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        logits = tl.where(valid, logits, -1e30)
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    biased_scores = tl.where(valid, scores + bias, -1e30)
    if GROUPS > 1:
        biased_scores = _mask_groups(
            biased_scores.reshape(PADDED_GROUPS, PADDED_GROUP_SIZE), TOP_GROUPS
        ).reshape(lanes.shape)
    # Convert to order-preserving integers, whose maximum a warp finds in one instruction.
    keys = biased_scores.to(tl.int32, bitcast=True)
    keys ^= (keys >> 31) & 0x7FFFFFFF
    ranks = tl.full(lanes.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, lanes.shape[0]))
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, _INT32_MIN, keys)

    selected = ranks < TOP_K
    if NORMALIZE:
        scores /= tl.sum(tl.where(selected, scores, 0.0)) + 1e-20
    is_local = (experts >= FIRST_EXPERT) & (experts < stop)
    tl.store(expert_ids_ptr + token * TOP_K + ranks, tl.where(is_local, experts - FIRST_EXPERT, -1), selected)
    tl.store(weights_ptr + token * TOP_K + ranks, scores * SCALE, selected)
    if shared_ptr is not None:
        tl.store(shared_ptr + token, tl.sigmoid(tl.load(logits_ptr + token * WIDTH + WIDTH - 1)))


@triton.jit
def _mask_groups(biased_scores: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    groups, offsets = tl.arange(0, biased_scores.shape[0]), tl.arange(0, biased_scores.shape[1])
    best, best_index = tl.max(biased_scores, 1, return_indices=True)
    group_scores = best + tl.max(tl.where(offsets[None, :] == best_index[:, None], -1e30, biased_scores), 1)
    ties = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
    num_better = tl.sum(((group_scores[None, :] > group_scores[:, None]) | ties).to(tl.int32), 1)
    return tl.where(num_better[:, None] < TOP_GROUPS, biased_scores, -1e30)


@triton.jit(do_not_specialize=["num_tokens"])
def group_tokens_by_expert_kernel(
    expert_ids_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert, ranks = tl.program_id(0), tl.arange(0, PADDED_TOP_K)[None, :]
    pdl_launch_and_wait(USE_PDL)
    count = 0
    for start in range(0, num_tokens, CHUNK):
        tokens = start + tl.arange(0, CHUNK)[:, None]
        pairs = tokens * TOP_K + ranks
        expert_ids = tl.load(expert_ids_ptr + pairs, (tokens < num_tokens) & (ranks < TOP_K), -1)
        pair = tl.max(tl.where(expert_ids == expert, pairs, -1), 1)  # A token selects an expert at most once.
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs_ptr + expert * num_tokens + count + tl.cumsum(found) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts_ptr + expert, count)
