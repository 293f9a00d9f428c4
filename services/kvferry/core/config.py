"""The configuration that the cluster passes to its workers, and the descriptions of running workers."""

from typing import Literal

from msgspec import Struct

WorkerRole = Literal["prefill", "decode", "store"]  # A store serves a node's offload tiers.
PrefillPlacement = Literal["auto", "remote", "local"]
KvCacheDtype = Literal["auto", "fp8", "turboquant_k8v4", "turboquant_k8v3"]
Address = tuple[str, int]
# A worker recomputes KV whose load from the offload tiers would take more than this many times as long.
# The ratio exceeds 1 because a load delays one request, and a prefill delays every request in its steps.
MAX_RESTORE_TIME_RATIO = 4.0


class LoraConfig(Struct, frozen=True, kw_only=True):
    """Limits the LoRA adapters of each worker."""

    max_loras: int = 4  # Adapters in device memory, and therefore in one step.
    max_lora_rank: int = 16
    max_cpu_loras: int = 8  # Adapters cached in host memory.


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Selects the checkpoint to load, its precision and its sharding."""

    path: str  # A local directory.
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    speculative_method: Literal["ngram", "mtp"] = "ngram"  # "mtp" also loads the MTP layer.
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: Literal["fp8"] | None = None
    expert_parallel: bool = False  # Each rank holds whole experts instead of a shard of every expert.
    ranks: int = 1  # The tensor-parallel size.
    rank: int = 0  # The rank whose shard is loaded.
    lora: LoraConfig | None = None


class CacheConfig(Struct, frozen=True, kw_only=True):
    """Sets the size and format of one device's KV cache."""

    block_size: int | None = None  # In tokens. None selects the device's default.
    kv_cache_dtype: KvCacheDtype = "auto"
    max_model_len: int | None = None  # None is the model's context length, limited by memory.
    gpu_memory_utilization: float = 0.95
    kv_cache_gb: float | None = None  # None derives the size from free memory.
    lease_s: float = 120.0  # How long either side of a transfer holds blocks without a message.


class OffloadConfig(Struct, frozen=True, kw_only=True):
    """Sets the size of each node's host and disk tiers."""

    host_cache_gb: float | None = None  # None is a quarter of the free host memory.
    disk_cache_gb: float = 0.0
    disk_path: str = ""


class BatchConfig(Struct, frozen=True, kw_only=True):
    """Limits the size of one engine step."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # None selects the device's default.
    num_speculative_tokens: int = 12  # Per sequence and step. 0 disables speculative decoding.
    profile_kernels: bool = False  # Profile the steps of the start-up self-check.


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """Describes a running worker to routers and other workers."""

    id: str
    role: WorkerRole
    epoch: int  # Increases with each restart, which invalidates the worker's cached blocks.
    pid: int
    address: Address
    device: str  # Equal for workers that share a GPU, or one node's CPU cores.
    identity: bytes  # A digest of the weights, the KV cache layout and the dtype.
    block_size: int
    max_model_len: int
    vocab_size: int
    resident_len: int = 1 << 62  # The longest sequence that fits in device memory.
    has_head: bool = True  # False for an embedding model without an LM head.
    store: str | None = None  # The id of the node's offload store.
    state: Literal["serving", "draining", "down", "retired"] = "serving"  # Set by the supervisor.
    segments_refusal: str | None = None  # The reason why segment reuse is unsupported.
    ranks: int = 1  # For a store, the tensor-parallel size of its workers.
    devices: tuple[str, ...] = ()  # The device of each rank, if `ranks` > 1.


class ClusterInfo(Struct, frozen=True, kw_only=True):
    """Holds what a gateway needs to connect to the workers."""

    run_id: str
    secret: bytes  # Authenticates every connection within the cluster.
    workers: tuple[WorkerInfo, ...]
    redis_url: str | None = None
    prefill_at: PrefillPlacement = "auto"
