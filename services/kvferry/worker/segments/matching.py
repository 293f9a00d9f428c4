"""Matches segments against their slots' anchors, and decides whether the estimate is reliable."""

import math
from typing import NamedTuple

import numpy as np

from kvferry.core.segments import Anchor, Reuse, SegmentFallbackReason
from kvferry.device.runtime import copy_to_device
from kvferry.worker.long_context.staging_cache import IntArray
from kvferry.worker.segments.anchors import MAX_ANCHORS_PER_POOL
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry_kernels.kv_ops import anchor_match as kernels
from kvferry_kernels.kv_ops.fingerprints import AnchorMatchOutput

MIN_ANCHORS = 2
_ENTROPY_TEMPERATURE = 0.02
# Within this fraction of the maximum distance, all near anchors are equivalent and entropy is ignored.
_NEAR_DISTANCE_RATIO = 0.25
ResidentAnchors = list[tuple[Anchor, list[int]]]  # Each anchor with its block ids.


class AnchorQuery(NamedTuple):
    slots: IntArray  # The KV cache slots of the segment's base.
    num_gap_tokens: int  # The length of the fixed text after the segment.
    anchors: ResidentAnchors


def match_segments(runs: SegmentRunCache, queries: list[AnchorQuery]) -> AnchorMatchOutput:
    """Run the matching kernel. The result has a row for each token of each segment and its gap."""
    width = 1 + max(len(blocks) for query in queries for _, blocks in query.anchors)
    max_anchors = max(len(query.anchors) for query in queries)
    num_rows = sum(len(query.slots) + query.num_gap_tokens for query in queries)
    packed, row = np.zeros(len(queries) * (4 + max_anchors * width) + num_rows, np.int32), 0
    split_offsets = 4 * len(queries), len(packed) - num_rows
    extents, anchors, slots = np.split(packed, split_offsets)
    for query, extent, pool in zip(
        queries, extents.reshape(-1, 4), anchors.reshape(-1, max_anchors, width), strict=True
    ):
        extent[:] = row, len(query.slots), query.num_gap_tokens, len(query.anchors)
        pool[: len(query.anchors)] = [
            [anchor.segment_tokens, *blocks, *[0] * (width - 1 - len(blocks))]
            for anchor, blocks in query.anchors
        ]
        slots[row : row + len(query.slots)] = query.slots
        row += len(query.slots) + query.num_gap_tokens
    tables = copy_to_device(packed, runs.device).tensor_split(split_offsets)
    max_segment_tokens = max(len(query.slots) for query in queries)
    return kernels.match_anchors(
        runs.cache,
        tables[2],
        tables[0].view(-1, 4),
        tables[1].view(-1, max_anchors, width),
        max_segment_tokens,
    )


def compute_entropy(distances: list[float]) -> float:
    """Return the normalized entropy of softmin(`distances`): 0 if one dominates, and 1 if all are equal."""
    min_distance = min(distances)
    weights = [math.exp((min_distance - distance) / _ENTROPY_TEMPERATURE) for distance in distances]
    total = sum(weights)
    return -sum(w / total * math.log(w / total) for w in weights if w) / math.log(len(weights))


def get_fallback_reason(
    reuse: Reuse, distance: float, entropy: float, num_anchors: int
) -> SegmentFallbackReason | None:
    """Return the threshold that the match fails, or None.

    Entropy alone would accept a segment that is far from every anchor but slightly nearer to one. The
    distance threshold is lower for a small `num_anchors`, because a mean of few offsets is noisy.
    """
    max_distance = reuse.max_distance * math.sqrt(num_anchors / MAX_ANCHORS_PER_POOL)
    if not distance <= max_distance:
        return "distance"
    return (
        "entropy" if entropy > reuse.max_entropy and distance > _NEAR_DISTANCE_RATIO * max_distance else None
    )
