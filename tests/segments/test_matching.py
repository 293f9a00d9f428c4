"""Tests batched anchor matching against a per-token reference."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvferry.core.segments import Anchor
from kvferry.device.runtime import get_local_device
from kvferry.worker.segments import matching
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry_kernels.kv_ops.fingerprints import (
    NUM_NEIGHBORS,
    AnchorMatchOutput,
    compute_fingerprints,
    write_fingerprints,
)

BLOCK = 4


@pytest.mark.parametrize("seed", range(5))
def test_each_token_blends_its_nearest_anchors(seed):
    torch.manual_seed(seed)
    rng, free_blocks, device = random.Random(seed), iter(range(400)), get_local_device()
    layout = SimpleNamespace(block_size=BLOCK)
    runner = SimpleNamespace(layout=layout, device=device)
    runs = SegmentRunCache(SimpleNamespace(model_runner=runner, scheduler=SimpleNamespace(block_pool=None)))
    runs.cache = torch.rand(400, 4, 2, 2, BLOCK, 8).to(device)

    def run(tokens):
        blocks = [next(free_blocks) for _ in range(runs.get_num_blocks(tokens))]
        return blocks, runs.get_slots(blocks, 0, tokens)

    queries, stored = [], []
    for count in rng.sample([2, 5, 11], 3):
        gap, anchors = rng.randrange(4), []
        stored.append([])
        for length in (rng.randint(1, 12) for _ in range(count)):
            blocks, slots = run(length + gap)
            base = torch.from_numpy(run(length)[1]).to(device)
            fingerprints = compute_fingerprints(runs.cache, base)
            write_fingerprints(runs.cache, torch.tensor(blocks, device=device), base)
            anchors.append((Anchor(b"", b"", length, length + gap), blocks))
            stored[-1].append((fingerprints.cpu(), slots))
        queries.append(matching.AnchorQuery(run(rng.randint(1, 9))[1], gap, anchors))

    match, rows = AnchorMatchOutput(*(part.cpu() for part in matching.match_segments(runs, queries))), []
    for query, pool, distances in zip(queries, stored, match.distances, strict=True):
        query_fingerprints = compute_fingerprints(runs.cache.cpu(), torch.from_numpy(query.slots))
        best = [(query_fingerprints @ fingerprints.T).max(1) for fingerprints, _ in pool]
        means = [float(cosines.mean()) for cosines, _ in best]
        assert distances[: len(pool)].tolist() == pytest.approx(1 - np.array(means), abs=1e-5)
        for i in range(len(query_fingerprints)):
            rows.append({s[at[i]]: float(c[i]) for (c, at), (_, s) in zip(best, pool, strict=True)})
        for i in range(query.num_gap_tokens):
            rows.append({s[len(p) + i]: mean for mean, (p, s) in zip(means, pool, strict=True)})
    for cosines, sources, weights in zip(
        rows, match.source_slots.tolist(), match.weights.tolist(), strict=True
    ):
        nearest = sorted(cosines, key=cosines.get)[-NUM_NEIGHBORS:]
        expected = np.array([(1.01 - cosines[slot]) ** -2 for slot in nearest])
        actual = {slot: weight for slot, weight in zip(sources, weights, strict=True) if weight}
        assert actual == pytest.approx(dict(zip(nearest, expected / expected.sum(), strict=True)), abs=1e-4)
    assert match.anchor_weights.sum(1).tolist() == pytest.approx(
        [len(q.slots) + q.num_gap_tokens for q in queries]
    )
