from random import Random

from kvferry.core.segments import Anchor, Reuse
from kvferry.worker.segments.anchors import MAX_ANCHORS_PER_POOL, AnchorEntry, AnchorPools
from kvferry.worker.segments.manager import _record_anchor_usage
from kvferry.worker.segments.matching import compute_entropy, get_fallback_reason


def make_entry(number, blocks=1, uses=0):
    return AnchorEntry(Anchor(bytes([number % 256]), b"", 1, 1, uses), [(number, i) for i in range(blocks)])


def test_pools_stay_within_limits_and_discard_exactly_the_evicted_anchors():
    rng, cached_hashes = Random(0), set()
    pools = AnchorPools(cached_hashes.difference_update)
    for number in range(2000):
        cached_hashes.update((new := make_entry(number, rng.randint(1, 9), rng.randrange(5))).block_hashes)
        pools.add(bytes([int(rng.expovariate(0.7))]), new, max_blocks=250)
        all_pools = [pool for slot in range(30) if (pool := pools._pools.get(bytes([slot])))]
        assert (
            max(map(len, all_pools)) <= MAX_ANCHORS_PER_POOL and pools.num_blocks == len(cached_hashes) <= 250
        )
        assert cached_hashes == {key for pool in all_pools for each in pool for key in each.block_hashes}


def test_a_full_pool_drops_the_least_used_of_its_five_oldest():
    dropped = []
    pools = AnchorPools(dropped.extend)
    for number in range(MAX_ANCHORS_PER_POOL + 1):
        pools.add(b"slot", make_entry(number, uses=[3, 2, 1, 1, 4, 0][min(number, 5)]), max_blocks=99)
    assert dropped == [(2, 0)]


def test_distant_segment_is_rejected_despite_low_entropy():
    distances = [0.6, 0.9, 0.9]
    assert (
        compute_entropy(distances) < 0.01
        and get_fallback_reason(Reuse(), min(distances), compute_entropy(distances), 3) == "distance"
    )
    assert get_fallback_reason(Reuse(), float("nan"), 0, 3) == "distance"
    assert get_fallback_reason(Reuse(), 0.001, compute_entropy([0.001] * 3), 3) is None


def test_small_pool_has_a_lower_distance_threshold():
    assert [
        get_fallback_reason(Reuse(max_distance=0.4), 0.3, 0, count) for count in (5, MAX_ANCHORS_PER_POOL)
    ] == [
        "distance",
        None,
    ]


def test_only_the_leading_anchors_are_credited():
    anchors = [make_entry(number).anchor for number in range(3)]
    assert _record_anchor_usage(anchors, [0.5, 9.5, 0.0]) == ["01", "00"]
    assert [anchor.uses for anchor in anchors] == [0, 1, 0]
