"""Reads from peers into a KV cache buffer that NIXL cannot register."""

import logging
import os

import numpy as np
import torch

from kvferry.core.environment import STAGING_VARIABLE
from kvferry.device.runtime import DeviceEvent, copy_to_device
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent, TransferStats, is_nixl_error

logger = logging.getLogger(__name__)
_BUFFER_BYTES = 64 << 20


class StagedNixlAgent:
    """Reads into a staging buffer that this process allocates, then copies to `kv_cache_buffer`."""

    def __init__(self, kv_cache_buffer: torch.Tensor, host: str, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self.buffer = kv_cache_buffer
        block_count = min(max(buffer_bytes // kv_cache_buffer.shape[1], 1), len(kv_cache_buffer))
        self._staging_agent = NixlAgent(
            kv_cache_buffer.new_empty(block_count, kv_cache_buffer.shape[1]), host
        )

    def read(
        self, source: MemoryRegion, remote_block_ids: list[int], local_block_ids: list[int]
    ) -> TransferStats:
        """See `NixlAgent.read`."""
        buffer, batch_stats = self._staging_agent.buffer, []
        for start in range(0, len(local_block_ids), len(buffer)):
            batch = slice(start, start + len(buffer))
            block_count = len(local_block_ids[batch])
            batch_stats.append(
                self._staging_agent.read(source, remote_block_ids[batch], list(range(block_count)))
            )
            if not batch_stats[-1].succeeded:
                break
            destinations = copy_to_device(np.array(local_block_ids[batch], np.int64), buffer.device)
            self.buffer.index_copy_(0, destinations, buffer[:block_count])
            DeviceEvent(buffer.device).synchronize()
        descriptor_count = sum(stats.num_descriptors for stats in batch_stats)
        return batch_stats[-1]._replace(num_descriptors=descriptor_count, submit_us=batch_stats[0].submit_us)


PeerAgent = NixlAgent | StagedNixlAgent


def create_peer_agent(kv_cache_buffer: torch.Tensor, host: str) -> PeerAgent:
    """Fall back to staging if an RDMA device refuses `kv_cache_buffer`, which is a CUDA IPC mapping."""
    if os.environ.get(STAGING_VARIABLE) != "1":
        try:
            return NixlAgent(kv_cache_buffer, host)
        except Exception as error:
            if not is_nixl_error(error):
                raise
            logger.warning("NIXL cannot register the KV cache (%s), so reads use a staging buffer.", error)
    return StagedNixlAgent(kv_cache_buffer, host)
