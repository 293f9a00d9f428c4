import random

import pytest

from kvferry.kv_cache.quota import BlockQuotaAllocator, QuotaRequest, ReleaseBlocks, compute_quotas


def test_unrequested_blocks_are_granted_to_the_decode_worker():
    assert compute_quotas(1000, [QuotaRequest("prefill", 0, 50), QuotaRequest("decode", 0, 100)]) == [50, 950]


def test_prefill_workers_alone_on_a_device_share_all_of_it():
    assert compute_quotas(1000, [QuotaRequest("prefill", 0, 50)] * 2) == [500, 500]


def test_each_worker_gets_min_blocks_under_overload():
    requests = [QuotaRequest("prefill", 0, 900), QuotaRequest("decode", 0, 2000)]
    assert compute_quotas(1000, requests) == [200, 800]
    requests = [QuotaRequest("prefill", 450, 900), QuotaRequest("decode", 450, 2000)]
    assert compute_quotas(1000, requests) == [450, 550]


@pytest.mark.parametrize("seed", range(20))
def test_a_block_never_has_two_owners(seed):
    rng = random.Random(seed)
    allocator, owned, targets = BlockQuotaAllocator(200), {name: set() for name in "abc"}, {}

    def send_message(name, message):
        for worker, grant in allocator.update(name, message).items():
            assert not any(blocks & set(grant.granted_blocks) for blocks in owned.values())
            owned[worker] |= set(grant.granted_blocks)
            targets[worker] = grant.target_num_blocks

    for _ in range(60):
        name = rng.choice("abc")
        if rng.random() < 0.1:
            owned[name].clear()
            send_message(name, None)
        send_message(
            name,
            QuotaRequest("prefill" if name == "a" else "decode", rng.randint(0, 60), rng.randint(0, 300)),
        )
        for name in list(targets):
            surplus = list(owned[name])[targets[name] :]
            owned[name] -= set(surplus)
            send_message(name, ReleaseBlocks(surplus))
        assert {name: len(owned[name]) for name in targets} == targets
        assert sum(targets.values()) == 200
