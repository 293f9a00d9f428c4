"""Selection of a request's decode worker and of the source of its prompt KV. This module does no I/O.

A cost is the latency that a choice adds to this request and to the requests batched with it. Its unit is
the prefill time of one token, so the defaults need no measurement and apply to any device.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvferry.core.config import MAX_RESTORE_TIME_RATIO, PrefillPlacement, WorkerInfo
from kvferry.core.messages import WorkerStats
from kvferry.router.prefix_index import PrefixIndex, PrefixMatch

_CACHE_MISS_COST = 8.0  # A recomputed token also duplicates KV memory and delays later requests.
_DECODE_STALL_COST = 0.25  # The fraction of a prefill's duration that stalls each decoding sequence.
_CONTEXT_READ_COST = 0.25  # Reading one context token in every decode step.
_SEQUENCE_COST = 128.0  # One additional sequence in every decode step.
_HASH_AFFINITY_DISCOUNT = 0.25  # Per uncached token, on the worker that the block hash selects.
_DEFAULT_TRANSFER_COST = 0.125  # Transferring one token's KV, until the rate has been measured.
_SHORT_PROMPT_TOKENS = 64  # Up to this length, a KV transfer never saves time.
_MAX_PIGGYBACK_TOKENS = 200  # Prefill tokens that a memory-bound decode step computes at no extra cost.
_DEFAULT_SHORT_PROMPT_TOKENS = 512
KV_TRANSFER_OVERHEAD_S = 0.005  # The fixed cost of messages and receipt checks.
_PREFIX_MARKER_TOKENS = 1024  # The granularity at which active prefixes are tracked.


@dataclass(slots=True, eq=False)
class WorkerState:
    """A router's view of one worker: its latest stats, and in-flight requests that they may not include."""

    index: int
    info: WorkerInfo
    is_alive: bool = False
    stats: WorkerStats = field(default_factory=WorkerStats)
    num_sequences: int = 0  # In-flight sequences of this router.
    num_prefill_tokens: int = 0  # Prompt tokens of those sequences that this worker has yet to compute.
    prefix_markers: Counter[bytes] = field(default_factory=Counter)  # Reference counts, by marker hash.
    # The fixed cost of adding a request to this worker, then per-token costs by source of the KV.
    load_cost: float = 0.0
    prefill_cost: float = _CACHE_MISS_COST
    restore_cost: float = 0.0
    transfer_cost: float = 0.0
    context_read_cost: float = 0.0  # Per context token in decode, unless another sequence shares it.

    @property
    def num_backlog_tokens(self) -> int:
        return max(self.stats.pending_prefill_tokens, self.num_prefill_tokens)

    def update_stats(self, stats: WorkerStats) -> None:
        self.stats = stats
        self.add_load()

    def add_load(self, *, sequences: int = 0, prefill_tokens: int = 0) -> None:
        self.num_sequences += sequences
        self.num_prefill_tokens += prefill_tokens
        stats, rate = self.stats, self.stats.prefill_tokens_per_s
        batch_size = max(stats.running + stats.waiting, self.num_sequences)
        self.load_cost = self.num_backlog_tokens + _SEQUENCE_COST * batch_size
        self.prefill_cost = _CACHE_MISS_COST
        self.restore_cost = _get_transfer_cost(rate, stats.restore_tokens_per_s)
        self.transfer_cost = _CACHE_MISS_COST * _get_transfer_cost(rate, stats.transfer_tokens_per_s)
        if self.info.role == "decode":
            self.load_cost += _CONTEXT_READ_COST * stats.blocks_in_use * self.info.block_size
            self.prefill_cost += _DECODE_STALL_COST * batch_size
            self.context_read_cost = _CONTEXT_READ_COST * (batch_size + 1)


@dataclass(slots=True, eq=False)
class Placement:
    decode_worker: WorkerState
    prefill_worker: WorkerState | None = None  # None if the decode worker runs the prefill.
    peer_worker: WorkerState | None = None  # Supplies a longer prefix than the decode worker has cached.
    # Load accounted to the request: tokens to compute, reserved blocks and active prefix markers.
    num_prefill_tokens: int = 0
    reservations: list[tuple[int, Sequence[bytes]]] = field(default_factory=list)
    prefix_markers: Sequence[bytes] = ()


class WorkerSelector:
    """Select workers, and account for each request's load until the workers' own stats include it."""

    def __init__(
        self, workers: Sequence[WorkerState], index: PrefixIndex, prefill_at: PrefillPlacement
    ) -> None:
        self._workers = workers
        self._index = index
        self._active_prefixes = PrefixIndex(len(workers))  # Contains prefix markers only.
        self._prefill_at = prefill_at
        self._block_size = workers[0].info.block_size
        self._blocks_per_marker = max(_PREFIX_MARKER_TOKENS // self._block_size, 1)
        self.attach_stores()

    def add_worker(self) -> None:
        """Extend the indexes after a worker has been appended to the constructor's `workers`."""
        self._index.add_worker()
        self._active_prefixes.add_worker()

    def attach_stores(self) -> None:
        index_by_id = {worker.info.id: worker.index for worker in self._workers}
        for worker in self._workers:
            if worker.info.store in index_by_id:
                self._index.attach_store(worker.index, index_by_id[worker.info.store])

    def select_workers(
        self,
        decoders: Sequence[WorkerState],
        prefillers: Sequence[WorkerState],
        hashes: Sequence[bytes],
        num_tokens: int,
    ) -> Placement:
        """Select among live workers.

        The caller must pass the result to `finish_request` and `release_reservations`.
        """
        overlap = self._index.match_prefix(hashes)
        markers = hashes[self._blocks_per_marker - 1 :: self._blocks_per_marker]
        placement = self._choose_placement(decoders, prefillers, overlap, hashes, markers, num_tokens)
        decoder, prefiller, peer = placement.decode_worker, placement.prefill_worker, placement.peer_worker
        worker_indices = [worker.index for worker in (decoder, prefiller) if worker]
        num_cached_blocks = max(
            overlap.num_device_blocks[peer.index] if peer else 0,
            *(overlap.num_reachable_blocks[n] for n in worker_indices),
        )
        placement.num_prefill_tokens = num_tokens - self._block_size * num_cached_blocks
        placement.reservations = [
            (worker_index, hashes[overlap.num_device_blocks[worker_index] :])
            for worker_index in worker_indices
        ]
        placement.prefix_markers = markers
        for worker_index, blocks in placement.reservations:
            self._index.reserve_blocks(worker_index, blocks)
        self._active_prefixes.reserve_blocks(decoder.index, markers)
        decoder.prefix_markers.update(markers)
        decoder.add_load(sequences=1)
        (prefiller or decoder).add_load(prefill_tokens=placement.num_prefill_tokens)
        return placement

    def finish_prefill(self, placement: Placement) -> None:
        (placement.prefill_worker or placement.decode_worker).add_load(
            prefill_tokens=-placement.num_prefill_tokens
        )
        placement.num_prefill_tokens = 0

    def release_reservations(self, placement: Placement) -> None:
        """Release the reserved blocks, once the workers have had time to report them."""
        for worker_index, blocks in placement.reservations:
            self._index.release_blocks(worker_index, blocks)
        placement.reservations = []

    def finish_request(self, placement: Placement) -> None:
        self.finish_prefill(placement)
        decoder = placement.decode_worker
        decoder.add_load(sequences=-1)
        decoder.prefix_markers.subtract(placement.prefix_markers)
        unused = {marker for marker in placement.prefix_markers if not decoder.prefix_markers[marker]}
        for marker in unused:
            del decoder.prefix_markers[marker]
        self._active_prefixes.release_blocks(decoder.index, unused)

    def _choose_placement(
        self,
        decoders: Sequence[WorkerState],
        prefillers: Sequence[WorkerState],
        overlap: PrefixMatch,
        hashes: Sequence[bytes],
        markers: Sequence[bytes],
        num_tokens: int,
    ) -> Placement:
        max_device_blocks = max(overlap.num_device_blocks)
        peer = self._workers[overlap.num_device_blocks.index(max_device_blocks)]
        num_peer_blocks = self._index.count_reported_blocks(peer.index, hashes, max_device_blocks)
        num_shared_markers = self._active_prefixes.match_prefix(markers).num_device_blocks
        decoder = self._find_lowest_cost_worker(
            decoders, overlap, hashes, num_peer_blocks, num_shared_markers
        )
        placement, num_cached_tokens = (
            Placement(decoder),
            overlap.num_reachable_blocks[decoder.index] * self._block_size,
        )
        if _is_peer_transfer_faster(decoder, num_peer_blocks * self._block_size - num_cached_tokens):
            placement.peer_worker, num_cached_tokens = peer, num_peer_blocks * self._block_size
        if self._prefill_at == "auto":  # A prefill worker on the decode worker's device adds no compute.
            device = decoder.info.device
            prefillers = [worker for worker in prefillers if worker.info.device != device]
        if self._prefill_at != "local" and prefillers:
            prefiller = self._find_lowest_cost_worker(
                prefillers, overlap, hashes, num_cached_tokens // self._block_size, num_shared_markers
            )
            prefiller_cached_tokens = overlap.num_reachable_blocks[prefiller.index] * self._block_size
            if self._prefill_at == "remote" or _is_remote_prefill_faster(
                decoder, prefiller, num_cached_tokens, prefiller_cached_tokens, num_tokens
            ):
                placement.prefill_worker = prefiller
                # The P/D transfer includes every block that the peer would supply.
                if prefiller_cached_tokens >= num_cached_tokens:
                    placement.peer_worker = None
        return placement

    def _find_lowest_cost_worker(
        self,
        workers: Sequence[WorkerState],
        overlap: PrefixMatch,
        hashes: Sequence[bytes],
        num_peer_blocks: int,
        num_shared_markers: list[int],
    ) -> WorkerState:
        """Return the worker with the lowest cost.

        Any worker can pull the first `num_peer_blocks` blocks from a peer. `num_shared_markers` counts
        the prompt's prefix markers that are active on each worker.
        """
        device_blocks, reachable_blocks = overlap
        block_size, num_blocks, marker_blocks = self._block_size, len(hashes), self._blocks_per_marker
        # The hash of the first uncached block selects a worker for a small discount. Routers that cannot
        # see each other's in-flight requests therefore send the same new prefix to the same worker.
        num_uncached = num_blocks - max(reachable_blocks)
        affinity_worker = (
            workers[int.from_bytes(hashes[-num_uncached], "little") % len(workers)] if num_uncached else None
        )
        # These lower bounds eliminate most workers without computing their full cost.
        min_prefill_cost = (_CACHE_MISS_COST - _HASH_AFFINITY_DISCOUNT) * block_size * num_uncached
        min_read_tokens = block_size * (num_blocks - marker_blocks * max(num_shared_markers))
        best, best_cost = workers[0], math.inf
        for worker in workers:
            if worker.load_cost + worker.context_read_cost * min_read_tokens + min_prefill_cost > best_cost:
                continue
            index = worker.index
            num_cached = reachable_blocks[index]
            cost = worker.restore_cost * (num_cached - device_blocks[index])
            cost += worker.context_read_cost * (num_blocks - marker_blocks * num_shared_markers[index])
            if num_cached < num_peer_blocks and worker.transfer_cost < _CACHE_MISS_COST:
                cost += worker.transfer_cost * (num_peer_blocks - num_cached)
                num_cached = num_peer_blocks
            cost += worker.prefill_cost * (num_blocks - num_cached) - (
                _HASH_AFFINITY_DISCOUNT * num_uncached if worker is affinity_worker else 0
            )
            if (cost := worker.load_cost + block_size * cost) < best_cost:
                best, best_cost = worker, cost
        return best


def _get_transfer_cost(prefill_rate: float, rate: float) -> float:
    """Return the cost of transferring one token's KV at `rate` tokens per second."""
    return (
        min(prefill_rate / rate, MAX_RESTORE_TIME_RATIO) if prefill_rate and rate else _DEFAULT_TRANSFER_COST
    )


def _is_peer_transfer_faster(decoder: WorkerState, num_tokens: int) -> bool:
    rate, transfer_rate = decoder.stats.prefill_tokens_per_s, decoder.stats.transfer_tokens_per_s
    if not (rate and transfer_rate):
        return num_tokens > _DEFAULT_SHORT_PROMPT_TOKENS
    return (
        num_tokens > _SHORT_PROMPT_TOKENS
        and KV_TRANSFER_OVERHEAD_S + num_tokens / transfer_rate < num_tokens / rate
    )


def _is_remote_prefill_faster(
    decoder: WorkerState,
    prefiller: WorkerState,
    decoder_cached_tokens: int,
    prefiller_cached_tokens: int,
    num_tokens: int,
) -> bool:
    """Compare the TTFT of remote prefill with that of local prefill plus its stall of running decodes."""
    num_uncached = num_tokens - decoder_cached_tokens
    local_rate = decoder.stats.prefill_tokens_per_s or prefiller.stats.prefill_tokens_per_s
    remote_rate = prefiller.stats.prefill_tokens_per_s or local_rate
    if not local_rate:
        return num_uncached > _DEFAULT_SHORT_PROMPT_TOKENS
    step_s = decoder.stats.decode_step_s
    stall_s = num_uncached / local_rate - min(step_s, _MAX_PIGGYBACK_TOKENS / local_rate)
    if num_uncached <= _SHORT_PROMPT_TOKENS or stall_s <= 0:
        return False
    local_s = (decoder.num_backlog_tokens + num_uncached) / local_rate + decoder.stats.running * stall_s
    num_remote_tokens = num_tokens - max(decoder_cached_tokens, prefiller_cached_tokens)
    remote_s = (
        KV_TRANSFER_OVERHEAD_S + step_s + (prefiller.num_backlog_tokens + num_remote_tokens) / remote_rate
    )
    if transfer_rate := decoder.stats.transfer_tokens_per_s:
        num_pulled_tokens = max(decoder_cached_tokens - prefiller_cached_tokens, 0)
        remote_s += (num_pulled_tokens + num_uncached) / transfer_rate
    return remote_s < local_s
