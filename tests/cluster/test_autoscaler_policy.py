"""The autoscaler's decisions, and the latency samples that they are based on."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvferry.cluster.autoscaler_policy import OPPOSITE_ROLE, AutoscalerPolicy, WorkerPoolStats
from kvferry.cluster.config import AutoscalerConfig
from kvferry.cluster.control_client import LatencyCollector
from kvferry.cluster.control_server import LatencySamples
from kvferry.core.trace import RequestTrace

CONFIG = AutoscalerConfig(ttft_s=1.0, tpot_s=0.05, interval_s=10, scale_down_s=50)
GOOD, LATE, SLOW = (
    LatencySamples([0.2], [], [0.01]),
    LatencySamples([3.0], [], [0.01]),
    LatencySamples([0.2], [], [0.09]),
)
BUSY, IDLE = WorkerPoolStats(2, busy_fraction=1.0, kv_usage=0.5), WorkerPoolStats(2, busy_fraction=0.05)


def get_first_decision(prefill, decode, latencies, intervals=6, flexible=True):
    """Return the first decision, and the number of intervals before it."""
    policy = AutoscalerPolicy(CONFIG, can_switch_roles=flexible)
    for interval in range(1, intervals + 1):
        if decision := policy.decide({"prefill": prefill, "decode": decode}, latencies):
            return decision.action, decision.role, interval
    return None


def test_an_overloaded_role_gets_a_worker_from_an_underloaded_role():
    assert get_first_decision(IDLE, BUSY, SLOW) == ("flip", "decode", 2)
    assert get_first_decision(BUSY, IDLE, LATE) == ("flip", "prefill", 2)
    assert get_first_decision(BUSY, BUSY._replace(kv_usage=0.1), LATE) == (
        "flip",
        "prefill",
        2,
    )  # its tokens are quick
    assert get_first_decision(BUSY, BUSY, LATE) is None  # one decode worker would not hold their KV
    assert get_first_decision(IDLE, BUSY, GOOD) is None


def test_high_ttft_with_idle_prefill_workers_adds_decode_workers():
    assert get_first_decision(IDLE, BUSY, LATE) == ("flip", "decode", 2)
    assert get_first_decision(IDLE, BUSY, LatencySamples([], [3.0], [])) == ("flip", "decode", 2)
    assert get_first_decision(IDLE._replace(can_add=True), IDLE._replace(can_add=True), LATE) is None


def test_a_worker_is_added_only_when_none_can_switch_role():
    growing = BUSY._replace(can_add=True)
    assert get_first_decision(IDLE, growing, SLOW) == ("flip", "decode", 2)
    assert get_first_decision(IDLE, growing, SLOW, flexible=False) == ("add", "decode", 2)
    assert get_first_decision(WorkerPoolStats(1), growing, SLOW) == ("add", "decode", 2)
    assert get_first_decision(growing, growing, LatencySamples([9.0], [], [0.06])) == ("add", "prefill", 2)


def test_a_worker_is_drained_after_sustained_low_load_in_both_roles():
    assert get_first_decision(WorkerPoolStats(1), IDLE._replace(can_drain=True), LatencySamples()) == (
        "drain",
        "decode",
        5,
    )
    assert get_first_decision(WorkerPoolStats(1), IDLE, LatencySamples()) is None
    assert get_first_decision(BUSY, IDLE._replace(can_drain=True), LATE, flexible=False) is None


def test_one_bad_interval_or_one_slow_request_changes_nothing():
    policy = AutoscalerPolicy(CONFIG, can_switch_roles=True)
    assert not any(policy.decide({"prefill": IDLE, "decode": BUSY}, each) for each in [SLOW, GOOD] * 5)
    assert get_first_decision(BUSY, IDLE, LatencySamples([0.1] * 9 + [60.0], [], [])) is None


_shares, _seconds = st.floats(0, 1), st.lists(st.floats(0, 3), max_size=3)
_pools = st.builds(WorkerPoolStats, st.integers(0, 3), _shares, _shares, st.booleans(), st.booleans())


@settings(derandomize=True, deadline=None)
@given(_pools, _pools, st.builds(LatencySamples, _seconds, _seconds, _seconds), st.booleans())
def test_no_decision_breaks_a_bound(prefill, decode, latencies, flexible):
    pools = {"prefill": prefill, "decode": decode}
    match get_first_decision(prefill, decode, latencies, flexible=flexible):
        case "flip", role, _:
            assert flexible and pools[OPPOSITE_ROLE[role]].num_workers > 1
        case "add", role, _:
            assert pools[role].can_add
        case "drain", role, _:
            assert pools[role].can_drain and pools[role].num_workers > 1


def test_the_collector_counts_ttft_once_and_detects_a_stalled_stream():
    meter, trace = LatencyCollector(), RequestTrace(request_id="a", submit_us=0)
    assert meter.collect_latencies([trace], 1_000_000) == LatencySamples([], [1.0], [])
    trace.first_token_us, trace.output_tokens = 1_500_000, 6
    assert meter.collect_latencies([trace], 2_000_000) == LatencySamples([1.5], [], [0.1])
    assert meter.collect_latencies([trace], 3_000_000) == LatencySamples([], [], [1.0])
    trace.end_us, trace.output_tokens = 3_500_000, 8
    meter.finished_traces.append(trace)
    assert meter.collect_latencies([], 4_000_000) == LatencySamples([], [], [0.25])
    assert meter.collect_latencies([], 5_000_000) == LatencySamples()


def simulate_steady_load(role, size, work):
    """Return a pool, and its latency relative to an idle pool. `work` is the load, in workers."""
    use = min(work / size, 0.999)
    if role == "prefill":  # requests queue
        return WorkerPoolStats(size, use, 0.0, True, True), 1 / (1 - use**size)
    return WorkerPoolStats(size, 1.0, 0.1, True, True), 1 / (1 - use)  # slower steps make larger batches


def test_worker_counts_converge_under_steady_load_and_reverted_drains_back_off():
    works, goals = (0.2, 0.45, 0.6, 0.9, 2.6), (1.5, 2.2, 8.0)
    for case in product(works, works, goals, goals):
        *loads, ttft_s, tpot_s = case
        policy = AutoscalerPolicy(replace(CONFIG, ttft_s=ttft_s, tpot_s=tpot_s), can_switch_roles=True)
        sizes, actions = {"prefill": 1, "decode": 1}, []
        for interval in range(90):
            (first, ttft), (rest, tpot) = map(simulate_steady_load, sizes, sizes.values(), loads)
            if decision := policy.decide(
                {"prefill": first, "decode": rest}, LatencySamples([ttft], [], [tpot])
            ):
                sizes[decision.role] += -1 if decision.action == "drain" else 1
                sizes[OPPOSITE_ROLE[decision.role]] -= decision.action == "flip"
                actions.append((interval, decision.action, decision.role))
                policy.reset()
        assert all(interval < 60 for interval, *_ in actions), (case, actions)
        assert ttft <= ttft_s and tpot <= tpot_s, (case, actions)
