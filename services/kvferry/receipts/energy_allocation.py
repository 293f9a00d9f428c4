"""Allocation of a device's time and energy to responses.

A device's period spans consecutive seconds at which all its workers reported. Its energy is the increase
of the counter, counted once however many workers read it. Time without a step is charged as idle, at the
power of the last fully idle period or at this period's mean power, whichever is lower. The remainder is
allocated in proportion to step time, so responses + idle + unattributed always equals the increase.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kvferry.core.telemetry import REPORT_INTERVAL_US, EngineRecord, IntervalRecord

_WORKER_REPORT_TIMEOUT_S = 10  # How long a worker without reports can delay its device's periods.
_SEQUENCE_SUFFIX = re.compile(r"-\d+(#\d+)?(/.*)?$")


@dataclass(slots=True)
class ResourceUsage:
    seconds: float = 0.0
    joules: float | None = 0.0  # None if any contribution is unknown.
    bytes_read: float = 0.0
    bytes_written: float = 0.0

    @classmethod
    def sum(cls, usages: Iterable["ResourceUsage"]) -> "ResourceUsage":
        total = cls()
        for usage in usages:
            total.add(usage)
        return total

    def add(self, other: "ResourceUsage") -> None:
        self.seconds += other.seconds
        self.joules = None if self.joules is None or other.joules is None else self.joules + other.joules
        self.bytes_read += other.bytes_read
        self.bytes_written += other.bytes_written


@dataclass(slots=True, kw_only=True)
class AllocationPeriod:
    device: str
    start_us: int
    end_us: int
    counter_mj: tuple[int, int] | None  # The energy counter at the start and the end.
    responses: dict[str, ResourceUsage]  # By response id.
    idle: ResourceUsage
    unattributed: ResourceUsage  # Usage during time that no report covers.


@dataclass
class _DeviceState:
    name: str
    pending: list[IntervalRecord] = field(default_factory=list)
    last_report_times: dict[str, int] = field(default_factory=dict)  # Each worker's latest interval index.
    expected_workers: set[str] = field(default_factory=set)  # Workers that have not reported yet.
    first_us: int = 0
    closed_us: int = 0
    reading: tuple[int, int] | None = None  # The time in microseconds and the counter in millijoules.
    idle_watts: float = float("inf")


def _to_interval_index(time_us: int) -> int:
    return round(time_us / REPORT_INTERVAL_US)


class EnergyAllocator:
    """Consume each worker's intervals in order, and return the allocation periods that they complete."""

    def __init__(self) -> None:
        self._devices: dict[str, _DeviceState] = {}
        self._devices_by_worker: dict[str, list[_DeviceState]] = {}

    def register_engine(self, engine: EngineRecord) -> None:
        for name in engine.devices:
            self._devices.setdefault(name, _DeviceState(name)).expected_workers.add(engine.worker)

    def add_interval(self, interval: IntervalRecord) -> list[AllocationPeriod]:
        interval_index, periods = _to_interval_index(interval.end_us), list[AllocationPeriod]()
        devices = [self._devices.setdefault(name, _DeviceState(name)) for name in interval.energy_mj]
        self._devices_by_worker[interval.worker] = devices
        for device in devices:
            device.pending.append(interval)
            device.last_report_times = {
                worker: last_index
                for worker, last_index in device.last_report_times.items()
                if last_index >= interval_index - _WORKER_REPORT_TIMEOUT_S
            }
            device.last_report_times = (
                dict.fromkeys(device.expected_workers, interval_index - 1)
                | device.last_report_times
                | {interval.worker: interval_index}
            )
            device.expected_workers.clear()
            periods += _close_periods_until(device, min(device.last_report_times.values()))
        return periods

    def flush(self) -> list[AllocationPeriod]:
        """Close all pending periods at the end of the input."""
        return [
            period for device in self._devices.values() for period in _close_periods_until(device, 1 << 62)
        ]

    def is_allocated(self, workers: list[str], start_us: int, end_us: int) -> bool:
        """Return whether all usage of `workers` from `start_us` to `end_us` has been allocated."""
        devices = [
            device for worker in workers for device in self._devices_by_worker.get(worker, [_DeviceState("")])
        ]
        return all(device.first_us <= start_us and end_us <= device.closed_us for device in devices)


def _close_periods_until(device: _DeviceState, last_index: int) -> Iterator[AllocationPeriod]:
    for boundary in sorted({_to_interval_index(interval.end_us) for interval in device.pending}):
        if boundary <= last_index and not any(
            _to_interval_index(i.start_us) < boundary < _to_interval_index(i.end_us) for i in device.pending
        ):
            intervals = [
                interval for interval in device.pending if _to_interval_index(interval.end_us) <= boundary
            ]
            device.pending = [
                interval for interval in device.pending if _to_interval_index(interval.end_us) > boundary
            ]
            yield _close_period(device, intervals)


def _close_period(device: _DeviceState, intervals: list[IntervalRecord]) -> AllocationPeriod:
    oldest, newest = (
        min(intervals, key=lambda interval: interval.start_us),
        max(intervals, key=lambda interval: interval.end_us),
    )
    reported_us = oldest.start_us
    start_us = device.closed_us or reported_us
    end_us = device.closed_us = max(newest.end_us, start_us)
    device.first_us = device.first_us or start_us
    seconds = (end_us - start_us) / 1e6

    if device.reading is None and (start_mj := oldest.energy_mj[device.name][0]) is not None:
        device.reading = start_us, start_mj
    start_reading, end_mj = device.reading, newest.energy_mj[device.name][1]
    counter, joules, metered_us = None, None, 0
    if end_mj is not None:
        if newest.end_us < end_us and start_reading:  # A late report has a stale reading.
            end_mj = start_reading[1]
        device.reading = end_us, end_mj
        # The counter resets to 0 when the driver is reloaded.
        if start_reading and start_reading[1] <= end_mj:
            metered_us, counter, joules = (
                start_reading[0],
                (start_reading[1], end_mj),
                (end_mj - start_reading[1]) / 1000,
            )

    # Reports or readings may be missing. Usage during such a gap is unattributed.
    covered_start_us = (
        max(reported_us, start_us)
        if _to_interval_index(reported_us) > _to_interval_index(start_us)
        else start_us
    )
    unattributed = ResourceUsage((covered_start_us - start_us) / 1e6)
    seconds -= unattributed.seconds
    if joules is not None and metered_us < covered_start_us:
        unattributed.joules = joules * (covered_start_us - metered_us) / (end_us - metered_us)
        joules -= unattributed.joules

    work_s = sum(sum(interval.work_us.values()) for interval in intervals) / 1e6
    busy_s = min(work_s, seconds)  # Workers that time-share a GPU each include their waiting time.
    idle = ResourceUsage(seconds - busy_s, joules)
    if joules is not None and seconds and not work_s:
        device.idle_watts = joules / seconds
    elif joules is not None and seconds:
        idle.joules = min(device.idle_watts, joules / seconds) * idle.seconds
    busy_j = None if joules is None else joules - (idle.joules or 0)
    return AllocationPeriod(
        device=device.name,
        start_us=start_us,
        end_us=end_us,
        counter_mj=counter,
        responses=_allocate_usage(intervals, work_s, busy_s, busy_j),
        idle=idle,
        unattributed=unattributed,
    )


def _allocate_usage(
    intervals: list[IntervalRecord], work_s: float, busy_s: float, joules: float | None
) -> dict[str, ResourceUsage]:
    usage_by_response: dict[str, ResourceUsage] = defaultdict(ResourceUsage)
    for interval in intervals:
        worker_us = sum(interval.work_us.values())
        for request_id, spent_us in interval.work_us.items():
            if spent_us:
                device_fraction, worker_fraction = spent_us / 1e6 / work_s, spent_us / worker_us
                usage_by_response[_SEQUENCE_SUFFIX.sub("", request_id)].add(
                    ResourceUsage(
                        busy_s * device_fraction,
                        None if joules is None else joules * device_fraction,
                        interval.bytes_read * worker_fraction,
                        interval.bytes_written * worker_fraction,
                    )
                )
    return usage_by_response
