import pytest
import torch

from kvferry_kernels.kv_ops import triton_anchor_match as gpu
from kvferry_kernels.kv_ops.anchor_match import match_anchors
from kvferry_kernels.kv_ops.fingerprints import AnchorMatchOutput, write_fingerprints

BLOCK, WIDTH = 16, 20
QUERIES = [[0, 135, 125, 3], [260, 1, 0, 2], [261, 9, 3, 11]]


def make_case(heads, dim, dtype):
    """Fill anchors with noisy copies of their query's tokens, so the nearest is unambiguous in any dtype."""
    cache = torch.randn(400, 4, 2, heads, BLOCK, dim).to(dtype)
    slots, free_blocks = torch.randperm(20 * BLOCK)[:273].int(), iter(torch.randperm(340).split(WIDTH))
    anchors, scratch_slots = (
        torch.zeros(3, 11, 1 + WIDTH, dtype=torch.int32),
        torch.arange(360 * BLOCK, 400 * BLOCK),
    )
    by_slot = cache.movedim(4, 1)
    for (first, tokens, _, count), pool in zip(QUERIES, anchors, strict=True):
        query_slots = slots[first : first + tokens]
        for index, noise in enumerate(torch.randperm(count)):
            copies, blocks = (
                scratch_slots[torch.randperm(len(scratch_slots))[: tokens + 3 * index]],
                next(free_blocks) + 20,
            )
            values = by_slot[query_slots // BLOCK, query_slots % BLOCK]
            noisy = values + (0.1 + 0.09 * noise) * torch.randn_like(values)
            by_slot[copies[-tokens:] // BLOCK, copies[-tokens:] % BLOCK] = noisy
            write_fingerprints(cache, blocks, copies)
            pool[index] = torch.tensor([len(copies), *blocks])
            by_slot[scratch_slots // BLOCK, scratch_slots % BLOCK] = torch.randn(
                len(scratch_slots), *values.shape[1:]
            ).to(dtype)
    return cache, slots, torch.tensor(QUERIES, dtype=torch.int32), anchors


def sum_weights_by_slot(result):
    return torch.zeros(len(result.source_slots), 400 * BLOCK).scatter_add_(
        1, result.source_slots.long(), result.weights
    )


@pytest.mark.parametrize(("heads", "dim"), [(2, 64), (1, 80)])
def test_kernels_match_torch(device, dtype, heads, dim):
    cache, *tables = make_case(heads, dim, dtype)
    expected = match_anchors(cache.float(), *tables, 135)
    actual = AnchorMatchOutput(
        *(part.cpu() for part in gpu.match_anchors(*(t.to(device) for t in (cache, *tables)), 135))
    )
    torch.testing.assert_close(sum_weights_by_slot(actual), sum_weights_by_slot(expected), atol=2e-3, rtol=0)
    torch.testing.assert_close(actual.anchor_weights, expected.anchor_weights, atol=1e-2, rtol=1e-3)
    for (*_, count), actual_row, expected_row in zip(
        QUERIES, actual.distances, expected.distances, strict=True
    ):
        torch.testing.assert_close(
            actual_row[[*range(count), -1]], expected_row[[*range(count), -1]], atol=1e-4, rtol=0
        )


def test_infinite_values_give_maximum_distance_and_valid_slots(device):
    cache, slots, *tables = make_case(1, 16, torch.float16)
    cache[:20] = torch.inf
    result = gpu.match_anchors(*(t.to(device) for t in (cache, slots, *tables)), 135)
    assert result.distances[:, -1].tolist() == pytest.approx([2, 2, 2])
    assert set((result.source_slots[result.weights > 0] // BLOCK).tolist()) <= set(range(20, 360))
