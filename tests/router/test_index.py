import random
from array import array

import pytest

from kvferry.core.hashing import compute_block_hashes
from kvferry.router import hash_cache
from kvferry.router.hash_cache import BlockHashCache
from kvferry.router.prefix_index import PrefixIndex


@pytest.mark.parametrize("seed", range(5))
def test_prefix_matches_equal_a_linear_search_of_each_worker(seed):
    rng = random.Random(seed)
    chains = [compute_block_hashes(b"", array("i", rng.choices(range(2), k=10)), 1) for _ in range(12)]
    num_workers = 70
    index, cached = PrefixIndex(num_workers), [set() for _ in range(num_workers)]
    for _ in range(400):
        worker, chain = rng.randrange(num_workers), rng.choice(chains)
        stored = chain[: rng.randrange(11)]
        match rng.randrange(4):
            case 0:
                index.replace_blocks(worker, set(stored))
                cached[worker] = set(stored)
            case 1:
                index.reserve_blocks(worker, chain)
                assert index.match_prefix(chain).num_device_blocks[worker] == len(chain)
                index.release_blocks(worker, chain)
            case _:
                removed = set(rng.sample(chain, 2)) - set(stored)
                index.update_blocks(worker, stored, removed)
                cached[worker] = cached[worker] - removed | set(stored)
        expected = [
            next((i for i, block in enumerate(chain) if block not in blocks), 10) for blocks in cached
        ]
        assert index.match_prefix(chain).num_device_blocks == expected
        assert len(index) == len(set.union(*cached))


@pytest.mark.parametrize("seed", range(20))
def test_prefix_match_continues_in_the_attached_store(seed):
    rng = random.Random(seed)
    chain, num_workers, num_stores = compute_block_hashes(b"", array("i", range(700)), 1), 40, 3
    index = PrefixIndex(num_workers + num_stores)
    cached = [rng.choice([0, 200, 200, 200, rng.randrange(701)]) for _ in range(num_workers)]
    spans = [range(start, start + rng.randrange(30, 300)) for start in rng.sample(range(400), num_stores)]
    for worker, depth in enumerate(cached):
        index.attach_store(worker, num_workers + worker % num_stores)
        index.update_blocks(worker, chain[:depth], [])
    for store, span in enumerate(spans, num_workers):
        index.update_blocks(store, chain[span.start : span.stop], [])
    reachable = [
        spans[i % num_stores].stop if depth in spans[i % num_stores] else depth
        for i, depth in enumerate(cached)
    ]
    assert index.match_prefix(chain) == (cached + [0] * num_stores, reachable + [0] * num_stores)


def test_full_index_accepts_blocks_after_capacity_is_freed():
    chain = compute_block_hashes(b"", array("i", range(8)), 1)
    index = PrefixIndex(2, max_blocks=10)
    for worker in range(2):
        index.update_blocks(worker, chain, [])
    assert index.match_prefix(chain).num_device_blocks == [8, 2]
    index.replace_blocks(0, set())
    index.update_blocks(1, chain[2:], [])
    assert index.match_prefix(chain).num_device_blocks == [0, 8]


def test_cached_hashes_equal_uncached_hashes_and_cache_is_bounded():
    rng = random.Random(0)
    cache, tokens = BlockHashCache(block_size=2, max_tokens=640), array("i")
    for _ in range(300):
        tokens = tokens[: rng.randrange(600)] + array("i", rng.choices(range(2), k=rng.randrange(200)))
        root = rng.choice([b"one tenant", b"another"])
        assert cache.get_block_hashes(root, tokens) == compute_block_hashes(root, tokens, 2)
    assert len(cache) == 10


def test_only_new_tokens_are_hashed(monkeypatch):
    cache, history, hashed = BlockHashCache(block_size=16), array("i", range(16384)), []
    cache.get_block_hashes(b"root", history)
    monkeypatch.setattr(
        hash_cache,
        "compute_block_hashes",
        lambda *args: hashed.extend(args[1]) or compute_block_hashes(*args),
    )
    cache.get_block_hashes(b"root", history + array("i", [7] * 600))
    assert hashed == [7] * 600
