"""Sends a worker's outputs and statistics to routers."""

from collections.abc import Mapping

from kvferry.core.kv_events import KVEventPublisher
from kvferry.core.messages import SequenceOutput, SubscribeRequest, WorkerOutputs, WorkerStats
from kvferry.core.receipts import TransferReceipt
from kvferry.core.rpc import RpcChannel
from kvferry.scheduler.scheduler import Scheduler
from kvferry.worker.telemetry_collector import TelemetryCollector


class OutputReporter:
    def __init__(
        self,
        scheduler: Scheduler,
        engine_stats: WorkerStats,
        kv_event_publisher: KVEventPublisher,
        telemetry_collector: TelemetryCollector,
    ) -> None:
        self.kv_event_publisher = kv_event_publisher
        self._scheduler = scheduler
        self._engine_stats = engine_stats
        self._telemetry_collector = telemetry_collector
        self._last_occupancy: tuple[int, ...] = ()

    def subscribe(self, channel: RpcChannel, subscription: SubscribeRequest) -> None:
        self.kv_event_publisher.subscribe(channel, subscription)
        channel.send(WorkerOutputs([], self._get_stats(), engine=self._telemetry_collector.engine_record))

    def unsubscribe(self, channel: RpcChannel) -> None:
        self.kv_event_publisher.subscribers.pop(channel, None)

    async def send_interval_reports(self) -> None:
        async for report in self._telemetry_collector.iter_reports():
            for channel in self.kv_event_publisher.subscribers:
                channel.send(WorkerOutputs([], self._get_stats(), tick=report))

    def send_outputs(
        self, outputs: Mapping[RpcChannel, list[SequenceOutput]], offload_receipts: list[TransferReceipt]
    ) -> None:
        """Send one message to each router in `outputs`, or to all if there are new statistics or receipts."""
        stats = self._get_stats()
        occupancy = (
            stats.running,
            stats.waiting,
            stats.pending_prefill_tokens,
            stats.blocks_total,
            stats.blocks_in_use,
            stats.blocks_cached,
        )
        is_broadcast = offload_receipts or occupancy != self._last_occupancy
        for channel in {*outputs, *self.kv_event_publisher.subscribers} if is_broadcast else outputs:
            channel.send(WorkerOutputs(outputs.get(channel, []), stats, offload_receipts))
        self._last_occupancy = occupancy

    def _get_stats(self) -> WorkerStats:
        return self._scheduler.make_stats(self._engine_stats)
