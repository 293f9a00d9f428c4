"""The work that a request needs outside the engine's steps: its grammar, its adapter and its KV."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.core.messages import GenerateRequest, SequenceOutput
from kvferry.core.receipts import TransferReceipt
from kvferry.engine.engine import Engine
from kvferry.engine.sampling_state import SamplingState
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.worker.crash_isolation import CrashIsolation
from kvferry.worker.kv_loaders.base import KVLoader, load_kv, load_prompt_kv
from kvferry.worker.kv_loaders.peer import PeerLoader
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.kv_loaders.remote_prefill import RemotePrefillLoader
from kvferry.worker.kv_provider import KVProvider
from kvferry.worker.long_context.manager import LongContextManager
from kvferry.worker.lora_slots import LoraSlotManager
from kvferry.worker.messages import RemotePrefillRequest
from kvferry.worker.peers import PeerConnections, PeerSession
from kvferry.worker.segments.manager import SegmentLoader, SegmentReuseManager

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveRequest:
    sequence: Sequence
    session: PeerSession  # With the router or the decode worker that sent the request.
    task: asyncio.Task[None] | None = None  # Set while a coroutine of `RequestHandler` is running.
    is_ended: bool = False  # It was aborted or has finished, and is released when `task` is done.
    exceeds_device: bool = False  # It has left the engine or never entered it, for `run_long_context`.
    fallback_reason: str | None = None  # Why a long context did not use the requested prefill worker.
    sampling_state: SamplingState | None = None
    segment_loader: SegmentLoader | None = None


@dataclass(kw_only=True)
class RequestHandler:
    """The caller runs at most one coroutine per request at a time, and then calls `release_request`."""

    worker_id: str
    engine: Engine
    puller: KVPuller
    peers: PeerConnections
    local_loaders: list[KVLoader]  # They read the offload tiers, if there are any.
    kv_provider: KVProvider
    lora_slots: LoraSlotManager
    crash_isolation: CrashIsolation
    segment_manager: SegmentReuseManager | None  # None if the model does not support segment reuse.
    long_context_manager: LongContextManager | None  # None if `max_model_len` fits in device memory.
    lease_s: float

    async def handle_prefill(self, request: ActiveRequest, message: RemotePrefillRequest) -> None:
        if message.adapter:
            await self.lora_slots.acquire_slot(request.sequence, message.adapter)
        await self.kv_provider.serve_prefill(request.sequence, message.num_held_tokens, request.session)

    async def handle_generate(self, request: ActiveRequest, message: GenerateRequest) -> None:
        """Prepare `request`, and either start it in the engine or set `request.exceeds_device`."""
        sequence, params, grammar_state = request.sequence, message.params, None
        if message.suspect:
            await self.crash_isolation.start_isolation(sequence, request.session.channel)
        else:
            await self.crash_isolation.wait_for_quarantined()
        if params.constraint is not None:
            output_ids = sequence.token_ids[len(sequence.token_ids) - message.num_output_tokens :]
            grammar_state = await self.engine.structured_output_manager.create_state_async(
                params.constraint, params.stop_token_ids, message.root, output_ids, sequence.tenant
            )
        if params.adapter:
            await self.lora_slots.acquire_slot(sequence, params.adapter)
        if self.long_context_manager:
            self.long_context_manager.set_device_limit(sequence)
        request.sampling_state = self.engine.create_sampling_state(sequence, grammar_state)
        if sequence.exceeds_device:
            request.exceeds_device = True
            if message.prefill:
                request.fallback_reason = "the prompt is larger than the device's KV cache"
        else:
            await self._start_in_engine(request, message)

    async def reload_preempted(self, request: ActiveRequest) -> list[TransferReceipt]:
        """Load the offloaded KV of a sequence that was admitted again after a preemption, and resume it."""
        results = await load_kv(request.sequence, self.local_loaders)
        self.puller.engine_client.resume_request(request.sequence)
        return [receipt for result in results for receipt in result.transfers]

    async def run_long_context(
        self, request: ActiveRequest, send_output: Callable[[SequenceOutput], None]
    ) -> None:
        assert self.long_context_manager is not None and request.sampling_state is not None
        await self.long_context_manager.run(
            request.sequence, request.sampling_state, send_output, request.fallback_reason
        )

    def release_request(self, request: ActiveRequest) -> None:
        """Finish the sequence in the engine, and free its blocks after the segment cache has read them."""
        sequence = request.sequence
        self.puller.engine_client.finish_request(sequence)
        if request.segment_loader:
            request.segment_loader.cache_results()
        self.engine.scheduler.free_blocks(sequence)
        request.segment_loader, sequence.keep_blocks_on_finish = None, False

    async def _start_in_engine(self, request: ActiveRequest, message: GenerateRequest) -> None:
        sequence, params, client = request.sequence, message.params, self.puller.engine_client
        # Segment bases are computed without an adapter, and estimated tokens have no hidden states to pool.
        if message.segments and self.segment_manager and not (params.adapter or params.readout):
            request.segment_loader = await self.segment_manager.create_loader(sequence, message.segments)
            sequence.keep_blocks_on_finish = True
        request_loaders = self._create_request_loaders(request, message)
        await client.wait_for_allocation(
            sequence, request.sampling_state, needs_remote_kv=bool(request_loaders)
        )
        if sequence.status is not SequenceStatus.WAITING_FOR_REMOTE_KV:
            return
        report = await load_prompt_kv(sequence, self.local_loaders + request_loaders)
        if report.fallback:
            logger.warning(
                "%s prefills request %s locally: %s", self.worker_id, sequence.request_id, report.fallback
            )
        client.resume_request(sequence)

    def _create_request_loaders(self, request: ActiveRequest, message: GenerateRequest) -> list[KVLoader]:
        """Return the loaders that `message` selects, in the order of `KVSource`."""
        loaders: list[KVLoader] = []
        if message.peer:
            loaders.append(PeerLoader(self.puller, self.peers, message.peer, f"{message.request_id}/peer"))
        if request.segment_loader:
            loaders.append(request.segment_loader)
        if message.prefill:
            loaders.append(RemotePrefillLoader(self.puller, self.peers, message.prefill, self.lease_s))
        return loaders
