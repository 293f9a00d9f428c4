"""Runs sequences that exceed device memory, one at a time, concurrently with the engine's steps.

Such a sequence reserves capacity in the offload tiers for its maximum length, and leases scratch blocks from
the scheduler. While other sequences lack memory, it releases the lease after each time slice.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from kvferry.core.messages import PrefillReport, SequenceOutput
from kvferry.core.trace import now_us
from kvferry.engine.engine import Engine
from kvferry.engine.sampling_state import SamplingState
from kvferry.kv_offload.client import OffloadStoreClient
from kvferry.kv_transfer.manager import KVTransferManager
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.long_context.offloaded_blocks import (
    KVCorruptionError,
    OffloadedBlockList,
    TransferAggregate,
)
from kvferry.worker.long_context.runner import OffloadedAttentionRunner
from kvferry.worker.offloader import KVOffloadManager

_MAX_ATTEMPTS = 3
_TIME_SLICE_S = 5.0


@dataclass
class _LongContextRequest:
    sequence: Sequence
    sampling_state: SamplingState
    transfers: TransferAggregate
    send_output: Callable[[SequenceOutput], None]


class LongContextManager:
    """`max_device_tokens` is the length of the longest sequence that fits in device memory."""

    def __init__(
        self,
        engine: Engine,
        engine_client: EngineClient,
        transfer_manager: KVTransferManager,
        offload_manager: KVOffloadManager,
        connect_to_store: Callable[[], Awaitable[OffloadStoreClient]],
        max_device_tokens: int,
    ) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._engine_client = engine_client
        self._transfer_manager = transfer_manager
        self._offload_manager = offload_manager
        self._connect_to_store = connect_to_store
        self._max_device_tokens = max_device_tokens
        self._num_scratch_blocks = max_device_tokens // engine.model_runner.layout.block_size // 2
        self._lock = asyncio.Lock()

    def set_device_limit(self, sequence: Sequence) -> None:
        """Set `sequence.max_device_tokens`, at which the engine reports that it exceeds the device.

        `run` supports neither LoRA nor pooling. Such a prompt must fit in device memory, and a LoRA request
        finishes with reason "length" at the limit.
        """
        params = sequence.sampling_params
        assert params is not None
        num_free_tokens = self._max_device_tokens - len(sequence.token_ids)
        if num_free_tokens <= 0 and (params.adapter or params.readout):
            raise ValueError(
                f"a LoRA or pooling request has {len(sequence.token_ids)} tokens, "
                f"but this worker's KV cache holds only {self._max_device_tokens} tokens"
            )
        if not params.adapter:
            sequence.max_device_tokens = self._max_device_tokens
        elif num_free_tokens < params.max_tokens:
            sequence.sampling_params = replace(params, max_tokens=num_free_tokens)

    async def run(
        self,
        sequence: Sequence,
        sampling_state: SamplingState,
        send_output: Callable[[SequenceOutput], None],
        fallback_reason: str | None,
    ) -> None:
        """Generate the remaining tokens of `sequence`, which must not be in the scheduler."""
        sequence.detach_from_device()
        request = _LongContextRequest(sequence, sampling_state, TransferAggregate(sequence), send_output)
        async with self._lock:
            for _ in range(_MAX_ATTEMPTS):
                async with self._open_offloaded_blocks(request) as blocks:
                    if len(sequence.token_ids) == sequence.num_prompt_tokens:
                        num_cached_tokens = len(blocks) * sequence.block_size
                        sequence.prefill_report = PrefillReport(
                            cached_tokens=num_cached_tokens,
                            restored_tokens=num_cached_tokens,
                            remote_tokens=0,
                            local_tokens=0,
                            queue_us=now_us() - sequence.arrival_us,
                            fallback=fallback_reason,
                        )
                    try:
                        while not await self._run_time_slice(request, blocks):
                            pass
                        return
                    except KVCorruptionError:
                        await blocks.discard_corrupted()
        raise ConnectionError(f"the offload tiers returned corrupted KV in {_MAX_ATTEMPTS} attempts")

    @asynccontextmanager
    async def _open_offloaded_blocks(self, request: _LongContextRequest) -> AsyncIterator[OffloadedBlockList]:
        store = await self._connect_to_store()
        reader_task = asyncio.create_task(store.run())
        try:
            blocks = OffloadedBlockList(
                request.sequence,
                store,
                self._offload_manager,
                self._transfer_manager,
                len(self._engine.model_runner.kv_caches),
                request.transfers,
            )
            await blocks.reserve_capacity(_get_max_num_blocks(request.sequence))
            await blocks.acquire_cached_prefix(
                self._scheduler.block_pool, max(self._num_scratch_blocks // 4, 1)
            )
            yield blocks
        finally:
            reader_task.cancel()
            store.close()

    async def _run_time_slice(self, request: _LongContextRequest, blocks: OffloadedBlockList) -> bool:
        """Lease scratch blocks and run steps in them. Return whether the sequence has finished."""
        sequence, scheduler = request.sequence, self._scheduler
        async with self._engine_client.lease_blocks(sequence, self._num_scratch_blocks) as lease:
            runner = OffloadedAttentionRunner(
                self._engine.model_runner,
                blocks,
                lease.block_tables.block_ids[0].tolist(),
                _get_max_num_blocks(sequence),
                scheduler.config.max_num_batched_tokens,
            )
            scheduler.advance_to(sequence, len(blocks) * sequence.block_size)
            deadline = time.monotonic() + _TIME_SLICE_S
            initial_progress = len(blocks) + len(sequence.token_ids)
            while not await self._step(request, blocks, runner):
                # The partial block is lost with the lease, so a slice must fill a block or sample a token.
                has_progressed = len(blocks) + len(sequence.token_ids) > initial_progress
                if scheduler.num_missing_blocks and has_progressed and time.monotonic() > deadline:
                    return False
            return True

    async def _step(
        self, request: _LongContextRequest, blocks: OffloadedBlockList, runner: OffloadedAttentionRunner
    ) -> bool:
        """Run one forward pass, and offload the blocks that it fills. Return whether the sequence ended."""
        engine, sequence, state = self._engine, request.sequence, request.sampling_state
        start = sequence.num_computed_tokens
        max_end = runner.get_max_step_end(start)
        chunk = sequence.create_scheduled_request(start, min(len(sequence.token_ids), max_end))
        if should_sample := chunk.end == len(sequence.token_ids):
            chunk.draft_token_ids = engine.propose_drafts_unbatched(sequence, state, max_end - chunk.end)
        started_at, output = time.perf_counter(), None
        model_output = await runner.execute_model(chunk)
        self._scheduler.advance_to(sequence, chunk.end)
        if should_sample:
            output = await engine.sample_unbatched(
                sequence, state, start, chunk.draft_token_ids, model_output
            )
        num_tokens = chunk.end - start + len(chunk.draft_token_ids)
        engine.stats_collector.record_step([chunk], num_tokens, time.perf_counter() - started_at)
        self._scheduler.cache_full_blocks(sequence)
        if num_full_blocks := sequence.num_computed_tokens // sequence.block_size - len(blocks):
            await blocks.offload_blocks(runner.tail_blocks[:num_full_blocks])
            runner.recycle_tail_blocks(num_full_blocks)
        if output is None:
            return False
        if output.prefill or output.finish:
            output.transfers = request.transfers.take_receipts()
        request.send_output(output)
        return bool(output.finish)


def _get_max_num_blocks(sequence: Sequence) -> int:
    return sequence.get_num_blocks(sequence.num_tokens + sequence.num_remaining_tokens)
