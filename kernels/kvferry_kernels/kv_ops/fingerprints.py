"""The fingerprints that measure the similarity of cached tokens, and the result of anchor matching.

A token's fingerprint is its normalized values in two layers. Layer 0 of an anchor has no offsets, so it
stores the fingerprints of the anchor's segment. The cache is [block, layer, key or value, head, token,
channel].
"""

import math
from typing import NamedTuple

import torch
from torch.nn import functional

from kvferry_kernels.math_utils import ceil_div

MAX_ANCHORS = 32  # per pool
NUM_NEIGHBORS = 8  # anchors that one token interpolates between
MIN_DISTANCE = 0.01  # Smaller distances are rounding error.


class AnchorMatchOutput(NamedTuple):
    """Columns beyond a query's anchor count are undefined."""

    source_slots: torch.Tensor  # int32 [row, neighbour]
    weights: torch.Tensor
    distances: torch.Tensor  # [query, anchor]: mean token distance; the last column is to the nearest anchor
    anchor_weights: torch.Tensor  # [query, anchor]: summed weight

    @classmethod
    def empty(cls, rows: int, queries: int, device: torch.device) -> "AnchorMatchOutput":
        shapes = (rows, NUM_NEIGHBORS), (queries, MAX_ANCHORS + 1), (queries, MAX_ANCHORS)
        float_outputs = (torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes)
        return cls(torch.empty(shapes[0], dtype=torch.int32, device=device), *float_outputs)


def get_fingerprint_layers(cache: torch.Tensor) -> tuple[int, int]:
    return cache.shape[1] // 4, cache.shape[1] // 2


def compute_fingerprints(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Return one unit vector per slot, with as many elements as one layer's keys and values."""
    blocks, offsets = slots // cache.shape[4], slots % cache.shape[4]
    values = torch.stack([cache[blocks, layer, 1, :, offsets] for layer in get_fingerprint_layers(cache)], 1)
    return functional.normalize(values.flatten(2).float(), dim=-1).flatten(1).div_(math.sqrt(2))


def write_fingerprints(cache: torch.Tensor, blocks: torch.Tensor, slots: torch.Tensor) -> None:
    """Store the fingerprints of `slots` in layer 0 of the anchor in `blocks`."""
    block_size = cache.shape[4]
    padded = functional.pad(compute_fingerprints(cache, slots), (0, 0, 0, -len(slots) % block_size)).to(
        cache.dtype
    )
    cache[blocks[: len(padded) // block_size], 0] = padded.view(-1, *cache.shape[2:])


def read_fingerprints(cache: torch.Tensor, blocks: torch.Tensor, count: int) -> torch.Tensor:
    """Return the first `count` fingerprints of the anchor in `blocks`."""
    used = blocks[: ceil_div(count, cache.shape[4])]
    return cache[used, 0].view(len(used) * cache.shape[4], -1)[:count]
