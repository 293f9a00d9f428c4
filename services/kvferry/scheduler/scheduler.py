"""Decides which sequences hold KV blocks, and which tokens each step computes. It uses no tensors.

There are no prefill and decode phases. Each step advances `num_computed_tokens` toward a sequence's length.
Cache hits, loaded KV, forced tokens and accepted draft tokens only change one of those two numbers.
"""

from array import array
from bisect import insort
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

from msgspec import structs

from kvferry.core.hashing import compute_block_hashes
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import PrefillReport, SamplingParams, WorkerStats
from kvferry.core.trace import now_us
from kvferry.kv_cache.eviction import is_reuse_likely
from kvferry.kv_cache.manager import BlockLease, KVCacheManager, PrefixCacheHit
from kvferry.scheduler.output import ScheduledRequest, SchedulerOutput
from kvferry.scheduler.policy import FairSharePolicy, SchedulerConfig, SchedulingPolicy
from kvferry.scheduler.sequence import Sequence, SequenceStatus

_BACKLOG_DRAIN_STEPS = 10  # Mixed batches grow to prefill the admitted prompts in about this many steps.
_MAX_REMOTE_KV_POOL_FRACTION = 0.25  # The fraction of the pool that may be allocated and waiting for KV.
_MAX_PRIORITY_OFFSET_US = 30e6  # A priority shifts the arrival time by less than this, to prevent starvation.
_BYPASS_TIMEOUT_US = 10e6  # For this long, cached sequences may bypass one that lacks memory.
_MAX_BYPASS_CANDIDATES = 32
_MIN_BYPASS_HIT_RATIO = 0.75
_OFFLOAD_WAIT_TIMEOUT_US = 0.25e6


class ScheduledBatch(NamedTuple):
    output: SchedulerOutput
    sequences: list[Sequence]  # The sequence of each of `output.requests`.


class OffloadBackend(Protocol):
    """The scheduler's view of the host and disk tiers."""

    @property
    def can_offload(self) -> bool:
        """Whether the tiers accept blocks now, so that an admission may wait for them."""

    def find_match_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Return the block index in [start, end] up to which loading is faster than computing."""


@dataclass(slots=True)
class _Backlog:
    """Counts one tenant's admitted tokens that have no KV yet."""

    running: int = 0
    waiting_for_kv: int = 0
    waiting_for_kv_prefill_only: int = 0

    def add(self, sequence: Sequence) -> None:
        num_tokens = sequence.num_uncomputed_tokens
        if sequence.status is SequenceStatus.RUNNING:
            self.running += num_tokens
        else:
            self.waiting_for_kv += num_tokens
            self.waiting_for_kv_prefill_only += num_tokens if sequence.sampling_params is None else 0


class Scheduler:
    """Orders the sequences of each tenant by priority and arrival. `policy` decides between tenants."""

    def __init__(
        self,
        kv_cache_manager: KVCacheManager,
        config: SchedulerConfig,
        offload_backend: OffloadBackend | None = None,
        clock: Callable[[], int] = now_us,
        policy: SchedulingPolicy | None = None,
    ) -> None:
        self.kv_cache_manager = kv_cache_manager
        self.block_pool = kv_cache_manager.block_pool
        self.config = config
        self.running: list[Sequence] = []  # In queue order, as are the other lists of sequences.
        self.waiting_for_kv: list[Sequence] = []
        self.holding_kv: list[Sequence] = []
        self.num_preemptions = 0
        self.num_missing_blocks = 0  # The number of blocks that the last step could not allocate.
        self.num_blocks_awaiting_offload = 0  # An admission is waiting for this many reclaimable blocks.
        self.has_seen_reuse = False
        self._offload_backend = offload_backend
        self._clock = clock
        self._policy = policy or FairSharePolicy(config, clock)
        # Both have a key for exactly the tenants that have a sequence.
        self._waiting: dict[str, list[Sequence]] = {}
        self._admitted: dict[str, list[Sequence]] = {}
        self._lease_entries: dict[BlockLease, Sequence] = {}
        self._preempted_tenants: set[str] = set()  # Those that lost a sequence in this step.
        self._is_memory_awaited = False  # A tenant that was considered earlier in this step lacks memory.
        self._offload_deadline_us: float | None = None
        self._sequences_to_cache: list[Sequence] = []
        self._output = SchedulerOutput([])  # The next result of `schedule`.
        self._scheduled: list[Sequence] = []

    @property
    def unfinished_sequences(self) -> list[Sequence]:
        waiting = chain.from_iterable(self._waiting.values())
        return [*waiting, *self.waiting_for_kv, *self.holding_kv, *self.running]

    @property
    def num_reserved_blocks(self) -> int:
        """The number of available blocks that the admitted sequences are about to allocate."""
        admitted = self.running + self.waiting_for_kv + self.holding_kv
        return sum([sequence.num_reserved_blocks for sequence in admitted])

    def make_stats(self, engine_stats: WorkerStats) -> WorkerStats:
        """Return a copy of `engine_stats` that includes the state of the queues and the block pool."""
        sequences = self.unfinished_sequences
        local = [s for s in sequences if s.sampling_params is None or not s.needs_remote_kv]
        return structs.replace(
            engine_stats,
            running=len(self.running),
            waiting=len(sequences) - len(self.running),
            pending_prefill_tokens=sum(max(s.num_prompt_tokens - s.num_computed_tokens, 0) for s in local),
            blocks_total=self.block_pool.num_total_blocks,
            blocks_in_use=self.block_pool.num_used_blocks,
            blocks_cached=self.block_pool.num_evictable_blocks,
            preemptions=self.num_preemptions,
        )

    def create_sequence(
        self,
        request_id: str,
        token_ids: array[int],
        root_hash: bytes,
        sampling_params: SamplingParams | None,
        block_hashes: list[bytes] | None = None,
    ) -> Sequence:
        """Return a sequence for `add_request`. If `block_hashes` is None, they are computed."""
        block_size = self.kv_cache_manager.block_size
        if block_hashes is None:
            block_hashes = compute_block_hashes(root_hash, token_ids, block_size)
        return Sequence(
            request_id=request_id,
            token_ids=token_ids,
            root_hash=root_hash,
            block_hashes=block_hashes,
            block_tables=self.kv_cache_manager.create_block_tables(),
            block_size=block_size,
            sampling_params=sampling_params,
            arrival_us=self._clock(),
        )

    def add_request(self, sequence: Sequence) -> None:
        self._set_status(sequence, SequenceStatus.WAITING)

    def resume_request(self, sequence: Sequence) -> None:
        """Stop waiting for remote KV, and compute the tokens of `sequence` that still have none."""
        sequence.needs_remote_kv = False
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            is_computed = sequence.sampling_params is None and not sequence.num_uncomputed_tokens
            self._set_status(sequence, SequenceStatus.HOLDING_KV if is_computed else SequenceStatus.RUNNING)

    def finish_request(self, sequence: Sequence) -> None:
        """Remove `sequence` from the queues. Free its blocks, unless `keep_blocks_on_finish` is set."""
        if sequence.status is not SequenceStatus.FINISHED:
            self._set_status(sequence, SequenceStatus.FINISHED)
            self._output.finished_ids.append(sequence.request_id)
            if sequence.is_reuse_likely:
                self.kv_cache_manager.raise_retention_priority(sequence.block_hashes)
        if not sequence.keep_blocks_on_finish:
            self.free_blocks(sequence)

    def free_blocks(self, sequence: Sequence) -> None:
        """Free the blocks of a finished `sequence`."""
        self.kv_cache_manager.free(sequence.block_tables)

    def add_lease(self, lease: BlockLease, num_blocks: int, tenant: str, priority: int) -> None:
        """Queue an empty `lease` for `num_blocks` blocks. Once admitted, it is never preempted.

        The lease competes for a slot and for memory as a prompt of that size would, so its queue entry is a
        prefill-only sequence that shares the lease's block tables and is never run.
        """
        token_ids = array("i", [0]) * (num_blocks * lease.block_size)
        entry = self._lease_entries[lease] = self.create_sequence(lease.request_id, token_ids, b"", None, [])
        entry.block_tables, entry.tenant, entry.priority = lease.block_tables, tenant, priority
        entry.needs_remote_kv = True
        self.add_request(entry)

    def release_lease(self, lease: BlockLease) -> None:
        """Free the blocks of a lease from `add_lease` or from `KVCacheManager.lease_cached_prefix`."""
        if entry := self._lease_entries.pop(lease, None):
            self._set_status(entry, SequenceStatus.FINISHED)
        self.kv_cache_manager.free(lease.block_tables)

    def schedule(self) -> ScheduledBatch:
        self.num_missing_blocks = self.num_blocks_awaiting_offload = 0
        self._preempted_tenants.clear()
        paused: Collection[Sequence] = ()
        if len(self._admitted) > 1 and self.block_pool.num_used_blocks > self.config.max_decode_blocks:
            paused = self._policy.select_paused_decodes(self._admitted)
        self._schedule_decodes(paused)
        self._admit_waiting()
        if self._preempted_tenants:
            self._unschedule_preempted()
        self._schedule_prefills(paused)
        # Cache blocks last, so that no sequence starts from a recurrent state that the same step writes.
        while self._sequences_to_cache:
            self.cache_full_blocks(self._sequences_to_cache.pop())
        batch = ScheduledBatch(self._output, self._scheduled)
        self._output, self._scheduled = SchedulerOutput([]), []
        return batch

    def add_draft_tokens(
        self, sequence: Sequence, request: ScheduledRequest, draft_token_ids: list[int]
    ) -> None:
        """Add `draft_token_ids` to `request` if blocks are available. Draft tokens cause no preemption."""
        manager, tables, num_drafts = self.kv_cache_manager, sequence.block_tables, len(draft_token_ids)
        if manager.allocate_slots(tables, request.end + num_drafts) and (
            not manager.windowed_groups
            or manager.allocate_window_blocks(tables, request.start, request.end, num_drafts)
        ):
            request.draft_token_ids = draft_token_ids

    def accept_draft_tokens(self, sequence: Sequence, num_accepted: int) -> None:
        """Count the KV of `num_accepted` draft tokens as computed.

        A recurrent state cannot be rolled back, so it excludes draft tokens and the next step repeats them.
        """
        if not self.kv_cache_manager.has_recurrent_state:
            sequence.num_computed_tokens += num_accepted

    def advance_to(self, sequence: Sequence, num_tokens: int) -> None:
        """Record that the first `num_tokens` have KV, which was loaded or computed outside `schedule`."""
        sequence.num_computed_tokens = num_tokens
        self.cache_full_blocks(sequence)

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Add to the prefix cache each full block of `sequence` whose tokens are known and computed."""
        num_blocks = min(sequence.num_computed_tokens, len(sequence.token_ids)) // sequence.block_size
        sequence.extend_block_hashes(num_blocks)
        self.kv_cache_manager.cache_full_blocks(
            sequence.block_tables, sequence.block_hashes, min(num_blocks, sequence.max_cacheable_blocks)
        )

    def _schedule_decodes(self, paused: Collection[Sequence]) -> None:
        """Allocate blocks for all tokens of each running sequence, and schedule those that lack one token."""
        allocate_slots = self.kv_cache_manager.allocate_slots
        has_windows, running = bool(self.kv_cache_manager.windowed_groups), SequenceStatus.RUNNING
        for sequence in [s for s in self.running if s not in paused] if paused else list(self.running):
            if sequence.sampling_params is not None and sequence.num_remaining_tokens <= 0:
                continue  # Its last token is in flight.
            num_tokens = sequence.num_tokens
            while sequence.status is running and not (
                allocate_slots(sequence.block_tables, num_tokens)
                and (not has_windows or self._allocate_window_blocks(sequence, 1))
            ):
                self._preempt_for_blocks(self._policy.select_growth_victim(self._admitted, sequence.tenant))
            if sequence.status is running and num_tokens - sequence.num_computed_tokens == 1:
                self._schedule_tokens(sequence, num_tokens)

    def _unschedule_preempted(self) -> None:
        """Remove from the step the decodes that were preempted after they had been scheduled."""
        indices = [i for i, s in enumerate(self._scheduled) if s.status is not SequenceStatus.WAITING]
        self._output.requests = [self._output.requests[index] for index in indices]
        self._scheduled = [self._scheduled[index] for index in indices]

    def _schedule_prefills(self, paused: Collection[Sequence]) -> None:
        """Add prefill chunks to the step, which so far contains only decodes."""
        # A sequence that has its last token may still be running, until its grammar has checked that token.
        prefills = [
            sequence
            for sequence in self.running
            if len(sequence.token_ids) > sequence.num_computed_tokens
            and (sequence.sampling_params is None or sequence.num_remaining_tokens > 0)
            and sequence not in paused
        ]
        if not prefills:
            return
        decodes = list(self._scheduled)
        budget = self._get_prefill_budget(len(decodes), sum(s.num_uncomputed_tokens for s in prefills))
        for sequence, max_tokens in self._policy.divide_prefill_budget(prefills, decodes, budget):
            if budget > 0 and (limit := self._allocate_prefill_windows(sequence, min(budget, max_tokens))):
                num_tokens = min(sequence.num_tokens - sequence.num_computed_tokens, limit)
                self._schedule_tokens(sequence, sequence.num_computed_tokens + num_tokens)
                budget -= num_tokens

    def _get_prefill_budget(self, num_decodes: int, num_backlog_tokens: int) -> int:
        """Return the number of prompt tokens to add to a step that has `num_decodes` decodes."""
        alignment, max_tokens = self.config.token_alignment, self.config.max_num_batched_tokens
        if not num_decodes:
            # Use steps of equal size, because a short last step would read all weights for few tokens.
            num_steps = max(ceil_div(num_backlog_tokens, max_tokens), 1)
            return min(ceil_div(num_backlog_tokens, num_steps * alignment) * alignment, max_tokens)
        num_tokens = max(
            self.config.mixed_batch_tokens,
            num_decodes + alignment,
            num_backlog_tokens // _BACKLOG_DRAIN_STEPS,
        )
        num_tokens = min(num_tokens, max_tokens, num_decodes + num_backlog_tokens)
        # The tokens of a partial matrix tile cost almost nothing if they are deferred to the next step.
        remainder = num_tokens % alignment
        if num_tokens - remainder > num_decodes and remainder < alignment * 7 // 8:
            num_tokens -= remainder
        return num_tokens - num_decodes

    def _allocate_prefill_windows(self, sequence: Sequence, num_tokens: int) -> int:
        """Allocate window blocks for a chunk of up to `num_tokens`, and return the size that they cover.

        The chunk shrinks if it would otherwise take blocks that are reserved for other sequences.
        """
        if not self.kv_cache_manager.windowed_groups:
            return num_tokens
        min_available = self.num_reserved_blocks - sequence.num_reserved_blocks
        if not self._allocate_window_blocks(sequence, num_tokens, min_available):
            self.num_missing_blocks += sequence.block_tables.num_headroom_blocks
            num_free_slots = sequence.block_size - sequence.num_computed_tokens % sequence.block_size
            while num_tokens and not self._allocate_window_blocks(sequence, num_tokens, min_available):
                num_tokens = max(num_tokens // 2, num_free_slots) if num_tokens > num_free_slots else 0
        return num_tokens

    def _allocate_window_blocks(self, sequence: Sequence, num_tokens: int, min_available: int = 0) -> bool:
        self.cache_full_blocks(sequence)
        start = sequence.num_computed_tokens
        end = min(start + num_tokens, sequence.num_tokens)
        return self.kv_cache_manager.allocate_window_blocks(
            sequence.block_tables, start, end, min_available_blocks=min_available
        )

    def _schedule_tokens(self, sequence: Sequence, end: int) -> None:
        """Add the uncomputed tokens of `sequence` before position `end` to the step."""
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        self._output.requests.append(sequence.create_scheduled_request(start, end))
        self._scheduled.append(sequence)
        if end - start > 1 or end % sequence.block_size == 0:
            self._sequences_to_cache.append(sequence)
        if sequence.sampling_params is None:
            self._output.prefill_only_ids.append(sequence.request_id)
            if end == len(sequence.token_ids):
                self._set_status(sequence, SequenceStatus.HOLDING_KV)

    def _admit_waiting(self) -> None:
        """Admit one sequence at a time, always for the tenant that holds the fewest slots."""
        self._is_memory_awaited = False
        admissions = {
            tenant: self._admit_for_tenant(tenant) for tenant, queue in self._waiting.items() if queue
        }
        while admissions:
            tenant = min(admissions, key=self._get_admission_order)
            if next(admissions[tenant], None) is None or not self._waiting[tenant]:
                del admissions[tenant]

    def _get_admission_order(self, tenant: str) -> tuple[int, int]:
        return len(self._admitted[tenant]), self._waiting[tenant][0].arrival_us

    def _admit_for_tenant(self, tenant: str) -> Iterator[Sequence]:
        """Admit sequences of `tenant`, and yield after each. Blocks are reserved for the whole prompt.

        When memory is short, sequences whose KV is nearly all cached may bypass those that would evict it.
        """
        if not self._can_admit(tenant):
            return
        manager, backlog = self.kv_cache_manager, _Backlog()
        for sequence in self._admitted[tenant]:
            if len(sequence.token_ids) > sequence.num_computed_tokens:
                backlog.add(sequence)
        queue = list(self._waiting[tenant])
        last_index, is_blocked = len(queue), False
        for index, sequence in enumerate(queue):
            if index > last_index:
                break
            if not self._is_backlog_within_limit(sequence, backlog) or _is_waiting_for_prefix(sequence):
                continue
            num_tokens, num_reusable = len(sequence.token_ids), sequence.num_reusable_blocks
            hit = manager.find_longest_cache_hit(sequence.block_hashes[:num_reusable])
            if hit.num_blocks < num_reusable and self._wait_for_prefix_producer(sequence, hit.num_blocks):
                continue
            if is_blocked and hit.num_blocks < _MIN_BYPASS_HIT_RATIO * sequence.get_num_blocks(num_tokens):
                continue
            num_required = manager.get_num_blocks_to_allocate(hit, num_tokens)
            if self._is_memory_awaited and not self._policy.is_within_share(
                self._admitted, tenant, num_required, self.block_pool.num_total_blocks
            ):
                break
            if (num_missing := self._reclaim_blocks(tenant, num_required, may_preempt=not is_blocked)) > 0:
                if not is_blocked:
                    is_blocked = True
                    self.num_missing_blocks += num_missing
                    may_bypass = self._clock() - sequence.arrival_us < _BYPASS_TIMEOUT_US
                    last_index = index + (_MAX_BYPASS_CANDIDATES if may_bypass else 0)
                continue
            num_new_blocks = manager.get_min_num_blocks(num_tokens - hit.num_blocks * sequence.block_size)
            if self._must_wait_for_offload(min(num_new_blocks, num_required)):
                is_blocked = True
                break
            if self._reclaim_slot(tenant):
                self._admit_sequence(sequence, hit)
                backlog.add(sequence)
                yield sequence
                if not self._can_admit(tenant):
                    break
        self._is_memory_awaited |= is_blocked

    def _can_admit(self, tenant: str) -> bool:
        """A preempted sequence may have a token in flight, so its tenant is skipped until the next step."""
        return tenant not in self._preempted_tenants and (
            self._has_free_slot() or self._policy.select_slot_victim(self._admitted, tenant) is not None
        )

    def _has_free_slot(self) -> bool:
        return len(self.running) + len(self.waiting_for_kv) + len(self.holding_kv) < self.config.max_num_seqs

    def _reclaim_slot(self, tenant: str) -> bool:
        """Preempt another tenant's sequence if no slot is free. Return whether one is free now."""
        if not self._has_free_slot() and (victim := self._policy.select_slot_victim(self._admitted, tenant)):
            self._preempt(victim)
        return self._has_free_slot()

    def _reclaim_blocks(self, tenant: str, num_required: int, may_preempt: bool) -> int:
        """Preempt other tenants' sequences if too few blocks are available. Return how many are missing."""
        num_missing = num_required + self.num_reserved_blocks - self.block_pool.num_available_blocks
        if num_missing <= 0 or not may_preempt or len(self._admitted) == 1:
            return num_missing
        for victim in self._policy.select_block_victims(
            self._admitted, tenant, num_required, num_missing, self.block_pool.num_total_blocks
        ):
            self._preempt_for_blocks(victim)
        return num_required + self.num_reserved_blocks - self.block_pool.num_available_blocks

    def _admit_sequence(self, sequence: Sequence, hit: PrefixCacheHit) -> None:
        """Allocate the blocks of a new or preempted `sequence`, and decide whether it waits for KV."""
        self._policy.record_admission(self._admitted, sequence.tenant)
        self._output.admitted_ids.append(sequence.request_id)
        num_tokens, num_reusable = len(sequence.token_ids), sequence.num_reusable_blocks
        self.kv_cache_manager.acquire_cache_hit(sequence.block_tables, hit, [num_reusable])
        self.kv_cache_manager.reserve_blocks(sequence.block_tables, num_tokens)
        if sequence in self._lease_entries.values():
            sequence.num_computed_tokens = num_tokens
            return self._set_status(sequence, SequenceStatus.HOLDING_KV)
        sequence.num_computed_tokens = hit.num_blocks * sequence.block_size
        if num_tokens == sequence.num_prompt_tokens and sequence.prefill_report is None:
            sequence.prefill_report = PrefillReport(
                cached_tokens=sequence.num_computed_tokens,
                remote_tokens=0,
                local_tokens=0,
                queue_us=self._clock() - sequence.arrival_us,
            )
        match_end = hit.num_blocks
        if self._offload_backend is not None:
            match_end = self._offload_backend.find_match_end(sequence, hit.num_blocks, num_reusable)
        self.has_seen_reuse |= match_end > 0
        sequence.is_reuse_likely = is_reuse_likely(match_end * sequence.block_size, num_tokens)
        if sequence.num_computed_tokens == sequence.num_tokens:
            self._set_status(sequence, SequenceStatus.HOLDING_KV)
        elif sequence.needs_remote_kv or match_end > hit.num_blocks:
            self._set_status(sequence, SequenceStatus.WAITING_FOR_REMOTE_KV)
        else:
            self._set_status(sequence, SequenceStatus.RUNNING)

    def _must_wait_for_offload(self, num_blocks: int) -> bool:
        """Return whether allocating `num_blocks` must wait, because it would evict KV that has no copy.

        If the workload has never reused a block, the wait ends after `_OFFLOAD_WAIT_TIMEOUT_US`.
        """
        backend = self._offload_backend
        if backend is None or not backend.can_offload or num_blocks <= self.block_pool.num_reclaimable_blocks:
            self._offload_deadline_us = None
            return False
        self._offload_deadline_us = self._offload_deadline_us or self._clock() + _OFFLOAD_WAIT_TIMEOUT_US
        if self.has_seen_reuse or not self.running or self._clock() < self._offload_deadline_us:
            self.num_blocks_awaiting_offload = max(self.num_blocks_awaiting_offload, num_blocks)
            return True
        return False

    def _is_backlog_within_limit(self, sequence: Sequence, backlog: _Backlog) -> bool:
        if not sequence.needs_remote_kv:
            return backlog.running < self.config.max_num_batched_tokens
        if sequence.sampling_params is None:  # Prompts that another worker is prefilling do not count.
            return backlog.running + backlog.waiting_for_kv_prefill_only < self.config.max_num_batched_tokens
        return (
            backlog.waiting_for_kv * len(self._admitted)
            <= _MAX_REMOTE_KV_POOL_FRACTION * self.block_pool.num_total_blocks * sequence.block_size
        )

    def _wait_for_prefix_producer(self, sequence: Sequence, index: int) -> bool:
        """Wait for a sequence that is about to produce block `index`, so that it is computed once."""
        required_hash, end = sequence.block_hashes[index : index + 1], (index + 1) * sequence.block_size
        for other in self.waiting_for_kv + self.running:
            if (
                other.block_hashes[index : index + 1] == required_hash
                and other.num_computed_tokens < end
                and _is_prefilling(other)
            ):
                sequence.prefix_producer = other
                return True
        return False

    def _preempt_for_blocks(self, sequence: Sequence) -> None:
        self.num_missing_blocks += len(sequence.block_tables)
        self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self._preempted_tenants.add(sequence.tenant)
        self._output.preempted_ids.append(sequence.request_id)
        self.kv_cache_manager.free(sequence.block_tables)
        sequence.num_computed_tokens = 0
        self._set_status(sequence, SequenceStatus.WAITING)

    def _set_status(self, sequence: Sequence, status: SequenceStatus) -> None:
        tenant = sequence.tenant
        waiting, admitted = self._waiting.setdefault(tenant, []), self._admitted.setdefault(tenant, [])
        queues = {
            SequenceStatus.WAITING: [waiting],
            SequenceStatus.WAITING_FOR_REMOTE_KV: [self.waiting_for_kv, admitted],
            SequenceStatus.RUNNING: [self.running, admitted],
            SequenceStatus.HOLDING_KV: [self.holding_kv, admitted],
            SequenceStatus.FINISHED: [],
        }
        for queue in queues[sequence.status]:
            if sequence in queue:  # A new sequence is WAITING before it is added.
                queue.remove(sequence)
        sequence.status, sequence.prefix_producer = status, None
        for queue in queues[status]:
            insort(queue, sequence, key=_get_queue_order)
        if not (waiting or admitted):
            del self._waiting[tenant], self._admitted[tenant]
            self._policy.record_departure(tenant)


def _get_queue_order(sequence: Sequence) -> float:
    return sequence.arrival_us + _MAX_PRIORITY_OFFSET_US * sequence.priority / (abs(sequence.priority) + 1)


def _is_prefilling(sequence: Sequence) -> bool:
    is_active = sequence.status in (SequenceStatus.WAITING_FOR_REMOTE_KV, SequenceStatus.RUNNING)
    return is_active and sequence.num_uncomputed_tokens > (sequence.sampling_params is not None)


def _is_waiting_for_prefix(sequence: Sequence) -> bool:
    producer = sequence.prefix_producer
    if producer is None or not _is_prefilling(producer):
        return False
    index = producer.num_computed_tokens // producer.block_size
    return producer.block_hashes[index : index + 1] == sequence.block_hashes[index : index + 1]
