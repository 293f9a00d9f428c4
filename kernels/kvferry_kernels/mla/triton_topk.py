"""Exact top-k selection over each token's scores, in two passes and with bounded memory.

The first pass finds a threshold that at least k scores exceed, and rarely many more. The second appends
those to a candidate list. Before the list could overflow, it is pruned to the top k, which raises the
threshold. The list stays in position order, which breaks ties and makes the result deterministic.
"""

import torch
import triton
import triton.language as tl

from kvferry_kernels.triton_utils import ragged
from kvferry_kernels.triton_utils.launch import get_num_sms, get_pdl_kwargs, pdl_launch_and_wait

_INT32_MIN = tl.constexpr(-(2**31))  # below every score


def allocate_candidates(top_k: int, device: torch.device) -> torch.Tensor:
    """Allocate the candidate lists, [program, score or position, candidate]."""
    capacity = 4 * triton.next_power_of_2(max(top_k, 16))
    return torch.empty(2 * get_num_sms(), 2, capacity, dtype=torch.int32, device=device)


def select_topk(
    layout: torch.Tensor,
    round_index: int,
    scores: torch.Tensor,
    candidates: torch.Tensor,
    selected: torch.Tensor,
    block_size: int,
) -> None:
    programs, _, capacity = candidates.shape
    topk_kernel[(min(programs, len(selected)),)](
        layout, scores, candidates, selected, round_index, selected.shape[1], capacity, block_size,
        num_warps=min(max(capacity // 512, 1), 16), **get_pdl_kwargs(),
    )  # fmt: skip


@triton.jit
def to_sortable_int(scores: tl.tensor) -> tl.tensor:
    """Map floats to integers of the same order, with -0.0 equal to 0.0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["round_index"])
def topk_kernel(
    layout_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    selected_ptr: tl.tensor,
    round_index: tl.tensor,
    TOP_K: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    bounds = layout_ptr + tl.load(layout_ptr + ragged.ROUNDS_OFFSET) + 2 * round_index
    candidates = candidates_ptr + tl.program_id(0) * 2 * CAPACITY
    ranks = tl.arange(0, CAPACITY // 4)
    pdl_launch_and_wait(USE_PDL)
    for token in range(tl.load(bounds) + tl.program_id(0), tl.load(bounds + 2), tl.num_programs(0)):
        entry = layout_ptr + tl.load(layout_ptr + ragged.TOKENS_OFFSET) + 3 * token
        length, positions = tl.load(entry), ranks
        if length > TOP_K:
            _collect_topk(
                scores_ptr + tl.multiple_of(tl.load(entry + 1), 16), length, candidates, TOP_K, CAPACITY
            )
            positions = tl.load(candidates + CAPACITY + ranks)
            tl.debug_barrier()
        mask = ranks < tl.minimum(length, TOP_K)
        pages = layout_ptr + tl.load(layout_ptr + ragged.PAGES_OFFSET) + tl.load(entry + 2)
        slots = tl.load(pages + positions // BLOCK_SIZE, mask) * BLOCK_SIZE + positions % BLOCK_SIZE
        tl.store(selected_ptr + token * TOP_K + ranks, slots, mask)


@triton.jit
def _collect_topk(
    row: tl.tensor, length: tl.tensor, candidates: tl.tensor, TOP_K: tl.constexpr, CAPACITY: tl.constexpr
) -> None:
    CHUNK: tl.constexpr = CAPACITY // 2
    offsets = tl.arange(0, CHUNK)
    maxima = tl.full((CHUNK,), _INT32_MIN, tl.int32)
    for start in tl.range(0, length, CHUNK, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, tl.load(row + start + offsets, start + offsets < length, _INT32_MIN))
    threshold, _ = _find_threshold(maxima, CHUNK, TOP_K, TOP_K + TOP_K // 8)
    num_candidates, threshold = tl.zeros((), tl.int32), tl.maximum(threshold, _INT32_MIN + 1) - 1
    next_scores = tl.load(row + offsets, offsets < length, _INT32_MIN)
    for start in range(0, length, CHUNK):
        scores, positions = next_scores, start + offsets
        next_scores = tl.load(row + positions + CHUNK, positions + CHUNK < length, _INT32_MIN)
        _append_candidates(candidates + num_candidates, scores, positions, scores > threshold, CAPACITY)
        num_candidates += tl.sum((scores > threshold).to(tl.int32))
        if (num_candidates > CAPACITY - CHUNK) | (start + CHUNK >= length):
            threshold = _prune_candidates(candidates, num_candidates, TOP_K, CAPACITY)
            num_candidates = tl.full((), TOP_K, tl.int32)


@triton.jit
def _prune_candidates(
    candidates: tl.tensor, num_candidates: tl.tensor, TOP_K: tl.constexpr, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Keep the top `TOP_K` candidates, and return a threshold that none of them is below."""
    offsets = tl.arange(0, CAPACITY)
    tl.debug_barrier()
    scores = tl.where(offsets < num_candidates, tl.load(candidates + offsets), _INT32_MIN)
    positions = tl.load(candidates + CAPACITY + offsets)
    threshold, num_passing = _find_threshold(scores, num_candidates, TOP_K, TOP_K)
    kept = (scores >= threshold) & (offsets < num_candidates)
    if num_passing > TOP_K:
        ties = (scores == threshold).to(tl.int32)
        kept &= (scores > threshold) | (tl.cumsum(ties) <= tl.sum(ties) - (num_passing - TOP_K))
    tl.debug_barrier()
    _append_candidates(candidates, scores, positions, kept, CAPACITY)
    tl.debug_barrier()
    return threshold


@triton.jit
def _find_threshold(
    scores: tl.tensor, num_candidates: tl.tensor, MIN_COUNT: tl.constexpr, MAX_COUNT: tl.constexpr
) -> tl.tuple:
    """Return a threshold, and the number of scores that reach it: from `MIN_COUNT` to `MAX_COUNT`, plus ties.

    The search fixes two bits per iteration, starting at the sign. Two counts are packed into one word.
    """
    threshold, bit = tl.full((), _INT32_MIN, tl.int32), tl.full((), 30, tl.int32)
    num_passing = tl.zeros((), tl.int32) + num_candidates
    while (num_passing > MAX_COUNT) & (bit >= 0):
        trials = threshold ^ (1 << bit), threshold ^ (2 << bit), threshold ^ (3 << bit)
        passed = (scores >= trials[0]).to(tl.int32) + ((scores >= trials[1]).to(tl.int32) << 16)
        lower, upper = tl.reduce((passed, (scores >= trials[2]).to(tl.int32)), 0, _add_pairs)
        counts = lower & 0xFFFF, lower >> 16, upper
        for i in tl.static_range(3):
            threshold = tl.where(counts[i] >= MIN_COUNT, trials[i], threshold)
            num_passing = tl.where(counts[i] >= MIN_COUNT, counts[i], num_passing)
        bit -= 2
    return threshold, num_passing


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def _append_candidates(
    ptrs: tl.tensor, scores: tl.tensor, positions: tl.tensor, kept: tl.tensor, CAPACITY: tl.constexpr
) -> None:
    ptrs += tl.cumsum(kept.to(tl.int32)) - 1
    tl.store(ptrs, scores, kept)
    tl.store(ptrs + CAPACITY, positions, kept)
