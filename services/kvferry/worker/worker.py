"""A worker's event loop: it receives requests, steps the engine and sends the outputs.

Prefill and decode workers run the same code. The role only determines which requests routers send.
"""

import asyncio
import logging
from array import array
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from kvferry.core import logs
from kvferry.core.config import WorkerInfo, WorkerRole
from kvferry.core.hashing import split_hashes
from kvferry.core.messages import (
    AbortRequest,
    GenerateRequest,
    RetentionHint,
    RouterToWorkerMessage,
    SequenceOutput,
    SubscribeRequest,
)
from kvferry.core.receipts import TransferReceipt
from kvferry.core.request_codec import RequestDecoder
from kvferry.core.rpc import RpcChannel
from kvferry.core.segments import ListAnchorsRequest, ListAnchorsResponse
from kvferry.device.cpu_threads import CpuThreadTuner
from kvferry.engine.engine import Engine, StepResult
from kvferry.kv_transfer.manager import KVTransferMetadata
from kvferry.scheduler.sequence import SequenceStatus
from kvferry.structured_output.matcher import GrammarError
from kvferry.worker.block_quota import BlockQuotaClient
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.messages import (
    DecodeToPrefillMessage,
    PeerKVRequest,
    RemotePrefillRequest,
    RequestRejected,
)
from kvferry.worker.offloader import KVOffloadManager
from kvferry.worker.peers import PeerSession
from kvferry.worker.reporter import OutputReporter
from kvferry.worker.request_handler import ActiveRequest, RequestHandler

logger = logging.getLogger(__name__)
_IDLE_TIMEOUT_S = 5.0
_LOOP_YIELDS_PER_STEP = 4  # The event loop iterations that a request takes from the socket to the scheduler.
# The choices of one request arrive consecutively, with the same hashes.
_split_hashes_cached = lru_cache(1)(split_hashes)


class Worker:
    def __init__(
        self,
        info: WorkerInfo,
        engine: Engine,
        engine_client: EngineClient,
        handler: RequestHandler,
        quota_client: BlockQuotaClient,
        reporter: OutputReporter,
        offload_manager: KVOffloadManager | None,
    ) -> None:
        self.info = info
        self.engine = engine
        self.offload_manager = offload_manager
        self.num_loop_iterations = 0  # Of the step loop. The supervisor's liveness check reads it.
        self._engine_client = engine_client
        self._handler = handler
        self._quota_client = quota_client
        self._reporter = reporter
        self._requests: dict[str, ActiveRequest] = {}
        # The receipts of loads after a preemption, until the request's next output carries them.
        self._reload_receipts: dict[ActiveRequest, list[TransferReceipt]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._quota_client.receive_grants(self.wake_up))
            tasks.create_task(self._reporter.send_interval_reports())
            tasks.create_task(self._run_step_loop())
            if self.offload_manager:
                tasks.create_task(self.offload_manager.run(self.wake_up))
            if index_publisher := self._reporter.kv_event_publisher.index_publisher:
                tasks.create_task(index_publisher.run())

    def wake_up(self) -> None:
        """Make the step loop run an iteration, even if it is idle."""
        self._engine_client.wakeup_event.set()

    def set_role(self, role: WorkerRole) -> None:
        """Request the block quota for `role`. The supervisor informs the routers."""
        self._quota_client.role = role
        self.wake_up()

    async def handle_connection(self, channel: RpcChannel) -> None:
        """Serve a router or another worker, and abort its requests when the connection closes."""
        decoder = RequestDecoder()
        try:
            async for message in channel.iter_messages(RouterToWorkerMessage | DecodeToPrefillMessage):
                self._handle_message(
                    decoder.decode(message) if isinstance(message, GenerateRequest) else message, channel
                )
        finally:
            self._reporter.unsubscribe(channel)
            self._handler.kv_provider.cancel_peer_reads(channel)
            for request in [each for each in self._requests.values() if each.session.channel is channel]:
                self._end_request(request)

    async def _run_step_loop(self) -> None:
        thread_tuner = None if self.engine.model_runner.device.type == "cuda" else CpuThreadTuner()
        wakeup_event = self._engine_client.wakeup_event
        while True:
            if thread_tuner:
                thread_tuner.update_num_threads()
            wakeup_event.clear()
            self.num_loop_iterations += 1
            is_busy = False
            async for result in self.engine.step():
                is_busy = True
                self._handle_step_result(result)
            self._quota_client.rebalance()
            if is_busy:
                for _ in range(_LOOP_YIELDS_PER_STEP):
                    await asyncio.sleep(0)
                continue
            self._report({})
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_TIMEOUT_S):
                    await wakeup_event.wait()
            if thread_tuner:
                thread_tuner.reset_after_idle()

    def _handle_step_result(self, result: StepResult) -> None:
        if result.outputs or result.is_step_finished:
            self._send_outputs(result.outputs)
        self._engine_client.notify_waiters(result.updated_ids)
        for request_id in result.updated_ids:
            if request := self._requests.get(request_id):
                self._continue_request(request)
        for sequence in result.exceeded_device:
            request = self._requests[sequence.request_id]
            request.exceeds_device = True
            self._continue_request(request)

    def _handle_message(
        self, message: RouterToWorkerMessage | DecodeToPrefillMessage, channel: RpcChannel
    ) -> None:
        match message:
            case SubscribeRequest():
                self._reporter.subscribe(channel, message)
            case GenerateRequest() | RemotePrefillRequest():
                self._start_request(message, channel)
            case PeerKVRequest():
                self._handler.kv_provider.start_peer_read(message, channel)
            case RetentionHint():
                self.engine.scheduler.kv_cache_manager.raise_retention_priority(split_hashes(message.hashes))
            case ListAnchorsRequest():
                segment_manager = self._handler.segment_manager
                anchors = segment_manager.list_anchors(message.slot) if segment_manager else []
                channel.send(ListAnchorsResponse(message.request_id, anchors))
            case KVTransferMetadata() if request := self._requests.get(message.request_id):
                request.session.inbox.put_nowait(message)
            case AbortRequest() if request := self._requests.get(message.request_id):
                self._end_request(request)
            case AbortRequest():
                self._handler.kv_provider.cancel_peer_reads(channel, message.request_id)

    def _start_request(self, message: GenerateRequest | RemotePrefillRequest, channel: RpcChannel) -> None:
        request_id, params = message.request_id, None
        max_length = self.info.resident_len  # A remote prefill must fit in device memory.
        if isinstance(message, GenerateRequest):
            params, max_length = message.params, self.info.max_model_len
        token_ids, block_hashes = array("i", message.tokens), list(_split_hashes_cached(message.hashes))
        sequence = self.engine.scheduler.create_sequence(
            request_id, token_ids, message.root, params, block_hashes
        )
        sequence.tenant, sequence.priority = message.tenant, message.priority
        request = self._requests[request_id] = ActiveRequest(sequence, PeerSession(request_id, channel))
        if (length := len(token_ids) + (params.max_tokens if params else 0)) > max_length:
            reason = f"{length} tokens are more than {self.info.id}'s limit of {max_length}"
            self._fail_request(request, reason)
        elif isinstance(message, RemotePrefillRequest):
            self._start_task(request, self._handler.handle_prefill(request, message))
        else:
            sequence.num_resumed_tokens = message.num_output_tokens
            self._start_task(request, self._handler.handle_generate(request, message))

    def _continue_request(self, request: ActiveRequest) -> None:
        """Start the task that the state of `request` requires, unless one of its tasks is still running."""
        if request.task is not None:
            return
        if request.exceeds_device:
            request.exceeds_device = False
            if request.sequence.keep_blocks_on_finish:
                self._handler.release_request(request)
            self._start_task(
                request, self._handler.run_long_context(request, lambda output: self._send_outputs([output]))
            )
        elif request.sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            # A deferred grammar check may finish the sequence while the load writes to its blocks.
            request.sequence.keep_blocks_on_finish = True
            self._start_task(request, self._reload_preempted(request))

    async def _reload_preempted(self, request: ActiveRequest) -> None:
        if receipts := await self._handler.reload_preempted(request):
            self._reload_receipts.setdefault(request, []).extend(receipts)

    def _start_task(self, request: ActiveRequest, coroutine: Coroutine[Any, Any, None]) -> None:
        context = logs.create_request_context(request.sequence.request_id)
        request.task = asyncio.create_task(coroutine, context=context)
        request.task.add_done_callback(partial(self._on_task_done, request), context=context)

    def _on_task_done(self, request: ActiveRequest, task: asyncio.Task[None]) -> None:
        request.task = None
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(
                error, ValueError | TimeoutError
            ):  # Expected for bad input or an expired lease.
                logger.error("request %s failed", request.sequence.request_id, exc_info=error)
            self._fail_request(request, str(error) or type(error).__name__, isinstance(error, GrammarError))
        elif request.is_ended or request.sequence.sampling_params is None:
            self._end_request(request)
        else:
            self._continue_request(request)

    def _fail_request(self, request: ActiveRequest, reason: str, is_grammar_error: bool = False) -> None:
        request_id, channel = request.sequence.request_id, request.session.channel
        self._end_request(request)
        if request.sequence.sampling_params is None:
            channel.send(RequestRejected(request_id, reason))
        else:
            output = SequenceOutput(request_id, [], "error", error=reason, is_grammar_error=is_grammar_error)
            self._report({channel: [output]})

    def _end_request(self, request: ActiveRequest) -> None:
        """Release `request`. A running task is cancelled first, as its transfer may be writing the blocks."""
        if request.task is None:
            request_id = request.sequence.request_id
            if self._requests.get(request_id) is request:  # A later request may have reused the id.
                del self._requests[request_id]
            self._reload_receipts.pop(request, None)
            self._handler.release_request(request)
            self._handler.crash_isolation.maybe_end_isolation()
        elif not request.is_ended:
            request.is_ended = True
            request.task.cancel()

    def _send_outputs(self, outputs: list[SequenceOutput]) -> None:
        outputs_by_router, reload_receipts = defaultdict(list), self._reload_receipts
        for output in outputs:
            request = self._requests[output.request_id]
            outputs_by_router[request.session.channel].append(output)
            if reload_receipts and request in reload_receipts:
                output.transfers = reload_receipts.pop(request) + (output.transfers or [])
            if not output.finish:
                continue
            if request.sequence.keep_blocks_on_finish:
                self._end_request(request)
            else:
                del self._requests[output.request_id]
        self._report(outputs_by_router)
        self._handler.crash_isolation.maybe_end_isolation()

    def _report(self, outputs_by_router: dict[RpcChannel, list[SequenceOutput]]) -> None:
        """Publish cache changes before the outputs, so that a follow-up request is routed to its prefix."""
        events = self._reporter.kv_event_publisher.publish_changes()
        offload_receipts = []
        if self.offload_manager:
            self.offload_manager.on_blocks_stored(events.stored)
            offload_receipts = self.offload_manager.take_transfer_receipts()
        self._reporter.send_outputs(outputs_by_router, offload_receipts)
