"""How a worker divides sequence slots, KV blocks and prefill tokens among tenants.

The scheduler orders the sequences of one tenant. Every decision between two tenants is made here.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvferry.core.messages import DEFAULT_TENANT
from kvferry.kv_cache.block_table import NULL_BLOCK
from kvferry.scheduler.sequence import Sequence, SequenceStatus

_USAGE_HALF_LIFE_US = 2e6
_STARVATION_TIMEOUT_US = 10e6
_MIN_CHUNK_TOKENS = 32  # The lowest limit on a step's first prefill chunk, however long its context is.

# The sequences of each tenant that hold a slot, in queue order. A tenant that only waits has an empty list.
type AdmittedSequences = Mapping[str, list[Sequence]]


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int  # The token limit of one step.
    # The target size of a step that contains decodes. Decode steps are memory-bound, so a small prefill chunk
    # adds little latency.
    mixed_batch_tokens: int
    token_alignment: int = 1  # Matrix products are fastest on a multiple of this many tokens.
    # The context length at which a token's attention takes as long as its matrix products.
    attention_parity_tokens: int = 1 << 14
    # The most KV blocks that one tenant's decodes read in a step that a smaller tenant waits for.
    max_decode_blocks: int = 1 << 62
    # Limits a step's cost, in tokens, on a server with several tenants: one that arrives waits for the step.
    max_multi_tenant_step_cost: int = 1 << 62


class SchedulingPolicy(Protocol):
    """Selects tenants and sequences. It changes neither the queues nor the block pool."""

    def select_slot_victim(self, admitted: AdmittedSequences, tenant: str) -> Sequence | None:
        """Return the running sequence to preempt so that `tenant` gets a slot, if it is entitled to one."""

    def select_block_victims(
        self, admitted: AdmittedSequences, tenant: str, num_required: int, num_missing: int, num_total: int
    ) -> list[Sequence]:
        """Return running sequences that free `num_missing` blocks for a sequence that needs `num_required`.

        The list is empty if `tenant` is not entitled to that many of the pool's `num_total` blocks.
        """

    def select_growth_victim(self, admitted: AdmittedSequences, tenant: str) -> Sequence:
        """Return the running sequence to preempt when a running sequence of `tenant` gets no block."""

    def is_within_share(
        self, admitted: AdmittedSequences, tenant: str, num_required: int, num_total: int
    ) -> bool:
        """Whether `tenant` may take `num_required` blocks while another tenant waits for memory."""

    def select_paused_decodes(self, admitted: AdmittedSequences) -> Collection[Sequence]:
        """Return the decoding sequences that skip this step."""

    def record_admission(self, admitted: AdmittedSequences, tenant: str) -> None:
        """Called before a sequence of `tenant` is added to `admitted`."""

    def record_departure(self, tenant: str) -> None:
        """Called when the last sequence of `tenant` has finished."""

    def divide_prefill_budget(
        self, prefills: list[Sequence], decodes: Collection[Sequence], budget: int
    ) -> Iterable[tuple[Sequence, int]]:
        """Yield `prefills` in scheduling order, each with a limit on its chunk.

        The caller advances a sequence's `num_computed_tokens` before it takes the next item.
        """


@dataclass(slots=True)
class _TenantState:
    prefill_cost: float = 0.0  # Decays exponentially from `updated_us`.
    updated_us: int = 0
    next_decode_index: int = 0
    blocked_since_us: int | None = None  # Set while it lacks the memory for a first sequence.
    was_starved: bool = False  # Its first sequence waited `_STARVATION_TIMEOUT_US`, so it is preempted last.


class FairSharePolicy:
    """Max-min fairness for slots and KV blocks. Prefill goes to the tenant with the least recent usage."""

    def __init__(self, config: SchedulerConfig, clock: Callable[[], int]) -> None:
        self._config = config
        self._clock = clock
        self._tenants: defaultdict[str, _TenantState] = defaultdict(_TenantState)

    def select_slot_victim(self, admitted: AdmittedSequences, tenant: str) -> Sequence | None:
        # At a difference of one slot, a preemption would only reverse the imbalance.
        larger = [sequences for sequences in admitted.values() if len(sequences) > len(admitted[tenant]) + 1]
        candidates = map(_find_last_running, sorted(larger, key=len, reverse=True))
        return next(filter(None, candidates), None)

    def select_block_victims(
        self, admitted: AdmittedSequences, tenant: str, num_required: int, num_missing: int, num_total: int
    ) -> list[Sequence]:
        if not self.is_within_share(admitted, tenant, num_required, num_total):
            return []
        state, is_first = self._tenants[tenant], not admitted[tenant]
        if is_first and state.blocked_since_us is None:
            state.blocked_since_us = self._clock()
        is_starved = is_first and self._is_starved(state)
        num_target = _count_blocks(admitted[tenant]) + num_required
        usages = {name: _BlockUsage(sequences) for name, sequences in admitted.items() if name != tenant}

        def is_preemptible(name: str) -> bool:
            usage = usages[name]
            if not usage.running:
                return False
            if usage.num_sequences > 1:
                return is_starved or usage.num_blocks > num_target
            return usage.num_blocks > num_target and (is_first or not self._tenants[name].was_starved)

        victims = []
        while num_missing > 0:
            candidates = [usages[name] for name in usages if is_preemptible(name)]
            if not candidates:
                return []
            largest = max(candidates, key=lambda usage: usage.num_blocks)
            victims.append(largest.running[-1])
            num_missing -= largest.remove_last_running()
        return victims

    def select_growth_victim(self, admitted: AdmittedSequences, tenant: str) -> Sequence:
        def get_victim_order(victim: Sequence) -> tuple[bool, int]:
            sequences = admitted[victim.tenant]
            is_exempt = self._tenants[victim.tenant].was_starved and len(sequences) == 1
            return not (is_exempt and len(admitted[tenant]) > 1), _count_blocks(sequences)

        candidates = list(filter(None, map(_find_last_running, admitted.values())))
        return max(candidates, key=get_victim_order) if len(candidates) > 1 else candidates[0]

    def is_within_share(
        self, admitted: AdmittedSequences, tenant: str, num_required: int, num_total: int
    ) -> bool:
        sequences = admitted[tenant]
        return not sequences or _count_blocks(sequences) + num_required <= num_total / len(admitted)

    def select_paused_decodes(self, admitted: AdmittedSequences) -> Collection[Sequence]:
        """A tenant whose decodes read more than `max_decode_blocks` runs a rotating part of them."""
        max_blocks = self._config.max_decode_blocks
        oversized: dict[str, tuple[list[Sequence], int]] = {}
        has_protected_tenant = False
        for tenant, sequences in admitted.items():
            decodes = [
                sequence
                for sequence in sequences
                if sequence.status is SequenceStatus.RUNNING
                and len(sequence.token_ids) - sequence.num_computed_tokens <= 1
            ]
            if (num_blocks := _count_blocks(decodes)) > max_blocks:
                oversized[tenant] = decodes, num_blocks
            elif decodes:
                has_protected_tenant |= self._is_small_batch(len(decodes))
        paused: set[Sequence] = set()
        for tenant, (decodes, num_blocks) in oversized.items() if has_protected_tenant else ():
            state, num_scheduled = self._tenants[tenant], max(len(decodes) * max_blocks // num_blocks, 1)
            start = state.next_decode_index % len(decodes)
            paused.update((decodes[start:] + decodes[:start])[num_scheduled:])
            state.next_decode_index = start + num_scheduled
        return paused

    def record_admission(self, admitted: AdmittedSequences, tenant: str) -> None:
        if not admitted[tenant]:
            state = self._tenants[tenant]
            state.was_starved, state.blocked_since_us = self._is_starved(state), None

    def record_departure(self, tenant: str) -> None:
        self._tenants[tenant].blocked_since_us = None

    def divide_prefill_budget(
        self, prefills: list[Sequence], decodes: Collection[Sequence], budget: int
    ) -> Iterable[tuple[Sequence, int]]:
        """A token's cost is 1 for its matrix products, plus its attention in the same unit.

        A step's cost is at most `max_num_batched_tokens` and `max_multi_tenant_step_cost`. It is
        at most that of two full decode batches if another tenant is waiting for the step's tokens.
        """
        by_tenant = defaultdict(list)
        for sequence in prefills:
            by_tenant[sequence.tenant].append(sequence)
        if DEFAULT_TENANT in by_tenant and len(by_tenant) == 1:
            yield from ((sequence, budget) for sequence in prefills)
            return
        config, step_cost = self._config, float(len(decodes))
        shared_step_cost = max(2 * config.max_num_seqs, config.token_alignment)
        decode_counts = Counter(sequence.tenant for sequence in decodes)
        protected = {name for name, count in decode_counts.items() if self._is_small_batch(count)}
        max_step_cost = min(config.max_num_batched_tokens, config.max_multi_tenant_step_cost)
        for tenant in sorted(by_tenant, key=self._decay_prefill_cost):
            max_cost = shared_step_cost if protected - {tenant} else max_step_cost
            for sequence in by_tenant[tenant]:
                start = sequence.num_computed_tokens
                token_cost = 1 + start / config.attention_parity_tokens
                max_tokens = int((max_cost - step_cost) / token_cost)
                if step_cost == len(decodes):
                    max_tokens = max(max_tokens, _MIN_CHUNK_TOKENS)
                if max_tokens <= 0:
                    break
                yield sequence, max_tokens
                chunk_cost = (sequence.num_computed_tokens - start) * token_cost
                step_cost += chunk_cost
                self._tenants[tenant].prefill_cost += chunk_cost
            protected.add(tenant)

    def _is_small_batch(self, num_decodes: int) -> bool:
        """Other tenants' work is not limited for a tenant that decodes in half of the slots or more."""
        return num_decodes < max(self._config.max_num_seqs / 2, 2)

    def _decay_prefill_cost(self, tenant: str) -> float:
        state, now_us = self._tenants[tenant], self._clock()
        state.prefill_cost *= 0.5 ** (max(now_us - state.updated_us, 0) / _USAGE_HALF_LIFE_US)
        state.updated_us = now_us
        return float(state.prefill_cost)

    def _is_starved(self, state: _TenantState) -> bool:
        since_us = state.blocked_since_us
        return since_us is not None and self._clock() - since_us >= _STARVATION_TIMEOUT_US


class _BlockUsage:
    """The blocks of one tenant's sequences. A block that several of them share counts once."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.running = [sequence for sequence in sequences if sequence.status is SequenceStatus.RUNNING]
        self.num_sequences = len(sequences)
        self._reference_counts = np.bincount(_get_block_ids(sequences))
        self.num_blocks = int(np.count_nonzero(self._reference_counts))

    def remove_last_running(self) -> int:
        """Return the number of blocks that preempting the last running sequence makes available."""
        sequence = self.running.pop()
        block_ids = _get_block_ids([sequence])
        self._reference_counts[block_ids] -= 1
        num_freed = len(block_ids) - int(np.count_nonzero(self._reference_counts[block_ids]))
        self.num_blocks -= num_freed
        self.num_sequences -= 1
        return num_freed + sequence.num_reserved_blocks


def _count_blocks(sequences: list[Sequence]) -> int:
    return int(np.count_nonzero(np.bincount(_get_block_ids(sequences))))


def _get_block_ids(sequences: list[Sequence]) -> npt.NDArray[np.int32]:
    tables = b"".join([table for sequence in sequences for table in sequence.block_tables.block_ids])
    block_ids = np.frombuffer(tables, np.int32)
    return block_ids.compress(block_ids != NULL_BLOCK)


def _find_last_running(sequences: list[Sequence]) -> Sequence | None:
    return next(
        (sequence for sequence in reversed(sequences) if sequence.status is SequenceStatus.RUNNING), None
    )
