"""Copies blocks through NIXL, with its UCX backend for memory and its POSIX backend for files."""

import ipaddress
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct

from kvferry.core.receipts import StorageTier
from kvferry.core.trace import now_us

_TRANSFER_TIMEOUT_S = 30.0
_PEER_BACKOFF_S = 10.0  # After a timeout, transfers with that peer fail immediately for this long.
_POLL_INTERVAL_S = 2e-5
_PROGRESS_SLEEP_US = 200_000  # With NIXL's default of 0, its progress thread busy-waits on a core.
_BACKEND_INIT_LOCK = threading.Lock()  # A backend reads its settings from the environment.
_CONNECTED_AGENTS: set[bytes] = set()  # Process-wide, as is UCX's cache of CUDA IPC mappings.


class MemoryRegion(Struct, frozen=True):
    """Contiguous blocks in device memory, host memory or a file."""

    tier: StorageTier
    address: int
    agent_metadata: bytes = b""  # NIXL's metadata of the owning process. Empty for this process.
    file_descriptor: int = 0  # Used only for the disk tier.
    blocks_per_segment: int = 1 << 40  # No descriptor crosses a multiple of this block index.


class TransferStats(NamedTuple):
    transport: str
    num_descriptors: int
    submit_us: int
    completion_us: int
    succeeded: bool


@contextmanager
def _restrict_ucx_to_loopback() -> Iterator[None]:
    """Set `UCX_NET_DEVICES` temporarily, because UCX listens on every network device by default."""
    previous_value = os.environ.get("UCX_NET_DEVICES")
    os.environ["UCX_NET_DEVICES"] = "lo"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ["UCX_NET_DEVICES"]
        else:
            os.environ["UCX_NET_DEVICES"] = previous_value


class NixlAgent:
    """Copies blocks to and from `buffer`, of shape [block, byte]. It is not thread-safe.

    If `host` is None, the agent can access only regions of its own process.
    """

    def __init__(self, buffer: torch.Tensor, host: str | None, backend: str = "UCX") -> None:
        if host is not None and ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if buffer.is_cuda:  # Otherwise UCX stages a READ between GPU buffers through host memory.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        from nixl_cu13 import _bindings as nixl

        self._nixl = nixl
        self._block_bytes = buffer.shape[1]
        self.buffer = buffer
        self.local_region = MemoryRegion("gpu" if buffer.is_cuda else "host", buffer.data_ptr())
        config = nixl.nixlAgentConfig()
        config.useProgThread = host is not None
        config.pthrDelay = _PROGRESS_SLEEP_US
        name = f"kvferry-{secrets.token_hex(8)}"
        self._agent = nixl.nixlAgent(name, config)
        # With peer error handling enabled, UCX copies between host and GPU about 100 times slower.
        settings = {"ucx_error_handling_mode": "none"} if host is None and backend == "UCX" else {}
        with _BACKEND_INIT_LOCK, _restrict_ucx_to_loopback() if host is None else nullcontext():
            self._backends = {self._agent.createBackend(backend, settings): backend}
        self._peers: dict[bytes, Any] = {b"": name}
        self._peer_backoff = b"", 0.0  # The peer's metadata, and the time at which its backoff ends.
        self.register_memory(self.local_region, 0, len(buffer))

    def register_memory(self, region: MemoryRegion, first_block: int, num_blocks: int) -> None:
        """Register `num_blocks` blocks of a local `region`, starting at `first_block`."""
        extent = (
            region.address + first_block * self._block_bytes,
            num_blocks * self._block_bytes,
            region.file_descriptor,
            "",
        )
        self._agent.registerMem(self._nixl.nixlRegDList(self._get_memory_type(region), [extent]), [])

    def export_region(self) -> MemoryRegion:
        """Return the region through which other processes access `buffer`."""
        return MemoryRegion(self.local_region.tier, self.local_region.address, self._agent.getLocalMD())

    def read(
        self,
        source: MemoryRegion,
        remote_block_ids: list[int],
        local_block_ids: list[int],
        slices_per_block: int = 1,
    ) -> TransferStats:
        """Copy `remote_block_ids` of `source` to `local_block_ids`. No write occurs after this returns.

        If `slices_per_block` is greater than 1, both lists index slices instead of blocks.
        """
        return self._transfer(
            self._nixl.NIXL_READ, source, remote_block_ids, local_block_ids, slices_per_block
        )

    def write(
        self, target: MemoryRegion, remote_block_ids: list[int], local_block_ids: list[int]
    ) -> TransferStats:
        return self._transfer(self._nixl.NIXL_WRITE, target, remote_block_ids, local_block_ids)

    def _transfer(
        self,
        operation: Any,
        remote_region: MemoryRegion,
        remote_ids: list[int],
        local_ids: list[int],
        slices_per_block: int = 1,
    ) -> TransferStats:
        slice_bytes = self._block_bytes // slices_per_block
        pairs = np.array(sorted(zip(remote_ids, local_ids, strict=True)), np.int64).T
        is_discontiguous = (np.diff(pairs) != 1).any(0) | (
            pairs[0, 1:] % (remote_region.blocks_per_segment * slices_per_block) == 0
        )
        starts = np.flatnonzero(np.r_[True, is_discontiguous])
        sizes = np.diff(starts, append=len(local_ids)) * slice_bytes

        def build_descriptors(region: MemoryRegion, blocks: Any) -> Any:
            addresses = region.address + blocks[starts] * slice_bytes
            rows = np.stack([addresses, sizes, np.full_like(sizes, region.file_descriptor)], 1)
            return self._nixl.nixlXferDList(self._get_memory_type(region), rows.astype(np.uint64))

        transport, status, request = "none", None, None
        submit_us = now_us()
        if remote_region.agent_metadata == self._peer_backoff[0] and time.monotonic() < self._peer_backoff[1]:
            return TransferStats(transport, len(starts), submit_us, submit_us, False)
        try:
            if remote_region.agent_metadata not in self._peers:
                _CONNECTED_AGENTS.add(remote_region.agent_metadata)
                self._peers[remote_region.agent_metadata] = self._agent.loadRemoteMD(
                    remote_region.agent_metadata
                )
            local = build_descriptors(self.local_region, pairs[1])
            remote = build_descriptors(remote_region, pairs[0])
            request = self._agent.createXferReq(
                operation, local, remote, self._peers[remote_region.agent_metadata], b"", []
            )
            transport = self._backends[self._agent.queryXferBackend(request)]
            submit_us, deadline = now_us(), time.monotonic() + _TRANSFER_TIMEOUT_S
            status = self._agent.postXferReq(request, b"")
            # A copy within this process cannot be cancelled, so it has no timeout.
            while status == self._nixl.NIXL_IN_PROG and (
                not remote_region.agent_metadata or time.monotonic() < deadline
            ):
                time.sleep(_POLL_INTERVAL_S)
                status = self._agent.getXferStatus(request)
        except Exception as error:
            if not is_nixl_error(error):
                raise
        stats = TransferStats(transport, len(starts), submit_us, now_us(), status == self._nixl.NIXL_SUCCESS)
        if request is not None:
            self._agent.releaseXferReq(request)
        if not stats.succeeded and remote_region.agent_metadata:
            self._disconnect(remote_region)
            if status == self._nixl.NIXL_IN_PROG:
                self._peer_backoff = remote_region.agent_metadata, time.monotonic() + _PEER_BACKOFF_S
        return stats

    def _disconnect(self, source: MemoryRegion) -> None:
        """Close the endpoint of `source`, which cancels its transfers in flight."""
        try:
            if peer := self._peers.pop(source.agent_metadata, None):
                self._agent.invalidateRemoteMD(peer)
        except self._nixl.nixlNotFoundError:
            pass  # NIXL has already removed the peer after a connection failure.

    def _get_memory_type(self, region: MemoryRegion) -> Any:
        return {"gpu": self._nixl.VRAM_SEG, "host": self._nixl.DRAM_SEG, "disk": self._nixl.FILE_SEG}[
            region.tier
        ]


def has_connected_to(region: MemoryRegion) -> bool:
    """Return whether any agent of this process has connected to `region`, which UCX may then still map."""
    return region.agent_metadata in _CONNECTED_AGENTS


def is_nixl_error(error: Exception) -> bool:
    """Match by class name, because NIXL's exceptions have no common base class."""
    return type(error).__name__.startswith("nixl")
