import random

import pytest

from kvferry.core.config import WorkerInfo
from kvferry.core.messages import WorkerStats
from kvferry.router.placement import WorkerSelector, WorkerState
from kvferry.router.prefix_index import PrefixIndex

GPU_RATES = {"prefill_tokens_per_s": 40_000, "transfer_tokens_per_s": 1e6, "decode_step_s": 0.008}
SLOW_LINK_RATES = GPU_RATES | {"transfer_tokens_per_s": 3000}


def make_worker(index, role="decode", device=None, store=None, **load):
    info = WorkerInfo(
        id=str(index),
        role=role,
        epoch=1,
        pid=1,
        address=("", 0),
        device=device or str(index),
        identity=b"",
        block_size=16,
        max_model_len=1 << 20,
        vocab_size=1,
        store=store,
    )
    state = WorkerState(index, info, is_alive=True)
    state.update_stats(WorkerStats(**load))
    return state


def make_hashes(num_tokens, name="a"):
    return [f"{name} {block}".encode() for block in range(num_tokens // 16)]


class SimulatedCluster:
    """`cached_blocks` maps a worker index to the range of prompt blocks that it has reported."""

    def __init__(self, *workers, cached_blocks=None, prefill_at="auto"):
        self.workers, self.index = workers, PrefixIndex(len(workers))
        self.selector = WorkerSelector(workers, self.index, prefill_at)
        for index, blocks in (cached_blocks or {}).items():
            self.index.update_blocks(index, make_hashes(16 * blocks.stop)[blocks.start :], [])

    def route_request(self, num_tokens, hashes=None):
        roles = (
            [worker for worker in self.workers if worker.info.role == role] for role in ("decode", "prefill")
        )
        return self.selector.select_workers(*roles, hashes or make_hashes(num_tokens), num_tokens)


@pytest.mark.parametrize(
    ("overlap", "load", "expected"),
    [
        (1000, {"running": 20}, 1),
        (1000, {"running": 200}, 0),
        (2, {"running": 40}, 0),
        (100, {"pending_prefill_tokens": 100_000}, 0),
    ],
)
def test_overlap_is_weighed_against_load(overlap, load, expected):
    cluster = SimulatedCluster(
        make_worker(0, **SLOW_LINK_RATES),
        make_worker(1, **SLOW_LINK_RATES | load),
        cached_blocks={1: range(overlap)},
    )
    placement = cluster.route_request(16384)
    assert (placement.decode_worker.index, placement.prefill_worker, placement.peer_worker) == (
        expected,
        None,
        None,
    )


@pytest.mark.parametrize(
    ("new_tokens", "decoder_load", "prefiller_load", "is_remote"),
    [
        pytest.param(200, GPU_RATES | {"running": 96}, GPU_RATES, False, id="short remainder"),
        pytest.param(
            600, GPU_RATES | {"running": 96, "decode_step_s": 0.02}, GPU_RATES, True, id="long decode step"
        ),
        pytest.param(8000, GPU_RATES | {"running": 8}, GPU_RATES, True, id="would stall decodes"),
        pytest.param(8000, GPU_RATES, GPU_RATES, False, id="no running decodes"),
        pytest.param(
            8000, GPU_RATES | {"pending_prefill_tokens": 9000}, GPU_RATES, True, id="queue at the decoder"
        ),
        pytest.param(
            8000,
            GPU_RATES | {"running": 2},
            GPU_RATES | {"pending_prefill_tokens": 90_000},
            False,
            id="queue",
        ),
        pytest.param(
            8000, GPU_RATES | {"running": 8, "transfer_tokens_per_s": 3000}, GPU_RATES, False, id="slow link"
        ),
        pytest.param(8000, {}, {}, True, id="long, before any measurement"),
        pytest.param(200, {}, {}, False, id="short, before any measurement"),
    ],
)
def test_auto_follows_the_measured_rates(new_tokens, decoder_load, prefiller_load, is_remote):
    cluster = SimulatedCluster(
        make_worker(0, **decoder_load),
        make_worker(1, "prefill", **prefiller_load),
        cached_blocks={0: range(100)},
    )
    assert bool(cluster.route_request(1600 + new_tokens).prefill_worker) == is_remote


def test_auto_fetches_a_prompt_that_only_the_prefill_worker_holds():
    decoder, prefiller = make_worker(0, **GPU_RATES), make_worker(1, "prefill", **GPU_RATES)
    placement = SimulatedCluster(decoder, prefiller, cached_blocks={1: range(500)}).route_request(8001)
    assert prefiller in (placement.peer_worker, placement.prefill_worker)
    assert placement.num_prefill_tokens == 1


@pytest.mark.parametrize(("prefill_at", "is_remote"), [("auto", False), ("local", False), ("remote", True)])
def test_only_remote_uses_a_prefill_worker_on_the_same_device(prefill_at, is_remote):
    decoder, prefiller = (
        make_worker(0, device="gpu", running=96, **GPU_RATES),
        make_worker(1, "prefill", device="gpu", **GPU_RATES),
    )
    cluster = SimulatedCluster(decoder, prefiller, prefill_at=prefill_at)
    for num_tokens in (8000, 9000):
        placement = cluster.route_request(num_tokens)
        assert (placement.prefill_worker, placement.peer_worker) == (prefiller if is_remote else None, None)
        cluster.index.update_blocks(1 if is_remote else 0, make_hashes(num_tokens), [])


def test_prefix_continued_in_store_is_preferred_to_longer_device_prefix():
    workers = (
        make_worker(0, **SLOW_LINK_RATES),
        make_worker(1, store="2", **SLOW_LINK_RATES),
        make_worker(2, "store"),
    )
    placement = SimulatedCluster(
        *workers, cached_blocks={0: range(300), 1: range(100), 2: range(100, 900)}
    ).route_request(16000)
    assert (placement.decode_worker.index, placement.num_prefill_tokens) == (1, 1600)


@pytest.mark.parametrize(("rates", "uses_peer"), [(GPU_RATES, True), (SLOW_LINK_RATES, False), ({}, True)])
def test_prefix_is_pulled_from_busy_peer_if_faster_than_recomputing(rates, uses_peer):
    busy = make_worker(1, pending_prefill_tokens=200_000, **rates)
    placement = SimulatedCluster(make_worker(0, **rates), busy, cached_blocks={1: range(500)}).route_request(
        9000
    )
    assert (placement.decode_worker.index, placement.peer_worker) == (0, busy if uses_peer else None)
    assert placement.num_prefill_tokens == (1000 if uses_peer else 9000)


def test_reserved_blocks_are_not_pulled_from_a_peer():
    cluster = SimulatedCluster(
        make_worker(0, **GPU_RATES), make_worker(1, pending_prefill_tokens=200_000, **GPU_RATES)
    )
    cluster.index.reserve_blocks(1, make_hashes(8000))
    assert cluster.route_request(9000).peer_worker is None


def route_requests(cluster, prefixes):
    """Route one request per entry of `prefixes`, which every worker has cached, and finish none."""
    chosen = {prefix: [] for prefix in prefixes}
    for worker in cluster.workers:
        cluster.index.update_blocks(
            worker.index, [block for prefix in chosen for block in make_hashes(8192, prefix)], []
        )
    for index, prefix in enumerate(prefixes):
        placement = cluster.route_request(8704, make_hashes(8192, prefix) + make_hashes(512, index))
        cluster.selector.finish_prefill(placement)
        chosen[prefix].append(placement.decode_worker.index)
    return chosen


def test_requests_sharing_a_prefix_are_colocated_although_every_worker_caches_it():
    prefixes = [*"abcd", *random.Random(0).choices("abcd", k=60)]
    chosen = route_requests(
        SimulatedCluster(*(make_worker(index, **GPU_RATES) for index in range(4))), prefixes
    )
    assert sorted(indices[0] for indices in chosen.values()) == [0, 1, 2, 3]
    assert sum(indices.count(indices[0]) for indices in chosen.values()) >= 60


def test_one_popular_prefix_spreads_evenly():
    (indices,) = route_requests(
        SimulatedCluster(*(make_worker(index, **GPU_RATES) for index in range(4))), "a" * 200
    ).values()
    assert all(45 <= indices.count(index) <= 55 for index in range(4))


@pytest.mark.parametrize("seed", range(3))
def test_finished_requests_leave_no_reservations_or_load(seed):
    rng = random.Random(seed)
    cluster, in_flight = (
        SimulatedCluster(
            make_worker(0, **GPU_RATES), make_worker(1, **GPU_RATES), make_worker(2, "prefill", **GPU_RATES)
        ),
        [],
    )
    for step in range(200):
        if step < 150:
            hashes = make_hashes(rng.randrange(5000), rng.choice("ab")) + make_hashes(
                rng.randrange(16, 3000), step
            )
            in_flight.append(cluster.route_request(16 * len(hashes) + 1, hashes))
        while in_flight and (step >= 150 or rng.random() < 0.4):
            placement = in_flight.pop(rng.randrange(len(in_flight)))
            cluster.selector.finish_request(placement)
            cluster.selector.release_reservations(placement)
    assert len(cluster.index) == len(cluster.selector._active_prefixes) == 0
    assert not any(
        worker.num_sequences or worker.num_prefill_tokens or worker.prefix_markers
        for worker in cluster.workers
    )
