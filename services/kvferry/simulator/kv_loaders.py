"""Simulated `KVLoader` implementations. They copy no data, and take the time that their link would."""

from dataclasses import dataclass
from typing import Protocol

from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_offload.store import OffloadStore, SlotLease
from kvferry.router.placement import KV_TRANSFER_OVERHEAD_S
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.sequence import Sequence
from kvferry.simulator.clock import SimulatedClock
from kvferry.simulator.profile import HardwareProfile
from kvferry.worker.kv_loaders.base import KVSource, LoadResult


class SimulatedLink:
    """Transfers KV at a fixed bandwidth, one transfer at a time."""

    def __init__(self, clock: SimulatedClock, gb_per_s: float, profile: HardwareProfile) -> None:
        self.tokens_per_s = gb_per_s * 1e9 / profile.kv_bytes_per_token
        self._clock = clock
        self._idle_at_s = 0.0

    async def transfer(self, num_tokens: float, overhead_s: float = 0.0) -> None:
        self._idle_at_s = max(self._idle_at_s, self._clock.now_s) + num_tokens / self.tokens_per_s
        await self._clock.sleep(overhead_s + (self._idle_at_s - self._clock.now_s))


@dataclass(frozen=True)
class SimulatedOffloadBackend:
    store: OffloadStore
    should_load: bool  # The offload policy's decision. It is constant, because the simulated rates are.
    can_offload: bool = True

    def find_match_end(self, sequence: Sequence, start: int, end: int) -> int:
        if not self.should_load:
            return start
        return start + len(self.store.pool.get_cached_blocks(sequence.block_hashes[start:end]))


@dataclass(frozen=True)
class SimulatedOffloadLoader:
    scheduler: Scheduler
    link: SimulatedLink
    backend: SimulatedOffloadBackend

    def can_load(self, sequence: Sequence) -> bool:
        return bool(self._find_keys(sequence))

    async def load(self, sequence: Sequence) -> LoadResult:
        store, keys = self.backend.store, self._find_keys(sequence)
        lease = SlotLease(keys, store.pool.get_cached_blocks(keys))
        num_tokens = len(keys) * sequence.block_size
        store.pool.acquire(lease.slots)
        await self.link.transfer(num_tokens)
        store.end_read(lease, copied=True, corrupted=False)
        self.scheduler.advance_to(sequence, sequence.num_computed_tokens + num_tokens)
        return LoadResult(KVSource.OFFLOAD, num_tokens)

    def _find_keys(self, sequence: Sequence) -> list[bytes]:
        start = sequence.num_computed_tokens // sequence.block_size
        end = self.backend.find_match_end(sequence, start, sequence.num_reusable_blocks)
        return sequence.block_hashes[start:end]


@dataclass(frozen=True)
class SimulatedPeerLoader:
    scheduler: Scheduler
    link: SimulatedLink
    peer_pool: BlockPool

    def can_load(self, sequence: Sequence) -> bool:
        return self._count_peer_tokens(sequence) > sequence.num_computed_tokens

    async def load(self, sequence: Sequence) -> LoadResult:
        end = self._count_peer_tokens(sequence)
        num_tokens = end - sequence.num_computed_tokens
        await self.link.transfer(num_tokens, KV_TRANSFER_OVERHEAD_S)
        self.scheduler.advance_to(sequence, end)
        return LoadResult(KVSource.PEER, num_tokens)

    def _count_peer_tokens(self, sequence: Sequence) -> int:
        block_hashes = sequence.block_hashes[: sequence.num_reusable_blocks]
        return len(self.peer_pool.get_cached_blocks(block_hashes)) * sequence.block_size


class PrefillProvider(Protocol):
    async def serve_prefill(self, request: Sequence) -> tuple[Sequence, float]:
        """Compute all but the last token of `request`. Return the sequence with that KV, and the seconds."""

    def finish_request(self, sequence: Sequence) -> None: ...


@dataclass(frozen=True)
class SimulatedRemotePrefillLoader:
    scheduler: Scheduler
    link: SimulatedLink
    prefill_worker: PrefillProvider

    def can_load(self, sequence: Sequence) -> bool:
        return sequence.num_uncomputed_tokens > 1

    async def load(self, sequence: Sequence) -> LoadResult:
        """The transfer of every chunk but the last overlaps the computation, up to the link's bandwidth."""
        start = sequence.num_computed_tokens
        remote, compute_s = await self.prefill_worker.serve_prefill(sequence)
        assert remote.prefill_report is not None
        num_tokens = len(remote.token_ids) - start
        num_pending_tokens = num_tokens - compute_s * self.link.tokens_per_s
        num_last_chunk_tokens = min(num_tokens, self.scheduler.config.max_num_batched_tokens)
        await self.link.transfer(max(num_pending_tokens, num_last_chunk_tokens), KV_TRANSFER_OVERHEAD_S)
        self.scheduler.advance_to(sequence, len(remote.token_ids))
        self.prefill_worker.finish_request(remote)
        num_cached_tokens = max(start, remote.prefill_report.cached_tokens)
        return LoadResult(KVSource.REMOTE_PREFILL, num_tokens, num_cached_tokens)
