"""Runs one rank's part of each KV transfer. Every rank of a worker receives the same job."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext

import numpy as np
import torch
from msgspec import Struct, field

from kvferry.core.trace import now_us
from kvferry.device.runtime import DeviceEvent, copy_to_device, create_background_executor
from kvferry.device.shared_memory import SharedMemoryHandle
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.sharding import (
    ReshardCopy,
    ShardedKVCacheLayout,
    count_unique_shards,
    get_tp_size,
    plan_reshard_copies,
    shard_layout,
)
from kvferry.kv_transfer.host_buffer import HostBuffer
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent, TransferStats
from kvferry.kv_transfer.staged_agent import PeerAgent, create_peer_agent
from kvferry_kernels.kv_ops.checksum import compute_block_checksums

_STAGING_BYTES = 1 << 27


class RemoteShard(Struct):
    """The location and checksums of one rank's shard of the transferred blocks."""

    region: MemoryRegion
    checksums: list[int]


class ChecksumJob(Struct, tag=True):
    blocks: list[int]


class PullJob(Struct, tag=True):
    shards: list[RemoteShard]  # One for each rank of the source.
    remote_block_ids: list[int]
    local_block_ids: list[int]
    groups: list[int] = []  # The group of each block. Required only if the source has another `tp_size`.


class HostCopyJob(Struct, tag=True):
    memory: SharedMemoryHandle
    slots: list[int]
    blocks: list[int]
    is_offload: bool  # False loads the blocks from the host tier.


class PinJob(Struct, tag=True):
    memory: SharedMemoryHandle
    num_slots: int


TransferJob = ChecksumJob | PullJob | HostCopyJob | PinJob


class TransferJobResult(Struct):
    stats: TransferStats | None = None
    num_bytes: int = 0
    checksums: list[int] = []  # Empty for a write to the host tier and for a resharded pull.
    checksums_match: bool = True
    ended_us: int = field(default_factory=now_us)


def merge_job_results(results: Sequence[TransferJobResult]) -> TransferJobResult:
    """Combine `results` into one that spans from the first submission to the last completion."""
    all_stats = [result.stats for result in results if result.stats]
    stats = TransferStats(
        "+".join(sorted({stats.transport for stats in all_stats})),
        sum(stats.num_descriptors for stats in all_stats),
        min(stats.submit_us for stats in all_stats),
        max(stats.completion_us for stats in all_stats),
        all(stats.succeeded for stats in all_stats),
    )
    num_bytes = sum(result.num_bytes for result in results)
    checksums_match = all(result.checksums_match for result in results)
    return TransferJobResult(
        stats, num_bytes, [], checksums_match, max(result.ended_us for result in results)
    )


class RankTransferWorker:
    """If `layout` is None, the worker has one rank and cannot reshard blocks from other workers.

    If `host_buffer` is None, the host tier is mapped by the first job that needs it.
    """

    def __init__(
        self,
        kv_cache_buffer: torch.Tensor,
        address: str,
        layout: KVCacheLayout | None,
        rank: int,
        host_buffer: HostBuffer | None = None,
    ) -> None:
        self.host_buffer = host_buffer
        self.tp_size = get_tp_size(layout)
        self.num_unique_shards = count_unique_shards(layout)
        self._kv_cache_buffer = kv_cache_buffer
        self._address = address
        self._layout = layout
        self._rank = rank
        self._shard_index = rank * self.num_unique_shards // self.tp_size
        self._nixl_agent = create_peer_agent(kv_cache_buffer, address)
        self._reshard_plans: dict[
            int, tuple[ShardedKVCacheLayout, NixlAgent, dict[tuple[int, int], list[ReshardCopy]]]
        ] = {}
        # A separate stream lets checksums run concurrently with the engine's steps.
        self._stream = torch.cuda.Stream(priority=-1) if kv_cache_buffer.is_cuda else None
        # Separate threads keep a stalled peer from blocking transfers with the host tier.
        self._peer_executor = create_background_executor("peers")
        self._host_executor = create_background_executor("host")
        self._checksum_executor = create_background_executor("checksum")
        self._pin_executor = create_background_executor("pin")
        self._host_buffer_lock = threading.Lock()

    def compute_checksums(self, blocks: list[int]) -> DeviceEvent:
        """Return an event whose result is the checksums of `blocks` after the queued steps."""
        return DeviceEvent(
            self._kv_cache_buffer.device,
            _compute_shard_checksums(self._kv_cache_buffer, blocks, self._shard_index),
        )

    def submit(self, job: TransferJob, allocation_event: DeviceEvent | None) -> "Future[TransferJobResult]":
        """Start `job`. It writes to its blocks only after `allocation_event`."""
        match job:
            case ChecksumJob():
                checksum_event = self.compute_checksums(job.blocks)
                return self._checksum_executor.submit(
                    lambda: TransferJobResult(checksums=checksum_event.result()[0])
                )
            case PullJob():
                return self._peer_executor.submit(
                    self._run_on_transfer_stream, lambda: self._pull(job), allocation_event
                )
            case HostCopyJob():
                return self._host_executor.submit(
                    self._run_on_transfer_stream, lambda: self._copy_host_blocks(job), allocation_event
                )
            case PinJob():
                return self._pin_executor.submit(self._pin, job)

    def read_slices(
        self, host_slices: list[int], device_slices: list[int], slices_per_block: int
    ) -> "Future[TransferJobResult]":
        host_buffer = self.host_buffer
        assert host_buffer is not None

        def read() -> TransferJobResult:
            host_buffer.register_slots([index // slices_per_block for index in host_slices])
            stats = host_buffer.nixl_agent.read(
                host_buffer.region, host_slices, device_slices, slices_per_block
            )
            return TransferJobResult(
                stats, len(device_slices) * self._kv_cache_buffer.shape[1] // slices_per_block
            )

        return self._host_executor.submit(read)

    def _run_on_transfer_stream(
        self, run_job: Callable[[], TransferJobResult], allocation_event: DeviceEvent | None
    ) -> TransferJobResult:
        if allocation_event:
            allocation_event.synchronize()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            return run_job()

    def _get_host_buffer(self, memory: SharedMemoryHandle) -> HostBuffer:
        with self._host_buffer_lock:
            self.host_buffer = self.host_buffer or HostBuffer(
                memory, self._kv_cache_buffer, self.num_unique_shards
            )
        return self.host_buffer

    def _pin(self, job: PinJob) -> TransferJobResult:
        self._get_host_buffer(job.memory).pin_slots(job.num_slots)
        return TransferJobResult()

    def _copy_host_blocks(self, job: HostCopyJob) -> TransferJobResult:
        host_buffer = self._get_host_buffer(job.memory)
        host_buffer.register_slots(job.slots)
        host_shard_ids = [slot * self.num_unique_shards + self._shard_index for slot in job.slots]
        if job.is_offload:
            return TransferJobResult(
                host_buffer.nixl_agent.write(host_buffer.region, host_shard_ids, job.blocks),
                len(host_shard_ids) * self._kv_cache_buffer.shape[1],
            )
        return _read_and_checksum(
            host_buffer.nixl_agent, host_buffer.region, host_shard_ids, job.blocks, self._shard_index
        )

    def _pull(self, job: PullJob) -> TransferJobResult:
        if len(job.shards) != self.tp_size:
            return self._pull_and_reshard(job)
        source = job.shards[self._rank]
        result = _read_and_checksum(
            self._nixl_agent, source.region, job.remote_block_ids, job.local_block_ids, self._shard_index
        )
        result.checksums_match = result.checksums == source.checksums
        return result

    def _pull_and_reshard(self, job: PullJob) -> TransferJobResult:
        """Stage and verify whole blocks of the source, then copy this rank's heads on the device.

        Reading only those heads would need one descriptor for each layer of each block.
        """
        layout, agent, copies_by_source = self._get_reshard_plan(len(job.shards))
        staging, results = agent.buffer, []
        for (rank, group), copies in copies_by_source.items():
            source, indices = (
                job.shards[rank],
                [i for i, block_group in enumerate(job.groups) if block_group == group],
            )
            for first in range(0, len(indices), len(staging)):
                batch = indices[first : first + len(staging)]
                remote_block_ids = [job.remote_block_ids[i] for i in batch]
                staging_block_ids = list(range(len(batch)))
                results.append(
                    result := _read_and_checksum(
                        agent,
                        source.region,
                        remote_block_ids,
                        staging_block_ids,
                        layout.get_shard_index(rank),
                    )
                )
                result.checksums_match = result.checksums == [source.checksums[i] for i in batch]
                if not result.checksums_match:
                    return merge_job_results(results)
                blocks = copy_to_device(np.array([job.local_block_ids[i] for i in batch]), staging.device)
                for reshard_copy in copies:
                    reshard_copy.copy(staging[: len(batch)], self._kv_cache_buffer, blocks)
                DeviceEvent(staging.device).synchronize()
        return merge_job_results(results)

    def _get_reshard_plan(
        self, source_tp_size: int
    ) -> tuple[ShardedKVCacheLayout, NixlAgent, dict[tuple[int, int], list[ReshardCopy]]]:
        if source_tp_size not in self._reshard_plans:
            assert self._layout is not None
            source_layout = shard_layout(self._layout, source_tp_size)
            local_layout = shard_layout(self._layout, self.tp_size)
            num_staging_blocks = max(
                min(_STAGING_BYTES, self._kv_cache_buffer.nbytes // 8) // source_layout.block_bytes, 1
            )
            agent = NixlAgent(
                self._kv_cache_buffer.new_empty(num_staging_blocks, source_layout.block_bytes), self._address
            )
            self._reshard_plans[source_tp_size] = (
                source_layout,
                agent,
                plan_reshard_copies(source_layout, local_layout, self._rank),
            )
        return self._reshard_plans[source_tp_size]


def _read_and_checksum(
    agent: PeerAgent,
    source: MemoryRegion,
    remote_block_ids: list[int],
    local_block_ids: list[int],
    shard_index: int,
) -> TransferJobResult:
    stats = agent.read(source, remote_block_ids, local_block_ids)
    checksums = (
        _compute_shard_checksums(agent.buffer, local_block_ids, shard_index).tolist()
        if stats.succeeded
        else []
    )
    return TransferJobResult(stats, len(local_block_ids) * agent.buffer.shape[1], checksums)


def _compute_shard_checksums(
    kv_cache_buffer: torch.Tensor, blocks: list[int], shard_index: int
) -> torch.Tensor:
    """Use the shard's offset in a host slot, so that the shards' checksums add up to the slot's checksum."""
    return compute_block_checksums(
        kv_cache_buffer,
        copy_to_device(np.array(blocks, np.int32), kv_cache_buffer.device),
        shard_index * kv_cache_buffer.shape[1],
    )
