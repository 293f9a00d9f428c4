"""The configuration of the workers that `kvferry serve` starts."""

from typing import Literal

from msgspec import Struct

from kvferry.cluster.hub import ModelSource
from kvferry.core.config import (
    BatchConfig,
    CacheConfig,
    ModelConfig,
    OffloadConfig,
    PrefillPlacement,
    WorkerRole,
)

NodeGroups = Literal["gpu", "cpu"]


class AutoscalerConfig(Struct, frozen=True, kw_only=True):
    """The latency goals, and the maximum number of extra workers of each role."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    max_extra_prefill: int = 0
    max_extra_decode: int = 0
    interval_s: float = 10.0
    scale_down_s: float = 300.0

    def get_max_extra_workers(self, role: WorkerRole) -> int:
        return self.max_extra_prefill if role == "prefill" else self.max_extra_decode


class EngineConfig(Struct, frozen=True, kw_only=True):
    """The workers' settings and their placement."""

    source: ModelSource
    model: ModelConfig  # `path` is set once the files are downloaded.
    cache: CacheConfig
    batch: BatchConfig
    offload: OffloadConfig = OffloadConfig()
    num_prefill_workers: int = 1
    num_decode_workers: int = 1
    prefill_at: PrefillPlacement = "auto"
    ray_address: str | None = None  # None starts a private Ray.
    worker_timeout_s: int = 30  # Without a heartbeat for this long, an actor is replaced.
    prefill_tp_size: int = 1
    decode_tp_size: int = 1
    node_groups: NodeGroups | None = None  # If set, a worker needs the Ray resource named after its role.
    control_port: int | None = None  # For gateways on other machines.
    autoscaler: AutoscalerConfig | None = None

    @property
    def can_switch_roles(self) -> bool:
        """Whether workers may switch role. A node's offload store is laid out for `decode_tp_size`."""
        return bool(self.autoscaler) and self.prefill_tp_size == self.decode_tp_size

    def get_tp_size(self, role: WorkerRole) -> int:
        return self.prefill_tp_size if role == "prefill" else self.decode_tp_size
