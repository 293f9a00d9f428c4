"""Nearest-neighbour search from each token of a segment into a few anchors, with interpolation weights.

A distance is one minus the cosine of two fingerprints, so it is independent of segment length and model size.
Weights are inversely proportional to the squared distance, so an outlier token gets nearly uniform weights.
"""

import torch

from kvferry_kernels.kv_ops import triton_anchor_match as gpu
from kvferry_kernels.kv_ops.fingerprints import (
    MIN_DISTANCE,
    NUM_NEIGHBORS,
    AnchorMatchOutput,
    compute_fingerprints,
    read_fingerprints,
)


def match_anchors(
    cache: torch.Tensor, slots: torch.Tensor, queries: torch.Tensor, anchors: torch.Tensor, max_length: int
) -> AnchorMatchOutput:
    """Match each row of `queries`, which is (first row, token count, gap length, anchor count).

    A query is a segment of at most `max_length` tokens, and its gap is the fixed text that follows it.
    `slots` has each row's base slot. `anchors[query, i]` is (the anchor's segment length, *block ids).
    """
    if cache.is_cuda:
        return gpu.match_anchors(cache, slots, queries, anchors, max_length)
    block_size = cache.shape[4]
    result = AnchorMatchOutput(
        *map(torch.zeros_like, AnchorMatchOutput.empty(len(slots), len(queries), cache.device))
    )
    for index, (first, num_tokens, gap, num_anchors) in enumerate(queries.tolist()):
        query_fingerprints = compute_fingerprints(cache, slots[first : first + num_tokens]).to(cache.dtype)
        lengths, blocks = anchors[index, :num_anchors, 0], anchors[index, :num_anchors, 1:]
        best = [
            (query_fingerprints @ read_fingerprints(cache, *index_pair).T).max(1)
            for index_pair in zip(blocks, lengths.tolist(), strict=True)
        ]
        cosines, positions = (torch.stack(column, 1) for column in zip(*best, strict=True))
        means = cosines.float().mean(0)
        result.distances[index, :num_anchors] = 1 - means
        result.distances[index, -1] = 1 - cosines.amax(1).float().mean()
        # A gap has the same text in every anchor, so its tokens use the segment's mean cosines.
        cosines = torch.cat([cosines, means.expand(gap, -1)])
        positions = torch.cat([positions, lengths + torch.arange(gap)[:, None]])

        nearest, anchor_indices = cosines.topk(min(NUM_NEIGHBORS, num_anchors), dim=1)
        weights, positions = (
            (1 + MIN_DISTANCE - nearest).clamp_(MIN_DISTANCE).pow_(-2),
            positions.gather(1, anchor_indices),
        )
        weights /= weights.sum(1, keepdim=True)
        index_pair = slice(first, first + num_tokens + gap), slice(anchor_indices.shape[1])
        result.source_slots[index_pair], result.weights[index_pair] = (
            blocks[anchor_indices, positions // block_size] * block_size + positions % block_size,
            weights,
        )
        result.anchor_weights[index].index_add_(0, anchor_indices.flatten(), weights.flatten())
    return result
