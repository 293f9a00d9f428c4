"""Reports step statistics and GPU energy counters once per second."""

import asyncio
from collections.abc import AsyncIterator

from kvferry.core import telemetry
from kvferry.core.telemetry import REPORT_INTERVAL_US, IntervalRecord, IntervalReport
from kvferry.core.trace import now_us
from kvferry.device.energy import EnergyCounters
from kvferry.engine.engine import Engine
from kvferry.engine.stats import StepStats


class TelemetryCollector:
    def __init__(self, engine: Engine, engine_record: telemetry.EngineRecord, weight_bytes: int) -> None:
        self.engine_record = engine_record
        self._engine = engine
        self._weight_bytes = weight_bytes
        self._energy_counters = EnergyCounters(engine_record.devices)

    async def iter_reports(self) -> AsyncIterator[IntervalReport]:
        collector, start_us = self._engine.stats_collector, now_us()
        collector.current, start_energy = StepStats(), await asyncio.to_thread(self._energy_counters.read)
        while True:
            # A timer can fire early. Rounding prevents two reports for the same second.
            due_us = (round(start_us / REPORT_INTERVAL_US) + 1) * REPORT_INTERVAL_US
            await asyncio.sleep(min(due_us - now_us(), 2 * REPORT_INTERVAL_US) / 1e6)
            end_energy = await asyncio.to_thread(self._energy_counters.read)
            energy = {device: (start_energy[device], end_energy[device]) for device in end_energy}
            step_stats, collector.current, end_us = collector.current, StepStats(), now_us()
            yield IntervalReport(
                self._build_interval_record(step_stats, start_us, end_us, energy),
                collector.itl_bucket_counts,
                collector.itl_sum_s,
            )
            start_us, start_energy = end_us, end_energy

    def _build_interval_record(
        self,
        step_stats: StepStats,
        start_us: int,
        end_us: int,
        energy: dict[str, tuple[int | None, int | None]],
    ) -> IntervalRecord:
        pool, token_bytes = (
            self._engine.scheduler.block_pool,
            self._engine.model_runner.layout.bytes_per_token,
        )
        return IntervalRecord(
            run_id=self.engine_record.run_id,
            worker=self.engine_record.worker,
            epoch=self.engine_record.epoch,
            start_us=start_us,
            end_us=end_us,
            energy_mj=energy,
            work_us={
                request_id: round(seconds * 1e6)
                for request_id, seconds in step_stats.seconds_by_request.items()
            },
            steps=step_stats.num_steps,
            bytes_read=step_stats.num_steps * self._weight_bytes
            + step_stats.num_context_tokens * token_bytes,
            bytes_written=step_stats.num_tokens * token_bytes,
            blocks_in_use=pool.num_used_blocks,
            blocks_total=pool.num_total_blocks,
        )
