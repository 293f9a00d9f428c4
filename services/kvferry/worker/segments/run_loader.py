"""Brings a run into the worker's block pool from the offload tiers or a peer, or computes it."""

import asyncio
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from kvferry.core.config import WorkerInfo
from kvferry.core.messages import PrefillReport
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import Anchor, ListAnchorsRequest, ListAnchorsResponse
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.kv_loaders.peer import PeerLoader
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.offloader import KVOffloadManager
from kvferry.worker.peers import PeerConnections
from kvferry.worker.prefill_runner import PrefillRunner
from kvferry.worker.segments.run_cache import SegmentRunCache

_LIST_ANCHORS_TIMEOUT_S = 1.0


class SegmentRunLoader:
    """Loads and computes runs with temporary prefill-only sequences, which queue for blocks.

    To avoid a deadlock, `owner`, the sequence that needs the run, must not hold blocks yet.
    """

    def __init__(
        self,
        runs: SegmentRunCache,
        prefill_runner: PrefillRunner,
        puller: KVPuller,
        peers: PeerConnections,
        offload_manager: KVOffloadManager | None,
        max_device_tokens: int,
    ) -> None:
        self._runs = runs
        self._prefill_runner = prefill_runner
        self._puller = puller
        self._engine_client = puller.engine_client
        self._peers = peers
        self._offload_manager = offload_manager
        self._max_device_tokens = max_device_tokens
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    def get_lock(self, key: bytes) -> asyncio.Lock:
        """Return the lock of a run id or slot id. It prevents concurrent requests from loading it twice."""
        return self._locks.setdefault(key, asyncio.Lock())

    async def load_run(
        self,
        owner: Sequence,
        block_hashes: list[bytes],
        peer: WorkerInfo | None,
        receipts: list[TransferReceipt],
    ) -> bool:
        """Load a run, append the transfers to `receipts`, and return whether the run is now cached."""
        runs, num_tokens = self._runs, len(block_hashes) * self._runs.block_size
        is_offloaded = self._offload_manager is not None and block_hashes[-1] in self._offload_manager
        is_loadable = (is_offloaded or peer) and num_tokens <= self._max_device_tokens
        if is_loadable and not runs.get_cached_blocks(block_hashes):
            session_id = _make_session_id(owner, block_hashes[0])
            loaders = [PeerLoader(self._puller, self._peers, peer, session_id)] if peer else []
            # The loaders treat a sequence with the run's hashes as a prefix, so they verify and cache it.
            token_ids = array("i", [0]) * num_tokens
            with self._create_temporary_sequence(owner, token_ids, list(block_hashes)) as sequence:
                report = await self._prefill_runner.allocate_and_load(sequence, loaders)
                receipts += report.transfers
        if blocks := runs.get_cached_blocks(block_hashes):
            runs.pool.touch(reversed(blocks))
        return bool(blocks)

    async def compute_run(
        self, owner: Sequence, run_id: bytes, token_ids: array[int], start: int, num_cacheable_tokens: int
    ) -> PrefillReport | None:
        """Prefill `token_ids`, and store those from `start` as a run. Return None if they do not fit.

        Only the first `num_cacheable_tokens` are added to the prefix cache.
        """
        if len(token_ids) > self._max_device_tokens:
            return None
        with self._create_temporary_sequence(owner, token_ids, None) as sequence:
            sequence.max_cacheable_blocks = num_cacheable_tokens // sequence.block_size
            report = await self._prefill_runner.allocate_and_load(sequence)
            await self._prefill_runner.run_until(sequence, lambda: not sequence.num_uncomputed_tokens)
            self._runs.store_run(run_id, sequence.block_tables.block_ids[0], start, len(token_ids))
            return report

    async def list_peer_anchors(self, owner: Sequence, peer: WorkerInfo, slot: bytes) -> list[Anchor]:
        with suppress(OSError):
            async with self._peers.open_session(peer, _make_session_id(owner, slot)) as session:
                session.channel.send(ListAnchorsRequest(session.request_id, slot))
                response = await session.receive(_LIST_ANCHORS_TIMEOUT_S)
                if isinstance(response, ListAnchorsResponse):
                    return response.anchors
        return []

    @contextmanager
    def _create_temporary_sequence(
        self, owner: Sequence, token_ids: array[int], block_hashes: list[bytes] | None
    ) -> Iterator[Sequence]:
        sequence = self._engine_client.scheduler.create_sequence(
            owner.request_id, token_ids, owner.root_hash, None, block_hashes
        )
        sequence.tenant, sequence.priority = owner.tenant, owner.priority
        try:
            yield sequence
        finally:
            self._engine_client.finish_request(sequence)


def _make_session_id(owner: Sequence, key: bytes) -> str:
    return f"{owner.request_id}/{key.hex()}"
