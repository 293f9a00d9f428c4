"""A worker without a model: the real scheduler, loader loop and offload policy, timed by a profile."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise

from kvferry.core.messages import SamplingParams, WorkerStats
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.block_table import FULL_RETENTION
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.kv_offload.store import OffloadStore
from kvferry.router.placement import KV_TRANSFER_OVERHEAD_S
from kvferry.scheduler.policy import SchedulerConfig
from kvferry.scheduler.scheduler import ScheduledBatch, Scheduler
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.simulator.clock import Callback, SimulatedClock, Suspension
from kvferry.simulator.kv_loaders import (
    SimulatedLink,
    SimulatedOffloadBackend,
    SimulatedOffloadLoader,
    SimulatedPeerLoader,
    SimulatedRemotePrefillLoader,
)
from kvferry.simulator.profile import HardwareProfile
from kvferry.worker.kv_loaders.base import KVLoader, load_kv, load_prompt_kv
from kvferry.worker.kv_loaders.offload_policy import OffloadPolicy


@dataclass(slots=True)
class _StepRun:
    """One step, or consecutive decode-only steps that are simulated as a single event."""

    batch: ScheduledBatch
    start_s: float
    step_s: float
    num_steps: int


class SimulatedWorker:
    """Calls `on_change` whenever its load or its cached blocks may have changed."""

    def __init__(
        self, clock: SimulatedClock, profile: HardwareProfile, store: OffloadStore | None, on_change: Callback
    ) -> None:
        self.pool = BlockPool(range(profile.kv_tokens // profile.block_size))
        self.store = store
        self.on_change = on_change
        self._clock = clock
        self._profile = profile
        self._peer_link = SimulatedLink(clock, profile.link_gb_per_s, profile)
        host_link = SimulatedLink(clock, profile.host_gb_per_s, profile)
        max_tokens = profile.max_num_batched_tokens
        self.stats = WorkerStats(
            prefill_tokens_per_s=max_tokens
            / profile.estimate_step_s(max_tokens, max_tokens, max_tokens**2 / 2),
            transfer_tokens_per_s=self._peer_link.tokens_per_s,
            restore_tokens_per_s=host_link.tokens_per_s,
        )
        self._offload_policy = OffloadPolicy()
        should_load = self._offload_policy.should_load(
            host_link.tokens_per_s, self.stats.prefill_tokens_per_s
        )
        backend = SimulatedOffloadBackend(store, should_load) if store else None
        self.scheduler = Scheduler(
            KVCacheManager(self.pool, [FULL_RETENTION], profile.block_size),
            SchedulerConfig(profile.max_num_seqs, max_tokens, profile.mixed_tokens, profile.tile_tokens),
            backend,
            clock.now_us,
        )
        self._local_loaders: list[KVLoader] = (
            [SimulatedOffloadLoader(self.scheduler, host_link, backend)] if backend else []
        )
        self._request_ids = map(str, count())
        self._steps: _StepRun | None = None
        self._is_step_scheduled = False
        self._admission_waiters: dict[str, Callback] = {}
        self._step_waiters: dict[Sequence, tuple[Callable[[], bool], Callback]] = {}
        self._shared_tokens_cache: tuple[list[Sequence], int] = ([], 0)

    def create_sequence(
        self, token_ids: array[int], block_hashes: list[bytes], params: SamplingParams | None
    ) -> Sequence:
        return self.scheduler.create_sequence(next(self._request_ids), token_ids, b"", params, block_hashes)

    async def run_prefill(
        self, sequence: Sequence, peer: "SimulatedWorker | None", prefill_worker: "SimulatedWorker | None"
    ) -> int:
        """Run `sequence` until its first token. Return the number of prompt tokens that were cache hits."""
        loaders = list(self._local_loaders)
        if peer:
            loaders.append(SimulatedPeerLoader(self.scheduler, self._peer_link, peer.pool))
        if prefill_worker:
            loaders.append(SimulatedRemotePrefillLoader(self.scheduler, self._peer_link, prefill_worker))
        await self._wait_for_admission(sequence, needs_remote_kv=bool(peer or prefill_worker))
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            await load_prompt_kv(sequence, loaders)
            self._resume_request(sequence)
        await self.wait_until(sequence, lambda: len(sequence.token_ids) > sequence.num_prompt_tokens)
        assert sequence.prefill_report is not None
        return sequence.prefill_report.cached_tokens

    async def serve_prefill(self, request: Sequence) -> tuple[Sequence, float]:
        """Implement `PrefillProvider`. It first pulls the prefix that only the decode worker has."""
        token_ids, num_held_tokens = request.token_ids[:-1], request.num_computed_tokens
        block_hashes = request.block_hashes[: len(token_ids) // request.block_size]
        sequence = self.create_sequence(token_ids, block_hashes, None)
        await self._wait_for_admission(sequence, needs_remote_kv=True)
        if (num_missing_tokens := num_held_tokens - sequence.num_computed_tokens) > 0:
            await self._peer_link.transfer(num_missing_tokens, KV_TRANSFER_OVERHEAD_S)
            self.scheduler.advance_to(sequence, num_held_tokens)
        start_s = self._clock.now_s
        self._resume_request(sequence)
        await self.wait_until(sequence, lambda: sequence.status is SequenceStatus.HOLDING_KV)
        return sequence, self._clock.now_s - start_s

    def finish_request(self, sequence: Sequence) -> None:
        self.scheduler.finish_request(sequence)
        self.wake_up()

    async def wait_until(self, sequence: Sequence, condition: Callable[[], bool]) -> None:
        """Wait for the end of a step of `sequence` after which `condition` holds."""
        if not condition():
            await Suspension(lambda resume: self._step_waiters.update({sequence: (condition, resume)}))

    def wake_up(self) -> None:
        """Run the scheduler again as soon as the current step has ended."""
        if (steps := self._steps) is None:
            if not self._is_step_scheduled:
                self._is_step_scheduled = True
                self._clock.call_later(0, self._step)
            return
        num_started_steps = math.floor((self._clock.now_s - steps.start_s) / steps.step_s) + 1
        if num_started_steps < steps.num_steps:
            self._start_steps(replace(steps, num_steps=num_started_steps))

    async def _wait_for_admission(self, sequence: Sequence, needs_remote_kv: bool) -> None:
        sequence.needs_remote_kv = needs_remote_kv
        self.scheduler.add_request(sequence)
        self.wake_up()
        await Suspension(lambda resume: self._admission_waiters.update({sequence.request_id: resume}))

    async def _reload_preempted(self, sequence: Sequence) -> None:
        await load_kv(sequence, self._local_loaders)
        self._resume_request(sequence)

    def _resume_request(self, sequence: Sequence) -> None:
        self.scheduler.resume_request(sequence)
        self.wake_up()

    def _step(self) -> None:
        self._is_step_scheduled = False
        batch = self.scheduler.schedule()
        for request_id in batch.output.admitted_ids:
            self._handle_admission(request_id)
        self._offload_blocks()
        if batch.sequences:
            self._start_steps(self._estimate_steps(batch))
        elif self.scheduler.num_blocks_awaiting_offload:
            self.wake_up()
        self.on_change()

    def _handle_admission(self, request_id: str) -> None:
        if resume := self._admission_waiters.pop(request_id, None):
            self._clock.call_later(0, resume)
            return
        for sequence in self.scheduler.waiting_for_kv:
            if sequence.request_id == request_id:
                self._clock.start_process(self._reload_preempted(sequence))

    def _estimate_steps(self, batch: ScheduledBatch) -> _StepRun:
        requests, scheduler = batch.output.requests, self.scheduler
        num_tokens, num_steps = sum(request.end - request.start for request in requests), 1
        if (
            num_tokens == len(requests) == len(scheduler.running)
            and not scheduler.num_blocks_awaiting_offload
        ):
            max_steps = self.pool.num_reclaimable_blocks // num_tokens * self._profile.block_size
            num_steps = max(min(max_steps, *map(_count_steps_until_event, batch.sequences)), 1)
        mean_growth = len(requests) * (num_steps - 1) / 2
        num_context_tokens = sum(request.end for request in requests) - self._count_shared_tokens(
            batch.sequences
        )
        num_pairs = sum(request.end**2 - request.start**2 for request in requests) / 2
        step_s = self._profile.estimate_step_s(
            num_tokens, num_context_tokens + mean_growth, num_pairs + mean_growth
        )
        if num_tokens == len(requests):
            self.stats.decode_step_s = step_s
        return _StepRun(batch, self._clock.now_s, step_s, num_steps)

    def _count_shared_tokens(self, sequences: list[Sequence]) -> int:
        """Return the number of context tokens that shared-prefix attention avoids reading again."""
        if sequences != self._shared_tokens_cache[0]:
            tables = sorted(sequence.block_tables.block_ids[0] for sequence in sequences)
            num_blocks = sum(_count_common_blocks(a, b) for a, b in pairwise(tables) if a[0] == b[0])
            self._shared_tokens_cache = sequences, num_blocks * self._profile.block_size
        return self._shared_tokens_cache[1]

    def _start_steps(self, steps: _StepRun) -> None:
        self._steps = steps
        end_s = steps.start_s + steps.num_steps * steps.step_s
        self._clock.call_later(max(end_s - self._clock.now_s, 0), partial(self._finish_steps, steps))

    def _finish_steps(self, steps: _StepRun) -> None:
        if steps is not self._steps:  # `wake_up` has replaced the run with a shorter one.
            return
        self._steps = None
        scheduler = self.scheduler
        for request, sequence in zip(steps.batch.output.requests, steps.batch.sequences, strict=True):
            if sequence.sampling_params and request.end == len(sequence.token_ids):
                sequence.token_ids += sequence.token_ids[-1:] * steps.num_steps
                if steps.num_steps > 1:
                    end = request.end + steps.num_steps - 1
                    scheduler.kv_cache_manager.allocate_slots(sequence.block_tables, end)
                    scheduler.advance_to(sequence, end)
                if sequence.num_remaining_tokens <= 0:
                    scheduler.finish_request(sequence)
            if (waiter := self._step_waiters.get(sequence)) and waiter[0]():
                del self._step_waiters[sequence]
                self._clock.call_later(0, waiter[1])
        self.wake_up()

    def _offload_blocks(self) -> None:
        """Offload instantly, on the assumption that the copies overlap the steps and never fall behind."""
        pool, store = self.pool, self.store
        num_awaited_blocks = self.scheduler.num_blocks_awaiting_offload
        if not (
            store and (num_blocks := self._offload_policy.get_num_blocks_to_offload(pool, num_awaited_blocks))
        ):
            return
        blocks = pool.acquire_eviction_candidates(num_blocks)
        keys, flags = list(map(pool.get_block_hash, blocks)), list(map(pool.has_retention_priority, blocks))
        lease = store.begin_write(keys, flags)
        retained_keys = {key for key, flag in zip(keys, flags, strict=True) if flag}
        store.end_write(lease, [0] * len(lease.slots), retained_keys, is_redundant=False)
        pool.release(blocks, is_offloaded=True)


def _count_steps_until_event(sequence: Sequence) -> int:
    """Return the number of steps until the next token that a client waits for: the first or the last."""
    return 1 if len(sequence.token_ids) == sequence.num_prompt_tokens else sequence.num_remaining_tokens


def _count_common_blocks(first: array[int], second: array[int]) -> int:
    """Bisection is valid because two block tables have no common block after they diverge."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda i: first[i] != second[i])
