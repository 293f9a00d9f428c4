"""Addition of weighted offsets to cached KV, with the keys rotated to new positions."""

import torch

from kvferry_kernels.kv_ops import triton_blend as gpu

_CHUNK_TOKENS = 128


def blend_and_rotate_kv(
    cache: torch.Tensor,
    moves: torch.Tensor,
    frequencies: torch.Tensor,
    sources: torch.Tensor,
    weights: torch.Tensor,
) -> None:
    """For each move (target slot, base slot, shift), write base + sum(`weights` * `sources`) to the target.

    `sources` and `weights` are aligned with `moves` at their last row, and may have more or fewer rows. A
    source of weight 0 is not read. Layer 0 does not depend on context, so it gets only the base. Keys are
    then rotated by shift * `frequencies` (one per channel pair). Only its own move may read a
    target. `cache` is [block, layer, key or value, head, token, channel].
    """
    if cache.is_cuda:
        return gpu.blend_and_rotate_kv(cache, moves, frequencies, sources, weights)
    block_size, padding = cache.shape[4], (0, 0, len(moves) - len(sources), 0)
    by_slot = cache.movedim(4, 1)  # [block, token, layer, key or value, head, channel]
    tables = moves, torch.nn.functional.pad(sources, padding), torch.nn.functional.pad(weights, padding)
    for chunk_moves, slots, chunk_weights in zip(
        *(table.split(_CHUNK_TOKENS) for table in tables), strict=True
    ):
        targets, bases, shifts = chunk_moves.T
        total = by_slot[bases // block_size, bases % block_size].float()
        for slot, weight in zip(slots.T, chunk_weights.T, strict=True):
            rows = weight.nonzero()[:, 0]
            kv = by_slot[slot[rows] // block_size, slot[rows] % block_size, 1:]
            total[:, 1:].index_add_(0, rows, kv * weight[rows, None, None, None, None])
        angles = torch.outer(shifts.float(), frequencies)[:, None, None]
        cos, sin, (low, high) = angles.cos(), angles.sin(), total[:, :, 0].chunk(2, dim=-1)
        total[:, :, 0] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        by_slot[targets // block_size, targets % block_size] = total.to(cache.dtype)
