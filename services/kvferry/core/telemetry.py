"""Worker telemetry. The ledger stores these records unchanged, so fields may only be added."""

from typing import Any

from msgspec import Struct

REPORT_INTERVAL_US = 1_000_000  # Workers report at each whole second of their host's clock.
LATENCY_BUCKETS_S = [round(base * 10.0**power, 4) for power in range(-3, 3) for base in (1, 1.5, 2.5, 5, 7.5)]


class LedgerRecord(Struct, kw_only=True, tag=True):
    """One line of the ledger. Each subclass states its `tag`, which is part of the stored format."""

    run_id: str = ""


class PrecisionInfo(Struct, kw_only=True):
    """Lists the dtypes in use. Each is measured separately, not inferred from the checkpoint's config."""

    checkpoint: list[str] | None  # The dtypes in the checkpoint files. None for random weights.
    weights: list[str]  # The dtypes in device memory.
    activations: list[str]
    kv_cache: list[str]
    accumulation: list[str]


class KernelInfo(Struct, kw_only=True):
    """Describes a launched kernel that has `variants` compiled specializations."""

    name: str
    variants: int
    sha256: str  # The digest of the variants' binaries.


class KernelProfile(Struct, kw_only=True):
    """Holds torch profiler totals for a GPU kernel or a CPU operator."""

    name: str
    calls: int
    total_us: float


class EngineRecord(LedgerRecord, tag="engine", kw_only=True):
    """Describes the software, precision and settings of one epoch of a worker."""

    worker: str
    epoch: int
    devices: list[str]
    architecture: str  # For example, sm_90.
    versions: dict[str, str]
    identity: str  # A digest of the weights and the KV cache layout.
    precision: PrecisionInfo
    settings: dict[str, Any]
    kernels: list[KernelInfo]
    # The absolute difference between one token's logprobs from a decode step and from a prefill.
    self_check_error: float | None
    profile: list[KernelProfile] | None = None  # Of the self-check, by descending total time.


class IntervalRecord(LedgerRecord, tag="interval", kw_only=True):
    """Aggregates the steps that ended between two readings of a worker's GPU energy counters."""

    worker: str
    epoch: int
    start_us: int
    end_us: int
    energy_mj: dict[str, tuple[int | None, int | None]]  # Each device's counter at the start and end.
    work_us: dict[str, int] = {}  # By request id. Each step's time is split in proportion to tokens.
    steps: int = 0
    bytes_read: int = 0  # Per device. This and `bytes_written` are estimates.
    bytes_written: int = 0
    blocks_in_use: int = 0
    blocks_total: int = 0


class IntervalReport(Struct):
    """Holds an interval's record, and the histogram of inter-token latency since the worker started."""

    interval: IntervalRecord
    gaps: list[int]  # A count for each of `LATENCY_BUCKETS_S`, and an overflow bucket.
    gaps_s: float  # The sum of the latencies.
