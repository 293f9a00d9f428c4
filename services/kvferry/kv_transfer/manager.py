"""Verified KV transfers: the sender exports metadata, and the receiver pulls the blocks and checks them."""

import asyncio
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from hashlib import sha256
from typing import NamedTuple, Protocol

import numpy as np
import torch
from msgspec import Struct, structs

from kvferry.core.config import WorkerInfo
from kvferry.core.receipts import StorageTier, TransferDirection, TransferReceipt
from kvferry.core.trace import now_us
from kvferry.device.runtime import DeviceEvent
from kvferry.device.shared_memory import SharedMemoryHandle
from kvferry.kv_cache.block_table import BlockTables
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.sharding import count_unique_shards, get_tp_size
from kvferry.kv_transfer.host_buffer import HostBuffer
from kvferry.kv_transfer.nixl_agent import MemoryRegion, TransferStats
from kvferry.kv_transfer.rank_worker import (
    ChecksumJob,
    HostCopyJob,
    PinJob,
    PullJob,
    RankTransferWorker,
    RemoteShard,
    TransferJob,
    TransferJobResult,
    merge_job_results,
)


class TransferableSequence(Protocol):
    """The attributes of a `Sequence` or a `BlockLease` that a transfer reads."""

    request_id: str
    root_hash: bytes
    block_tables: BlockTables

    def get_prefix_hash(self, num_tokens: int) -> bytes: ...


class KVTransferMetadata(Struct, tag=True, kw_only=True):
    """Describes the blocks that hold tokens [start, end) of a request. `start` is on a block boundary."""

    request_id: str
    start: int
    end: int
    source: WorkerInfo
    region: MemoryRegion
    root: bytes
    last_hash: bytes
    blocks: list[int]
    checksums: list[int]
    other_shards: list[RemoteShard] = []  # The region and checksums of each rank after rank 0.


class TransferRoute(NamedTuple):
    run_id: str
    direction: TransferDirection
    source: WorkerInfo
    source_tier: StorageTier
    destination: WorkerInfo
    destination_tier: StorageTier

    def make_receipt(
        self, stats: TransferStats, checksums: list[int], block_bytes: int, last_hash: bytes
    ) -> TransferReceipt:
        """Return the receipt, without a request id, of a transfer of blocks that have `checksums`."""
        num_blocks = len(checksums) if stats.succeeded else 0
        return TransferReceipt(
            run_id=self.run_id,
            request_id="",
            source_worker=self.source.id,
            source_tier=self.source_tier,
            source_epoch=self.source.epoch,
            destination_worker=self.destination.id,
            destination_tier=self.destination_tier,
            direction=self.direction,
            transport=stats.transport,
            blocks=num_blocks,
            bytes=num_blocks * block_bytes,
            descriptors=stats.num_descriptors,
            submit_us=stats.submit_us,
            completion_us=stats.completion_us,
            verify_us=0,
            hash_root="",
            last_block_hash=last_hash.hex(),
            checksum=sha256(np.array(checksums, np.int64).tobytes()).hexdigest()[:16] if num_blocks else "",
            status="ok" if stats.succeeded else "failed",
        )


class RemoteRanks(Protocol):
    """The ranks of a worker other than rank 0."""

    regions: list[MemoryRegion]

    def submit(self, job: TransferJob, ranks: Iterable[int]) -> "list[Future[TransferJobResult]]": ...


class KVTransferManager:
    """Transfers blocks to and from one worker. Each transfer runs on all relevant ranks and has one receipt.

    `region` is rank 0's KV cache buffer, as its memory server exports it. `host_buffer` comes from
    `create_host_buffer`, and is required for transfers to and from the host tier.
    """

    def __init__(
        self,
        worker: WorkerInfo,
        run_id: str,
        kv_cache_buffer: torch.Tensor,
        region: MemoryRegion,
        layout: KVCacheLayout | None = None,
        remote_ranks: RemoteRanks | None = None,
        host_buffer: HostBuffer | None = None,
    ) -> None:
        self._worker = worker
        self._run_id = run_id
        self._tier = region.tier
        self._remote_ranks = remote_ranks
        self._regions = [region, *(remote_ranks.regions if remote_ranks else ())]
        self.host_buffer = host_buffer
        self._rank_worker = RankTransferWorker(kv_cache_buffer, worker.address[0], layout, 0, host_buffer)
        self._all_ranks = range(self._rank_worker.tp_size)
        self._primary_ranks = _get_primary_ranks(layout)

    async def warm_up(self, block: int) -> None:
        """Initialize the first connection and the checksum kernel, using the unused block `block`."""
        await self._run_job(PullJob(await self._describe_shards([block]), [block], [block]), self._all_ranks)

    async def compute_checksums(self, blocks: list[int]) -> list[int]:
        """Return the checksums of `blocks` in the host tier's format, after the queued steps complete."""
        return _sum_checksums(await self._compute_rank_checksums(blocks, self._primary_ranks))

    async def export_blocks(self, sequence: TransferableSequence, start: int, end: int) -> KVTransferMetadata:
        """Describe the blocks of tokens [start, end). The caller must hold them until they have been read."""
        blocks = sequence.block_tables.get_block_ids(sequence.block_tables.get_block_indices(start, end))
        last_hash = sequence.get_prefix_hash(end)
        first, *others = await self._describe_shards(blocks)
        return KVTransferMetadata(
            request_id=sequence.request_id,
            start=start,
            end=end,
            source=self._worker,
            region=first.region,
            root=sequence.root_hash,
            last_hash=last_hash,
            blocks=blocks,
            checksums=first.checksums,
            other_shards=others,
        )

    async def pull_blocks(
        self,
        metadata: KVTransferMetadata,
        sequence: TransferableSequence,
        blocks: list[int],
        allocation_event: DeviceEvent,
        direction: TransferDirection,
    ) -> TransferReceipt:
        """Read the blocks of `metadata` into `blocks`. They are valid only if the receipt's status is "ok".

        `allocation_event` must be recorded after `blocks` were allocated, because a step that was queued
        before the allocation may still write to them.
        """
        expected = (
            self._worker.identity,
            sequence.root_hash,
            sequence.get_prefix_hash(metadata.end),
            len(blocks),
        )
        route = TransferRoute(
            self._run_id, direction, metadata.source, metadata.region.tier, self._worker, self._tier
        )
        if (metadata.source.identity, metadata.root, metadata.last_hash, len(metadata.blocks)) != expected:
            receipt = route.make_receipt(
                TransferStats("none", 0, now_us(), now_us(), False), [], 0, metadata.last_hash
            )
            receipt.status = "wrong_identity"
        else:
            if direction == "restore":
                result = await self._load_from_host(metadata, blocks, allocation_event)
            else:
                job = PullJob(
                    [RemoteShard(metadata.region, metadata.checksums), *metadata.other_shards],
                    metadata.blocks,
                    blocks,
                )
                if len(job.shards) != len(self._all_ranks):
                    job.groups = [
                        group
                        for group, _ in sequence.block_tables.get_block_indices(metadata.start, metadata.end)
                    ]
                result = merge_job_results(await self._run_job(job, self._all_ranks, allocation_event))
            receipt = _make_receipt(route, result, metadata.checksums, metadata.last_hash)
            receipt.verify_us = result.ended_us - receipt.completion_us
        receipt.request_id, receipt.hash_root = sequence.request_id, metadata.root.hex()
        return receipt

    async def offload_blocks(
        self, blocks: list[int], checksums: list[int], last_key: bytes, store: WorkerInfo, slots: list[int]
    ) -> TransferReceipt:
        """Write `blocks` to the host tier's `slots`, on which the caller must hold a write lease."""
        assert self.host_buffer is not None
        result = merge_job_results(
            await self._run_job(
                HostCopyJob(self.host_buffer.handle, slots, blocks, is_offload=True), self._primary_ranks
            )
        )
        route = TransferRoute(self._run_id, "spill", self._worker, self._tier, store, "host")
        return _make_receipt(route, result, checksums, last_key)

    async def read_slices(
        self,
        store: WorkerInfo,
        host_slices: list[int],
        device_slices: list[int],
        slices_per_block: int,
        checksums: list[int],
        last_hash: bytes,
    ) -> TransferReceipt:
        """Read block slices from leased host slots. The caller verifies the blocks against `checksums`."""
        (result,) = await _wait_for_jobs(
            [self._rank_worker.read_slices(host_slices, device_slices, slices_per_block)]
        )
        route = TransferRoute(self._run_id, "stream", store, "host", self._worker, self._tier)
        return _make_receipt(route, result, checksums, last_hash)

    async def _load_from_host(
        self, metadata: KVTransferMetadata, blocks: list[int], allocation_event: DeviceEvent
    ) -> TransferJobResult:
        """Read each shard from the host once. Ranks that replicate a shard read it from its primary rank."""
        assert self.host_buffer is not None
        primary_ranks = self._primary_ranks
        job = HostCopyJob(self.host_buffer.handle, metadata.blocks, blocks, is_offload=False)
        result = merge_job_results(shard_results := await self._run_job(job, primary_ranks, allocation_event))
        result.checksums_match = all(shard_result.checksums for shard_result in shard_results) and (
            _sum_checksums([shard_result.checksums for shard_result in shard_results]) == metadata.checksums
        )
        if not result.checksums_match or primary_ranks.step == 1:
            return result
        shards = [
            RemoteShard(self._regions[r], shard_result.checksums)
            for r, shard_result in zip(primary_ranks, shard_results, strict=True)
        ]
        replication_job = PullJob(
            [shards[rank // primary_ranks.step] for rank in self._all_ranks], blocks, blocks
        )
        replication_results = await self._run_job(
            replication_job, [rank for rank in self._all_ranks if rank not in primary_ranks]
        )
        # The receipt counts only the bytes that were read from the host tier.
        return structs.replace(merge_job_results([result, *replication_results]), num_bytes=result.num_bytes)

    async def _describe_shards(self, blocks: list[int]) -> list[RemoteShard]:
        return list(
            map(RemoteShard, self._regions, await self._compute_rank_checksums(blocks, self._all_ranks))
        )

    async def _compute_rank_checksums(self, blocks: list[int], ranks: range) -> list[list[int]]:
        remote_jobs = self._remote_ranks.submit(ChecksumJob(blocks), ranks[1:]) if self._remote_ranks else []
        checksums = await self._rank_worker.compute_checksums(blocks).wait()
        return checksums + [(await asyncio.wrap_future(job)).checksums for job in remote_jobs]

    async def _run_job(
        self, job: TransferJob, ranks: Sequence[int], allocation_event: DeviceEvent | None = None
    ) -> list[TransferJobResult]:
        remote_jobs = self._remote_ranks.submit(job, filter(None, ranks)) if self._remote_ranks else []
        return await _wait_for_jobs(
            [self._rank_worker.submit(job, allocation_event), *remote_jobs] if 0 in ranks else remote_jobs
        )


def create_host_buffer(
    handle: SharedMemoryHandle,
    kv_cache_buffer: torch.Tensor,
    layout: KVCacheLayout | None = None,
    remote_ranks: RemoteRanks | None = None,
) -> HostBuffer:
    """Map the host tier on rank 0. Pinning applies to one process, so `remote_ranks` pin the same slots."""

    def pin_on_remote_ranks(num_slots: int) -> None:
        if remote_ranks:
            remote_ranks.submit(PinJob(handle, num_slots), _get_primary_ranks(layout)[1:])

    return HostBuffer(handle, kv_cache_buffer, count_unique_shards(layout), pin_on_remote_ranks)


def _get_primary_ranks(layout: KVCacheLayout | None) -> range:
    """Return the lowest rank that holds each unique shard."""
    tp_size = get_tp_size(layout)
    return range(0, tp_size, tp_size // count_unique_shards(layout))


async def _wait_for_jobs(jobs: "list[Future[TransferJobResult]]") -> list[TransferJobResult]:
    """Wait until every rank's job has ended, even if the caller is cancelled or one job fails."""
    all_jobs = asyncio.gather(*map(asyncio.wrap_future, jobs), return_exceptions=True)
    try:
        await asyncio.shield(all_jobs)
    except asyncio.CancelledError:
        await all_jobs
        raise
    return [job.result() for job in jobs]


def _make_receipt(
    route: TransferRoute, result: TransferJobResult, checksums: list[int], last_hash: bytes
) -> TransferReceipt:
    assert result.stats is not None
    receipt = route.make_receipt(result.stats, checksums, 0, last_hash)
    if result.stats.succeeded:
        receipt.bytes, receipt.status = result.num_bytes, "ok" if result.checksums_match else "bad_checksum"
    return receipt


def _sum_checksums(shard_checksums: list[list[int]]) -> list[int]:
    checksums: list[int] = np.array(shard_checksums, np.int64).sum(0).tolist()
    return checksums
