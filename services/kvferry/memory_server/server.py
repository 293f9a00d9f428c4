"""The process that owns a device's memory. It runs no requests, so the memory survives a worker's crash.

CUDA IPC memory is invalid after its exporter exits, but stays allocated until every importer has exited.
"""

import os
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from kvferry.core import rpc
from kvferry.core.actor_info import MemoryServerInfo
from kvferry.core.config import CacheConfig, ModelConfig, OffloadConfig, WorkerInfo
from kvferry.core.errors import StartupError
from kvferry.core.trace import now_us
from kvferry.device.runtime import get_local_device
from kvferry.device.shared_memory import (
    SharedDeviceMemory,
    SharedMemoryHandle,
    attach_shared_memory,
    get_packed_size,
    unpack_tensors,
)
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.quota import BlockQuotaAllocator, QuotaRequest, ReleaseBlocks
from kvferry.kv_cache.sharding import shard_layout
from kvferry.kv_offload.server import OffloadStoreServer
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.memory_server.sizing import (
    GIB,
    can_pack_weights,
    compute_kv_cache_size,
    compute_offload_store_size,
    get_available_bytes,
    require_memory,
)
from kvferry.models.loading import load_weights
from kvferry.models.spec import ModelSpec, load_model_spec
from kvferry_kernels.linear.weights import FP8_DTYPE


class DeviceMemoryHandles(msgspec.Struct):
    weights: SharedMemoryHandle
    kv_cache: SharedMemoryHandle
    region: MemoryRegion


class MappedDeviceMemory(NamedTuple):
    """A memory server's weights and KV cache, as mapped by a worker on the same device."""

    spec: ModelSpec
    layout: KVCacheLayout
    weights: dict[str, torch.Tensor]
    kv_cache_buffer: torch.Tensor
    region: MemoryRegion


def decode_memory(server_info: MemoryServerInfo) -> DeviceMemoryHandles:
    return msgspec.msgpack.decode(server_info.memory, type=DeviceMemoryHandles)


def map_device_memory(server_info: MemoryServerInfo) -> MappedDeviceMemory:
    device = get_local_device()
    spec = load_model_spec(server_info.model, device)
    if str(spec.architecture) != server_info.architecture:
        raise StartupError(
            f"The configuration in {server_info.model.path} has changed since its weights were loaded."
        )
    layout = build_kv_cache_layout(spec, server_info.cache, device)
    memory = decode_memory(server_info)
    kv_cache_buffer = attach_shared_memory(memory.kv_cache).view(-1, layout.block_bytes)[
        : server_info.num_blocks
    ]
    return MappedDeviceMemory(
        spec,
        layout,
        unpack_tensors(attach_shared_memory(memory.weights), spec.get_tensor_specs()),
        kv_cache_buffer,
        memory.region,
    )


class MemoryServer:
    """Each rank of a worker has its own server. Only that of rank 0 grants block quotas."""

    async def start(
        self,
        model: ModelConfig,
        cache: CacheConfig,
        num_workers: int,
        secret: bytes,
        host: str,
        max_num_batched_tokens: int | None = None,
    ) -> MemoryServerInfo:
        """Load the weights, and allocate a KV cache that leaves memory for `num_workers` workers."""
        device = get_local_device()
        spec = load_model_spec(model, device)
        tensor_specs, layout = spec.get_tensor_specs(), build_kv_cache_layout(spec, cache, device)
        _require_fp8_support(device, [layout.dtype, *(dtype for _, dtype in tensor_specs.values())])
        require_memory("the weights", get_packed_size(tensor_specs), get_available_bytes(device, cache))
        self._weights = SharedDeviceMemory(get_packed_size(tensor_specs), device)
        digest = load_weights(spec, unpack_tensors(self._weights.data, tensor_specs))

        num_blocks, max_model_len = compute_kv_cache_size(
            spec, layout, cache, device, num_workers, max_num_batched_tokens
        )
        self._kv_cache_memory = SharedDeviceMemory(num_blocks * layout.block_bytes, device)
        self._nixl_agent = NixlAgent(self._kv_cache_memory.data.view(num_blocks, -1), host)
        self._quota_allocator: BlockQuotaAllocator[rpc.RpcChannel] = BlockQuotaAllocator(num_blocks)
        self._server, address = await rpc.listen(host, secret, self._handle_connection)

        dtype, num_tokens = str(spec.dtype).removeprefix("torch."), num_blocks * layout.block_size
        summary = (
            f"{device.type}: {len(self._weights.data) / GIB:.2f} GiB of weights, activations in {dtype}, "
        )
        summary += f"KV cache for {num_tokens:,} tokens"
        if max_model_len < (cache.max_model_len or spec.max_model_len):
            summary += f"; a request of more than {max_model_len:,} tokens needs the offload tiers"
        memory = DeviceMemoryHandles(
            self._weights.get_handle(), self._kv_cache_memory.get_handle(), self._nixl_agent.export_region()
        )
        self._spec, self._layout = spec, layout
        self.info = MemoryServerInfo(
            model=model,
            cache=cache,
            device=_get_device_id(device),
            pid=os.getpid(),
            address=address,
            identity=sha256(digest + layout.get_identity_string().encode()).digest(),
            architecture=str(spec.architecture),
            max_model_len=max_model_len,
            num_blocks=num_blocks,
            can_pack_weights=can_pack_weights(
                spec, cache, device, num_workers, len(self._kv_cache_memory.data)
            ),
            memory=msgspec.msgpack.encode(memory),
            summary=summary,
        )

        return self.info

    def reconcile_ranks(self, others: list[MemoryServerInfo]) -> MemoryServerInfo:
        """Limit the number of blocks to the minimum over all ranks. Call this before any worker starts."""
        if any(other.identity != self.info.identity for other in others):
            raise StartupError(
                "The ranks of a worker hold different weights, or run them in different types."
            )
        smallest = min([self.info, *others], key=lambda info: info.num_blocks)
        self._quota_allocator = BlockQuotaAllocator(smallest.num_blocks)
        self.info = replace(
            self.info,
            num_blocks=smallest.num_blocks,
            max_model_len=smallest.max_model_len,
            summary=f"{len(others) + 1} ranks, each {smallest.summary}",
        )
        return self.info

    async def start_store(
        self,
        store_id: str,
        offload_config: OffloadConfig,
        run_id: str,
        secret: bytes,
        redis_url: str | None,
        tp_size: int = 1,
    ) -> WorkerInfo | None:
        """Start this node's offload store for workers of `tp_size` ranks, unless both tiers are disabled."""
        kv_cache_buffer = self._kv_cache_memory.data
        reserved_bytes = 0 if kv_cache_buffer.is_cuda else len(kv_cache_buffer) * self.info.model.ranks
        store_config = compute_offload_store_size(
            offload_config, shard_layout(self._layout, tp_size), reserved_bytes
        )
        if store_config is None:
            return None
        self.store_server = OffloadStoreServer()
        template = WorkerInfo(
            id=store_id,
            role="store",
            epoch=now_us(),
            pid=os.getpid(),
            address=self.info.address,
            device="host",
            identity=self.info.identity,
            block_size=self._layout.block_size,
            max_model_len=self._spec.max_model_len,
            vocab_size=self._spec.vocab_size,
            ranks=tp_size,
        )
        return await self.store_server.start(template, store_config, run_id, secret, redis_url)

    async def _handle_connection(self, channel: rpc.RpcChannel) -> None:
        """Serve a worker's quota requests. The connection closes when it exits, which frees its blocks."""
        try:
            async for message in channel.iter_messages(QuotaRequest | ReleaseBlocks):
                self._update_quotas(channel, message)
        finally:
            self._update_quotas(channel, None)

    def _update_quotas(self, channel: rpc.RpcChannel, message: QuotaRequest | ReleaseBlocks | None) -> None:
        for worker, grant in self._quota_allocator.update(channel, message).items():
            worker.send(grant)


def _require_fp8_support(device: torch.device, dtypes: list[torch.dtype]) -> None:
    if device.type == "cuda" and FP8_DTYPE in dtypes and torch.cuda.get_device_capability() < (8, 9):
        raise StartupError(
            f"FP8 needs a GPU of compute capability 8.9 or more, not {torch.cuda.get_device_name()}"
        )


def _get_device_id(device: torch.device) -> str:
    if device.type == "cuda":
        return f"gpu-{torch.cuda.get_device_properties(device).uuid}"
    return f"cpu-{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
