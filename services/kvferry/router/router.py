"""Dispatch of requests to workers, delivery of their outputs, and migration after a worker failure."""

import asyncio
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict

from kvferry.core.config import ClusterInfo, WorkerInfo
from kvferry.core.errors import RequestError
from kvferry.core.hashing import compute_root_hash
from kvferry.core.messages import (
    DEFAULT_TENANT,
    AbortRequest,
    IsolationStarted,
    RetentionHint,
    SamplingParams,
    SequenceOutput,
    WorkerOutputs,
    WorkerStats,
    WorkerToRouterMessage,
)
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentPlan
from kvferry.core.trace import RequestTrace, now_us
from kvferry.router.connections import WorkerConnections
from kvferry.router.hash_cache import BlockHashCache
from kvferry.router.index_subscriber import IndexSubscriber
from kvferry.router.placement import WorkerSelector, WorkerState
from kvferry.router.prefix_index import PrefixIndex
from kvferry.router.request_state import RequestState
from kvferry.router.segments import locate_segment_runs
from kvferry.router.stream import TokenStream

_RESERVATION_GRACE_S = 1.0  # From the first token until the worker's block events have arrived.
_INITIAL_INDEX_TIMEOUT_S = 2.0
_MAX_RECENT_OFFLOADS = 32
_WORKER_RESTART_TIMEOUT_S = 600.0


class RouterListener:
    """Receives a router's events. Subclasses override the methods that they need."""

    def on_report(self, message: WorkerOutputs) -> None:
        """Handle a worker message that has offload receipts, an interval record or an engine record."""

    def on_end(self, trace: RequestTrace) -> None:
        """Handle the trace of a request that has finished, failed or been aborted."""


class Router:
    """Dispatch requests to workers and stream their outputs back, over one channel per worker."""

    def __init__(self, info: ClusterInfo) -> None:
        self._info = info
        self._model = info.workers[0]  # The fields read from it are equal on all workers.
        self._workers = [WorkerState(index, worker) for index, worker in enumerate(info.workers)]
        self._decode_workers: list[WorkerState] = []  # Live workers only.
        self._prefill_workers: list[WorkerState] = []
        self._connections = WorkerConnections(
            info, self._workers, self._handle_message, self._handle_worker_change
        )
        self._index = PrefixIndex(len(self._workers))
        self._selector = WorkerSelector(self._workers, self._index, info.prefill_at)
        self._hash_cache = BlockHashCache(self._model.block_size)
        self._requests: dict[str, tuple[RequestState, TokenStream]] = {}
        self._recent_offloads: deque[TransferReceipt] = deque(maxlen=_MAX_RECENT_OFFLOADS)
        self._index_subscriber: IndexSubscriber | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: list[RouterListener] = []

    @property
    def is_ready(self) -> bool:
        """Whether a decode worker is running. It can prefill locally, so that is sufficient."""
        return bool(self._decode_workers)

    @property
    def active_requests(self) -> list[RequestState]:
        return [request for request, _ in self._requests.values()]

    @property
    def worker_stats(self) -> dict[str, WorkerStats]:
        return {worker.info.id: worker.stats for worker in self._workers if worker.is_alive}

    def add_listener(self, listener: RouterListener) -> None:
        """Register `listener` for all later events, unless it is already registered."""
        if listener not in self._listeners:
            self._listeners.append(listener)

    async def start(self) -> None:
        """Connect to the workers and load the index. An unreachable worker is treated as dead."""
        await self._connections.start()
        if self._info.redis_url:
            self._index_subscriber = IndexSubscriber(
                self._info.redis_url, self._info.run_id, self._index, self._workers
            )
            self._tasks.append(asyncio.create_task(self._index_subscriber.run()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._index_subscriber.first_attempt.wait(), _INITIAL_INDEX_TIMEOUT_S)

    def update_members(self, members: Sequence[WorkerInfo]) -> None:
        """Apply the supervisor's current list of workers."""
        known_ids = {worker.info.id for worker in self._workers}
        for member in members:
            if member.id not in known_ids:
                self._workers.append(WorkerState(len(self._workers), member))
                self._selector.add_worker()
                if self._index_subscriber:
                    self._index_subscriber.add_worker(self._workers[-1])
        self._connections.update_members(members)
        self._selector.attach_stores()

    async def close(self) -> None:
        for request_id in list(self._requests):
            self._fail_request(request_id, "The server is shutting down.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self._connections.close(), *self._tasks, return_exceptions=True)

    def submit(
        self,
        request_id: str,
        tokens: "array[int]",
        params: SamplingParams,
        *,
        salt: bytes,
        tenant: str = DEFAULT_TENANT,
        priority: int = 0,
        segments: SegmentPlan | None = None,
    ) -> TokenStream:
        """Start a sequence. The caller must read the stream to its end or close it."""
        self._validate_request(request_id, len(tokens), params)
        trace = RequestTrace(request_id=request_id, submit_us=now_us())
        identity = self._model.identity + (params.adapter.digest if params.adapter else b"")
        request = RequestState(trace, tokens[:], compute_root_hash(identity, salt), params, priority, tenant)
        request.segments = segments
        self._dispatch_request(request)
        stream = TokenStream(
            trace, partial(self._abort_request, request), partial(self._send_retention_hint, request)
        )
        self._requests[request_id] = request, stream
        return stream

    def get_cluster_status(self) -> dict[str, Any]:
        """Return the cluster layout and each worker's latest stats."""
        index_source = "redis" if self._index_subscriber and self._index_subscriber.is_connected else "stale"
        members = [worker for worker in self._workers if worker.info.state != "retired"]
        return {
            "run_id": self._info.run_id,
            "ready": self.is_ready,
            "prefill_at": self._info.prefill_at,
            "block_size": self._model.block_size,
            "max_model_len": self._model.max_model_len,
            "index": {
                "source": index_source if self._index_subscriber else "workers",
                "blocks": len(self._index),
            },
            "workers": [self._describe_worker(worker) for worker in members if worker.info.role != "store"],
            "stores": [self._describe_worker(worker) for worker in members if worker.info.role == "store"],
            "recent_spills": [asdict(receipt) for receipt in self._recent_offloads],
        }

    def _describe_worker(self, worker: WorkerState) -> dict[str, Any]:
        return {
            **{
                key: getattr(worker.info, key)
                for key in ("id", "role", "state", "pid", "epoch", "device", "ranks")
            },
            "alive": worker.is_alive,
            "blocks_indexed": self._index.count_worker_blocks(worker.index),
            **asdict(worker.stats),
        }

    def _validate_request(self, request_id: str, num_tokens: int, params: SamplingParams) -> None:
        if not self.is_ready:
            raise RequestError("No decode worker is running.", status=503, code="unavailable")
        if request_id in self._requests:
            raise RequestError(f"Request {request_id} is already running.", status=409, code="conflict")
        if not num_tokens:
            raise RequestError("The prompt is empty.")
        if num_tokens >= self._model.max_model_len:
            raise RequestError(
                f"The prompt has {num_tokens} tokens, which leaves no output tokens within the "
                f"maximum context length of {self._model.max_model_len} tokens.",
                code="context_length_exceeded",
            )
        if params.adapter or params.readout:  # These requests cannot use offloaded long contexts.
            resident_len = min(worker.info.resident_len for worker in self._decode_workers)
            if num_tokens >= resident_len:
                raise RequestError(
                    f"The prompt has {num_tokens} tokens. With an adapter, an embedding or prompt logprobs, "
                    f"it must be shorter than the {resident_len} tokens that a device's KV cache holds.",
                    code="context_length_exceeded",
                )

    def _dispatch_request(self, request: RequestState) -> None:
        request.block_hashes = self._hash_cache.get_block_hashes(request.root_hash, request.tokens)
        prefillers = [] if request.is_quarantined or request.needs_prompt_outputs else self._prefill_workers
        placement = self._selector.select_workers(
            self._decode_workers, prefillers, request.block_hashes, len(request.tokens)
        )
        if request.segments:
            peers = [worker for worker in self._decode_workers if worker is not placement.decode_worker]
            request.segments = locate_segment_runs(
                request.segments, request.root_hash, request.tokens, self._index, peers
            )
        self._connections.send(placement.decode_worker, request.start_attempt(placement))

    def _handle_message(self, worker: WorkerState, message: WorkerToRouterMessage) -> None:
        if isinstance(message, WorkerOutputs):
            worker.update_stats(message.load)
            if message.moves or message.tick or message.engine:
                self._recent_offloads.extend(message.moves)
                for listener in self._listeners:
                    listener.on_report(message)
            for output in message.outputs:
                self._deliver_output(output)
        elif isinstance(message, IsolationStarted):
            if entry := self._requests.get(message.request_id):
                entry[0].is_isolated = True
        elif message.epoch == worker.info.epoch:
            self._index.update_blocks(worker.index, message.stored, message.removed)

    def _handle_worker_change(self, worker: WorkerState) -> None:
        live = [state for state in self._workers if state.is_alive and state.info.state == "serving"]
        self._decode_workers = [state for state in live if state.info.role == "decode"]
        self._prefill_workers = [state for state in live if state.info.role == "prefill"]
        if not worker.is_alive:
            worker.update_stats(WorkerStats())
            self._index.replace_blocks(worker.index, set())
            if self._index_subscriber:
                self._index_subscriber.reset_worker(worker)
        requests = self.active_requests
        for request in requests:
            if not worker.is_alive and request.placement and request.placement.decode_worker is worker:
                self._wait_for_worker_restart(request)
        # Dispatch quarantined requests first, so that no other request starts during their isolation.
        for request in sorted(requests, key=lambda request: not request.is_quarantined):
            if request.restart_timer and self._decode_workers:
                self._release_placement(request)
                self._dispatch_request(request)

    def _wait_for_worker_restart(self, request: RequestState) -> None:
        entry = self._requests.pop(request.attempt_id)
        error_message = request.record_worker_failure()
        self._requests[request.attempt_id] = entry
        if error_message:
            self._fail_request(request.attempt_id, error_message)
            return
        self._release_placement(request)
        reason = (
            f"The decode worker stopped, and no other was running within {_WORKER_RESTART_TIMEOUT_S:g} s."
        )
        request.restart_timer = asyncio.get_running_loop().call_later(
            _WORKER_RESTART_TIMEOUT_S, self._fail_request, request.attempt_id, reason
        )

    def _deliver_output(self, output: SequenceOutput) -> None:
        if (entry := self._requests.get(output.request_id)) is None:
            return  # The request was aborted while this output was in transit.
        request, stream = entry
        trace = request.trace
        if request.is_prefilling and (output.token_ids or output.readings):
            trace.first_token_us = trace.first_token_us or now_us()
            self._finish_prefill(request)
            expects_remote_prefill = self._info.prefill_at == "remote" and not request.needs_prompt_outputs
            if output.prefill and expects_remote_prefill and trace.prefill_worker is None:
                quarantine_reason = "the request was quarantined after worker crashes"
                output.prefill.fallback = (
                    quarantine_reason if request.is_quarantined else "no prefill worker is running"
                )
        request.record_output(output)
        if output.finish:
            self._finish_request(output.request_id)
        stream.push_output(output)

    def _fail_request(self, request_id: str, reason: str) -> None:
        self._deliver_output(SequenceOutput(request_id, [], finish="error", error=reason))

    def _abort_request(self, request: RequestState) -> None:
        if request.placement:
            self._connections.send(request.placement.decode_worker, AbortRequest(request.attempt_id))
        self._finish_request(request.attempt_id)

    def _send_retention_hint(self, request: RequestState) -> None:
        if request.decode_worker:
            self._connections.send(request.decode_worker, RetentionHint(b"".join(request.block_hashes)))

    def _finish_request(self, request_id: str) -> None:
        request, _ = self._requests.pop(request_id)
        request.trace.end_us = now_us()
        for listener in self._listeners:
            listener.on_end(request.trace)
        self._release_placement(request)

    def _release_placement(self, request: RequestState) -> None:
        """Release the load accounted to `request`, and cancel its restart timer."""
        if request.placement:
            self._finish_prefill(request)
            self._selector.finish_request(request.placement)
        if request.restart_timer:
            request.restart_timer.cancel()
        request.placement = request.restart_timer = None

    def _finish_prefill(self, request: RequestState) -> None:
        if request.placement and request.is_prefilling:
            request.is_prefilling = False
            self._selector.finish_prefill(request.placement)
            asyncio.get_running_loop().call_later(
                _RESERVATION_GRACE_S, self._selector.release_reservations, request.placement
            )
