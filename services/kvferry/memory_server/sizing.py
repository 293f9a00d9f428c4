"""Computes the sizes of the KV cache and the offload store, and the resulting maximum sequence length."""

from bisect import bisect_right
from pathlib import Path

import psutil
import torch

from kvferry.core import cgroups
from kvferry.core.config import CacheConfig, OffloadConfig
from kvferry.core.errors import StartupError
from kvferry.device.shared_memory import get_packed_size
from kvferry.engine.build import GPU_MAX_BATCHED_TOKENS
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.sharding import ShardedKVCacheLayout
from kvferry.kv_offload.server import OffloadStoreConfig, get_num_reservable_slots
from kvferry.models.lora import get_lora_pool_bytes
from kvferry.models.spec import ModelSpec

GIB = 1 << 30
_GPU_WORKER_BYTES = int(1.25 * GIB)  # For a CUDA context, CUDA graphs, attention buffers and logits.
_ATTENTION_TOKEN_BYTES = 1 << 14  # Attention buffer bytes for each token above the default step size.
_COLLECTIVE_BYTES = int(1.5 * GIB)  # For NCCL's buffers and kernels, and for partial sums.
_CPU_KV_CACHE_BYTES = 4 * GIB
_MIN_STAGING_BLOCKS = 128  # The minimum number of host slots through which a disk tier is accessed.


def get_available_bytes(device: torch.device, cache: CacheConfig) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total = torch.cuda.mem_get_info()
        return int(free_bytes - (1 - cache.gpu_memory_utilization) * total)
    return int(min(psutil.virtual_memory().available, cgroups.get_available_memory()))


def require_memory(description: str, num_bytes: int, free_bytes: int) -> None:
    if num_bytes > free_bytes:
        raise StartupError(
            f"too little memory: {description} would take {num_bytes / GIB:.2f} GiB, "
            f"and {max(free_bytes, 0) / GIB:.2f} GiB is free"
        )


def compute_kv_cache_size(
    spec: ModelSpec,
    layout: KVCacheLayout,
    cache: CacheConfig,
    device: torch.device,
    num_workers: int,
    max_num_batched_tokens: int | None,
) -> tuple[int, int]:
    """Return the number of blocks, and the longest sequence that all workers can hold simultaneously."""
    if (cache.max_model_len or 0) > spec.max_model_len:
        raise StartupError(
            f"--max-model-len {cache.max_model_len} is more than "
            f"the model's window of {spec.max_model_len} tokens"
        )
    context_length = cache.max_model_len or spec.max_model_len

    def get_required_bytes(num_tokens: int) -> int:
        return layout.get_min_num_blocks(num_tokens) * num_workers * layout.block_bytes

    free_bytes, lora_bytes = get_available_bytes(device, cache), num_workers * get_lora_pool_bytes(spec)
    if lora_bytes:  # On a GPU, LoRA steps have their own CUDA graphs.
        lora_bytes += num_workers * _GPU_WORKER_BYTES // 2 if device.type == "cuda" else 0
        require_memory("the adapters (--max-loras, --max-lora-rank)", lora_bytes, free_bytes)
        free_bytes -= lora_bytes
    if device.type == "cuda":
        num_step_tokens = max(max_num_batched_tokens or 0, GPU_MAX_BATCHED_TOKENS)
        activation_bytes = num_step_tokens * spec.architecture.peak_activation_size * spec.dtype.itemsize
        activation_bytes += (num_step_tokens - GPU_MAX_BATCHED_TOKENS) * _ATTENTION_TOKEN_BYTES
        collective_bytes = _COLLECTIVE_BYTES if spec.config.ranks > 1 else 0
        num_bytes = free_bytes = free_bytes - num_workers * (
            _GPU_WORKER_BYTES + activation_bytes + collective_bytes
        )
    else:
        tp_size = spec.config.ranks  # All CPU ranks share one host's memory.
        num_bytes = min(
            max(_CPU_KV_CACHE_BYTES // tp_size, get_required_bytes(context_length)),
            free_bytes // 2 // tp_size,
        )
    if cache.kv_cache_gb is not None:
        num_bytes = int(cache.kv_cache_gb * GIB)
        require_memory("the KV cache (--kv-cache-gb)", num_bytes, free_bytes)
    max_length = bisect_right(range(context_length + 1), num_bytes, key=get_required_bytes) - 1
    if max_length < (min_length := min(context_length, 4 * layout.block_size)):
        raise StartupError(
            f"too little memory: {num_workers} worker(s) need KV cache for at least {min_length} tokens "
            f"each, and there is {max(num_bytes, 0) / GIB:.3f} GiB. "
            "Raise --kv-cache-gb or --gpu-memory-utilization"
        )
    return num_bytes // layout.block_bytes, max_length


def compute_max_model_len(
    spec: ModelSpec,
    layout: KVCacheLayout,
    cache: CacheConfig,
    max_resident_tokens: int,
    tier_slots: tuple[int, ...],
) -> int:
    """A sequence longer than `max_resident_tokens` is streamed from the offload tiers."""
    max_streamed_tokens = (
        sum(map(get_num_reservable_slots, tier_slots)) * layout.block_size
        if layout.is_uniform_full_attention
        else 0
    )
    max_length = max(max_resident_tokens, max_streamed_tokens)
    if (cache.max_model_len or 0) > max_length:
        raise StartupError(
            f"too little memory for --max-model-len {cache.max_model_len}: a worker's KV cache holds "
            f"{max_resident_tokens} tokens, and it can stream {max_streamed_tokens} from the offload tiers. "
            "Lower --max-model-len, or raise --host-cache-gb, --disk-cache-gb, --kv-cache-gb "
            "or --gpu-memory-utilization"
        )
    return min(max_length, cache.max_model_len or spec.max_model_len)


def can_pack_weights(
    spec: ModelSpec, cache: CacheConfig, device: torch.device, num_workers: int, kv_cache_bytes: int
) -> bool:
    """Return whether one packed copy per CPU worker fits in half of the memory that the KV cache leaves."""
    packed_bytes = num_workers * spec.config.ranks * get_packed_size(spec.get_tensor_specs())
    return (
        device.type == "cpu"
        and packed_bytes <= (get_available_bytes(device, cache) - spec.config.ranks * kv_cache_bytes) // 2
    )


def compute_offload_store_size(
    offload_config: OffloadConfig, layout: ShardedKVCacheLayout, reserved_bytes: int
) -> OffloadStoreConfig | None:
    """`reserved_bytes` is host memory that is allocated but may not be resident yet."""
    free_bytes = get_available_bytes(torch.device("cpu"), CacheConfig()) - reserved_bytes
    num_bytes = (
        free_bytes // 4 if offload_config.host_cache_gb is None else int(offload_config.host_cache_gb * GIB)
    )
    if offload_config.host_cache_gb:
        require_memory("the host tier (--host-cache-gb)", num_bytes, free_bytes)
    slot_bytes = layout.num_unique_shards * layout.block_bytes
    num_slots = max(num_bytes // slot_bytes, _MIN_STAGING_BLOCKS if offload_config.disk_cache_gb else 0)
    if num_slots < 4 * len(layout.groups):
        return None
    # Slots with another shard count have the same keys and would pass their checksums, so keep them apart.
    directory = Path(
        offload_config.disk_path, f"pieces-{layout.num_unique_shards}" if layout.num_unique_shards > 1 else ""
    )
    return OffloadStoreConfig(slot_bytes, num_slots, int(offload_config.disk_cache_gb * GIB), directory)
