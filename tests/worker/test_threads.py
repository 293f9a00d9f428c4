import pytest

from kvferry.device.cpu_threads import CpuUsageSample, choose_num_threads


@pytest.mark.parametrize(
    ("num_cores", "max_threads", "external_load", "expected"),
    [(2, 2, 0.1, 2), (2, 2, 0.7, 1), (2, 2, 2.0, 1), (16, 16, 3.0, 13), (64, 4, 30.0, 4), (2, 2, -1.0, 2)],
)
def test_thread_count_decreases_with_external_load(num_cores, max_threads, external_load, expected):
    assert (
        choose_num_threads(
            CpuUsageSample(10.0, 5.0), CpuUsageSample(12.0, 5.0 + 2 * external_load), num_cores, max_threads
        )
        == expected
    )
