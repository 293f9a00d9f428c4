"""Runs clients, a router and workers in simulated time."""

import math
from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NoReturn

from msgspec import Struct

from kvferry.bench.results import BenchSummary, RequestSample, summarize_samples
from kvferry.bench.target import BenchUsage
from kvferry.bench.workload import BenchConversation, BenchError, PromptPiece
from kvferry.core.config import WorkerInfo, WorkerRole
from kvferry.core.messages import SamplingParams
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_offload.store import OffloadStore
from kvferry.router.hash_cache import BlockHashCache
from kvferry.router.placement import WorkerSelector, WorkerState
from kvferry.router.prefix_index import PrefixIndex
from kvferry.scheduler.sequence import SequenceStatus
from kvferry.simulator.clock import SimulatedClock
from kvferry.simulator.profile import HardwareProfile
from kvferry.simulator.worker import SimulatedWorker

GIB = 1 << 30
_MAX_LATE_FRACTION = 0.1
_MAX_BLOCKS = 40_000_000  # Their bookkeeping takes about 2 GB while they are empty.


class WorkerCounts(Struct, frozen=True):
    """The number of workers in each role. Each worker has its own GPU."""

    prefill: int
    decode: int

    @property
    def num_gpus(self) -> int:
        return self.prefill + self.decode


class SimulationScenario(Struct, frozen=True, kw_only=True):
    """The inputs of a simulation that do not depend on the worker counts."""

    profile: HardwareProfile
    clients: Sequence[Sequence[BenchConversation]]  # Each client runs its conversations sequentially.
    ramp_s: float = 0.0  # Clients start at even intervals over this time.
    echo: bool = True  # The next prompt contains the reply with identical tokens.
    host_cache_gb: float = 0.0  # For each node.

    @property
    def num_requests(self) -> int:
        return sum(len(conversation.turns) for client in self.clients for conversation in client)


class Simulation:
    """`selector` and the `workers`' pools may be changed before `run`."""

    def __init__(self, scenario: SimulationScenario, layout: WorkerCounts) -> None:
        self._scenario = scenario
        self._clock = SimulatedClock()
        profile = scenario.profile
        num_slots = int(scenario.host_cache_gb * GIB) // (profile.kv_bytes_per_token * profile.block_size)
        num_nodes = math.ceil(layout.num_gpus / profile.gpus_per_node) if num_slots else 0
        num_blocks = num_nodes * num_slots + layout.num_gpus * profile.kv_tokens // profile.block_size
        if num_blocks > _MAX_BLOCKS:
            raise BenchError(
                f"{layout.num_gpus} GPUs and their host tiers have {num_blocks:,} blocks, and at most "
                f"{_MAX_BLOCKS:,} can be simulated. Give a profile with a larger block_size."
            )
        stores = [OffloadStore(num_slots, None, _fail_on_receipt, lambda: None) for _ in range(num_nodes)]
        self.worker_states: list[WorkerState] = []
        self.workers: list[SimulatedWorker] = []
        for index in range(layout.num_gpus):
            # Distribute the prefill workers evenly over the nodes.
            is_prefill = (
                index + 1
            ) * layout.prefill // layout.num_gpus > index * layout.prefill // layout.num_gpus
            node = index // profile.gpus_per_node
            store = stores[node] if stores and not is_prefill else None
            self._add_worker_state(
                "prefill" if is_prefill else "decode", layout.num_gpus + node if store else None
            )
            on_change = partial(self._report_stats, index, layout.num_gpus + node)
            self.workers.append(SimulatedWorker(self._clock, profile, store, on_change))
        for _ in stores:
            self._add_worker_state("store", None)
        self.index = PrefixIndex(len(self.worker_states))
        self.selector = WorkerSelector(self.worker_states, self.index, "auto")
        self._decoders = [state for state in self.worker_states if state.info.role == "decode"]
        self._prefillers = [state for state in self.worker_states if state.info.role == "prefill"]
        self._hash_cache = BlockHashCache(profile.block_size)
        self._token_by_key: dict[str, int] = {}
        self._samples: list[RequestSample] = []
        self._ended_s = 0.0
        self._ttft_timeout_s = math.inf
        self._late_request_budget = _MAX_LATE_FRACTION * scenario.num_requests

    def run(self, ttft_timeout_s: float = math.inf) -> BenchSummary | None:
        """Return None as soon as `_MAX_LATE_FRACTION` of the requests have exceeded `ttft_timeout_s`."""
        self._ttft_timeout_s = ttft_timeout_s
        for worker in self.workers:
            worker.on_change()
        clients = self._scenario.clients
        for index, client in enumerate(clients):
            self._clock.start_process(self._run_client(client, self._scenario.ramp_s * index / len(clients)))
        self._clock.run()
        if self._late_request_budget < 0:
            return None
        assert len(self._samples) == self._scenario.num_requests, "the simulated cluster is deadlocked"
        return summarize_samples(self._samples, self._ended_s)

    def _add_worker_state(self, role: WorkerRole, store_index: int | None) -> None:
        name, profile = str(len(self.worker_states)), self._scenario.profile
        info = WorkerInfo(
            id=name,
            role=role,
            epoch=1,
            pid=0,
            address=("", 0),
            device=name,
            identity=b"",
            vocab_size=0,
            block_size=profile.block_size,
            max_model_len=profile.kv_tokens,
            store=str(store_index) if store_index else None,
        )
        self.worker_states.append(WorkerState(len(self.worker_states), info, is_alive=True))

    def _report_stats(self, index: int, store_index: int) -> None:
        worker = self.workers[index]
        self.worker_states[index].update_stats(worker.scheduler.make_stats(worker.stats))
        self._publish_kv_events(index, worker.pool)
        if worker.store:
            self._publish_kv_events(store_index, worker.store.pool)

    def _publish_kv_events(self, index: int, pool: BlockPool) -> None:
        if changed := pool.take_changed_hashes():
            stored = set(filter(pool.__contains__, changed))
            self.index.update_blocks(index, stored, set(changed) - stored)

    async def _run_client(self, conversations: Sequence[BenchConversation], start_s: float) -> None:
        await self._clock.sleep(start_s)
        for conversation in conversations:
            token_ids = array("i")
            for index, turn in enumerate(conversation.turns):
                await self._clock.sleep(turn.pause_s)
                token_ids += self._make_token_ids(turn.pieces if index else conversation.system + turn.pieces)
                await self._run_request(token_ids, turn.output_tokens)
                # A worker replies by repeating the prompt's last token.
                token_ids += (
                    token_ids[-1:] if self._scenario.echo else array("i", [-1])
                ) * turn.output_tokens

    def _make_token_ids(self, pieces: Iterable[PromptPiece]) -> array[int]:
        token_ids = array("i")
        for piece in pieces:
            token_ids += (
                array("i", [self._token_by_key.setdefault(piece.key, len(self._token_by_key))]) * piece.tokens
            )
        return token_ids

    async def _run_request(self, token_ids: array[int], output_tokens: int) -> None:
        clock, profile = self._clock, self._scenario.profile
        if (length := len(token_ids) + output_tokens) > profile.kv_tokens - 3 * profile.block_size:
            raise BenchError(
                f"A request of {length:,} tokens does not fit a GPU's pool of {profile.kv_tokens:,}."
            )
        start_s, has_first_token = clock.now_s, False
        if self._ttft_timeout_s < math.inf:
            clock.call_later(
                self._ttft_timeout_s, lambda: None if has_first_token else self._record_late_request()
            )
        await clock.sleep(profile.request_ms / 1000)
        hashes = self._hash_cache.get_block_hashes(b"", token_ids)
        placement = self.selector.select_workers(self._decoders, self._prefillers, hashes, len(token_ids))
        worker = self.workers[placement.decode_worker.index]
        peer, prefill_worker = (
            self.workers[s.index] if s else None for s in (placement.peer_worker, placement.prefill_worker)
        )
        sequence = worker.create_sequence(token_ids[:], hashes[:], SamplingParams(max_tokens=output_tokens))
        num_cached_tokens = await worker.run_prefill(sequence, peer, prefill_worker)
        ttft_s, has_first_token = clock.now_s - start_s, True
        self.selector.finish_prefill(placement)
        self.selector.release_reservations(placement)
        await worker.wait_until(sequence, lambda: sequence.status is SequenceStatus.FINISHED)
        self.selector.finish_request(placement)
        usage = BenchUsage(len(token_ids), num_cached_tokens, output_tokens)
        self._samples.append(RequestSample(usage, output_tokens, ttft_s, clock.now_s - start_s))
        self._ended_s = clock.now_s

    def _record_late_request(self) -> None:
        self._late_request_budget -= 1
        if self._late_request_budget < 0:
            self._clock.stop()


def _fail_on_receipt(*_: object) -> NoReturn:
    raise AssertionError("a store without a disk tier creates no transfer receipts")
