from itertools import count

from kvferry.kv_cache.block_pool import BlockPool

_keys = count()


def cache_new_block(pool, has_priority=False, is_offloaded=False):
    key, blocks = str(next(_keys)).encode(), pool.allocate(1)
    pool.cache_block(blocks[0], key)
    if has_priority:
        pool.raise_retention_priority(blocks)
    pool.release(blocks, is_offloaded)
    return key


def measure_lifetime(pool, key):
    """Return the number of other blocks that are cached before `key` is evicted."""
    return next(num_cached for num_cached in range(10_000) if cache_new_block(pool) and key not in pool)


def make_full_pool():
    pool = BlockPool(range(100))
    for _ in range(100):
        cache_new_block(pool)
    return pool


def test_retention_priority_doubles_the_lifetime_and_an_offloaded_block_is_evicted_first():
    pool = make_full_pool()
    assert measure_lifetime(pool, cache_new_block(pool)) == 99
    assert 190 <= measure_lifetime(pool, cache_new_block(pool, has_priority=True)) <= 210
    assert measure_lifetime(pool, cache_new_block(pool, has_priority=True, is_offloaded=True)) == 0


def test_eviction_clears_the_retention_priority():
    pool = make_full_pool()
    measure_lifetime(pool, cache_new_block(pool, has_priority=True))
    assert not any(map(pool.has_retention_priority, range(100)))


def test_a_pool_of_high_priority_blocks_evicts_the_oldest():
    pool = BlockPool(range(10))
    keys = [cache_new_block(pool, has_priority=True) for _ in range(15)]
    assert pool.get_cached_hashes() == keys[5:]
