import random

import pytest
from pytest import approx

from kvferry.receipts.energy_allocation import EnergyAllocator, ResourceUsage
from tests.support.telemetry import GPU_ID, make_engine_record, make_interval_record


def allocate_periods(intervals, workers=()):
    allocator = EnergyAllocator()
    for worker in workers:
        allocator.register_engine(make_engine_record(worker))
    return [
        period for interval in intervals for period in allocator.add_interval(interval)
    ] + allocator.flush()


def get_joules(period):
    usages = {**period.responses, "idle": period.idle, "unattributed": period.unattributed}
    return {name: usage.joules for name, usage in usages.items() if usage.joules != 0}


def test_idle_time_is_charged_idle_power_and_the_rest_is_allocated_by_step_time():
    _, busy = allocate_periods(
        [
            make_interval_record("w", 0, 1, (0, 100)),
            make_interval_record(
                "w", 1, 2, (100, 500), {"a-0": 0.1, "a-1#2": 0.2, "b-c-0": 0.2}, bytes_read=50
            ),
        ]
    )
    assert get_joules(busy) == approx({"a": 210, "b-c": 140, "idle": 50})
    assert (busy.responses["a"].seconds, busy.responses["a"].bytes_read) == approx((0.3, 30))


def test_idle_time_is_charged_mean_power_until_idle_power_is_measured():
    (period,) = allocate_periods([make_interval_record("w", 0, 1, (0, 400), {"a-0": 0.25})])
    assert get_joules(period) == approx({"a": 100, "idle": 300})


def test_shared_gpu_energy_and_time_are_counted_once():
    (period,) = allocate_periods(
        [
            make_interval_record("p", 0, 1.001, (0, 600), {"a-0": 1}),
            make_interval_record("d", 0, 1.002, (0, 600), {"b-0": 0.5}),
        ],
        "pd",
    )
    assert get_joules(period) == approx({"a": 400, "b": 200})
    assert ResourceUsage.sum(period.responses.values()).seconds == approx(1.002)


def test_each_gpu_of_one_worker_counts():
    periods = allocate_periods(
        [make_interval_record("w", 0, 1, (0, 300), {"a-0": 1}, devices=("gpu-0", "gpu-1"))]
    )
    assert [(period.device, get_joules(period)) for period in periods] == [
        ("gpu-0", {"a": 300}),
        ("gpu-1", {"a": 300}),
    ]


def test_delayed_report_merges_intervals_into_one_period():
    others = [make_interval_record("d", t, t + 1, (100 * t, 100 * t + 100), {"b-0": 1}) for t in range(3)]
    (period,) = allocate_periods([*others, make_interval_record("p", 0, 3, (0, 300), {"a-0": 3})], "pd")
    assert get_joules(period) == approx({"a": 150, "b": 150})


def test_dead_worker_delays_its_device_only_until_the_report_timeout():
    allocator = EnergyAllocator()
    allocator.add_interval(make_interval_record("p", 0, 1, (0, 1)))
    for t in range(13):
        assert not allocator.is_allocated(["d"], 1_000_000, 2_000_000) or t > 11
        allocator.add_interval(make_interval_record("d", t, t + 1, (t, t + 1)))
    assert allocator.is_allocated(["d"], 1_000_000, 13_000_000)


@pytest.mark.parametrize(
    "between", [[], [make_interval_record("w", 1, 2, (100, None))]], ids=["no report", "no reading"]
)
def test_usage_during_a_gap_is_unattributed(between):
    last = allocate_periods(
        [
            make_interval_record("w", 0, 1, (0, 100)),
            *between,
            make_interval_record("w", 2, 3, (None, 700), {"a-0": 1}),
        ]
    )[-1]
    assert get_joules(last) == approx({"a": 300, "unattributed": 300})


@pytest.mark.parametrize("counter", [(None, None), (900, 5)], ids=["no counter", "it started again"])
def test_unknown_energy_is_not_zero(counter):
    (period,) = allocate_periods([make_interval_record("w", 0, 1, counter, {"a-0": 0.5})])
    assert (period.responses["a"].joules, period.responses["a"].seconds) == (None, 0.5)


@pytest.mark.parametrize("seed", range(100))
def test_allocations_sum_to_the_counter_despite_late_or_lost_reports(seed):
    rng, queues = random.Random(seed), []

    def read_counter(time):
        return 200 * time + 3 * time**2

    for worker in "abc"[: rng.randint(1, 3)]:
        times = [t + rng.uniform(0, 0.3) for t in range(rng.randrange(5), 40) if rng.random() < 0.8]
        queues.append([])
        for start, end in zip(times, times[1:], strict=False):
            work = {
                f"r{rng.randrange(5)}-0": rng.uniform(0, (end - start) / 2) for _ in range(rng.randrange(4))
            }
            if rng.random() < 0.9:
                queues[-1].append(
                    make_interval_record(worker, start, end, (read_counter(start), read_counter(end)), work)
                )
    arrivals = []
    while queues := [queue for queue in queues if queue]:
        arrivals.append(rng.choices(queues, [1, 4, 4][: len(queues)])[0].pop(0))

    periods = allocate_periods(arrivals)
    usages = [usage for p in periods for usage in (*p.responses.values(), p.idle, p.unattributed)]
    assert min(min(usage.joules, usage.seconds) for usage in usages) >= -1e-9
    first, last = periods[0], periods[-1]
    assert last.counter_mj[1] == max(interval.energy_mj[GPU_ID][1] for interval in arrivals)
    assert ResourceUsage.sum(usages).joules == approx((last.counter_mj[1] - first.counter_mj[0]) / 1000)
    assert ResourceUsage.sum(usages).seconds == approx((last.end_us - first.start_us) / 1e6)
