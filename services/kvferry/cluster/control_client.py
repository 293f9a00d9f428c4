"""A gateway's connection to the supervisor's control server."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing

from msgspec.structs import replace

from kvferry.cluster.control_server import (
    ControlEndpoint,
    GatewayReport,
    LatencySamples,
    Membership,
    ReportRequest,
)
from kvferry.cluster.hub import ModelSource
from kvferry.core import rpc
from kvferry.core.config import ClusterInfo
from kvferry.core.errors import StartupError
from kvferry.core.trace import RequestTrace, now_us
from kvferry.router.router import Router, RouterListener

logger = logging.getLogger(__name__)
_RECONNECT_INTERVAL_S = 0.5
_MAX_FINISHED_TRACES = 10_000


async def wait_for_cluster_info(endpoint: ControlEndpoint, tokenizer: bytes) -> ClusterInfo:
    """Wait until the supervisor is reachable and its workers have started."""
    message = await _wait_for_membership(endpoint)
    if message.tokenizer != tokenizer:
        raise StartupError("The supervisor's model has another tokenizer. Give its gateways the same MODEL.")
    return replace(message.info, secret=endpoint.secret, redis_url=endpoint.redis_url)


async def match_supervisor_revision(endpoint: ControlEndpoint, source: ModelSource) -> ModelSource:
    """Return the supervisor's `source` if it names the same repository. Waits for the supervisor."""
    supervisor_source = (await _wait_for_membership(endpoint)).source
    return supervisor_source if supervisor_source and supervisor_source.name == source.name else source


async def _wait_for_membership(endpoint: ControlEndpoint) -> Membership:
    async with aclosing(_receive_messages(endpoint)) as messages:
        while not isinstance(message := (await anext(messages))[1], Membership):
            pass
    return message


async def watch_membership(endpoint: ControlEndpoint, router: Router, run_id: str) -> None:
    """Apply membership updates until the supervisor starts a run other than `run_id`.

    While the supervisor is unreachable, the last membership stays in effect.
    """
    collector = LatencyCollector()
    async with aclosing(_receive_messages(endpoint)) as messages:
        async for channel, message in messages:
            if isinstance(message, ReportRequest):
                channel.send(_build_report(router, collector, message))
            elif message.info.run_id == run_id:
                router.update_members(message.info.workers)
            else:
                return


class LatencyCollector(RouterListener):
    """Derives latencies from request traces, which adds no cost per token."""

    def __init__(self) -> None:
        self.finished_traces: deque[RequestTrace] = deque(maxlen=_MAX_FINISHED_TRACES)
        self._last_progress: dict[
            str, tuple[int, int]
        ] = {}  # (time in µs, token count) at the last collection.

    def on_end(self, trace: RequestTrace) -> None:
        self.finished_traces.append(trace)

    def collect_latencies(self, running: list[RequestTrace], collection_us: int) -> LatencySamples:
        latencies, progress = LatencySamples(), {}
        for trace in (*self.finished_traces, *running):
            end_us = trace.end_us or collection_us
            if not trace.first_token_us:
                latencies.waiting_s.append((end_us - trace.submit_us) / 1e6)
                continue
            if (last_progress := self._last_progress.get(trace.request_id)) is None:
                latencies.first_token_s.append((trace.first_token_us - trace.submit_us) / 1e6)
            start_us, num_earlier_tokens = last_progress or (trace.first_token_us, 1)
            if last_progress or trace.output_tokens > num_earlier_tokens:
                latencies.token_gap_s.append(
                    (end_us - start_us) / 1e6 / max(trace.output_tokens - num_earlier_tokens, 1)
                )
            progress[trace.request_id] = end_us, trace.output_tokens
        self.finished_traces.clear()
        self._last_progress = progress
        return latencies


def _build_report(router: Router, collector: LatencyCollector, request: ReportRequest) -> GatewayReport:
    states, engaged_ids, latencies = router.active_requests, set(), LatencySamples()
    for state in states:
        if placement := state.placement:
            kv_sources = (placement.prefill_worker, placement.peer_worker) if state.is_prefilling else ()
            engaged_ids |= {worker.info.id for worker in (placement.decode_worker, *kv_sources) if worker}
    if request.latencies:
        router.add_listener(collector)
        latencies = collector.collect_latencies([state.trace for state in states], now_us())
    return GatewayReport(engaged_ids, router.worker_stats, latencies)


async def _receive_messages(
    endpoint: ControlEndpoint,
) -> AsyncGenerator[tuple[rpc.RpcChannel, Membership | ReportRequest], None]:
    last_error = None
    while True:
        try:
            channel = await rpc.connect(endpoint.address, endpoint.secret)
        except OSError as error:
            if last_error != (last_error := str(error)):
                logger.warning("Waiting for the supervisor at %s:%d: %s", *endpoint.address, last_error)
        else:
            last_error = None
            with closing(channel):
                async for message in channel.iter_messages(Membership | ReportRequest):
                    yield channel, message
        await asyncio.sleep(_RECONNECT_INTERVAL_S)
