"""The performance model of one model on one GPU."""

from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvferry.bench.workload import BenchError

BoundedCount = Annotated[int, Meta(ge=1, le=100_000_000)]
BoundedPositiveFloat = Annotated[float, Meta(ge=1e-6, le=1e9)]
_OVERLAP_NORM_ORDER = 1.6  # The p-norm that combines two times: 1 adds them, and infinity takes the maximum.
_MAX_FILE_BYTES = 1 << 20


class HardwareProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    step_ms: list[tuple[BoundedCount, BoundedPositiveFloat]]  # Step time by token count, without attention.
    read_ns: BoundedPositiveFloat  # Attention time per context token. A shared prefix counts once.
    pair_ns: BoundedPositiveFloat  # Attention time per query-key pair.
    request_ms: BoundedPositiveFloat  # The gateway and RPC overhead before the first token.
    kv_tokens: BoundedCount  # The capacity of the GPU's KV cache.
    kv_bytes_per_token: BoundedCount
    host_gb_per_s: BoundedPositiveFloat
    link_gb_per_s: BoundedPositiveFloat  # The bandwidth between two GPUs.
    gpus_per_node: BoundedCount = 8  # The GPUs of a node share one host tier.
    block_size: BoundedCount = 64
    max_num_seqs: BoundedCount = 256
    max_num_batched_tokens: BoundedCount = 8192
    mixed_tokens: BoundedCount = 512
    tile_tokens: BoundedCount = 256

    def __post_init__(self) -> None:
        if len(self.step_ms) < 2 or any(a[0] >= b[0] or a[1] > b[1] for a, b in pairwise(self.step_ms)):
            raise ValueError("step_ms needs two or more [tokens, ms] points, in rising order")
        if self.max_num_seqs > self.max_num_batched_tokens:
            raise ValueError("max_num_seqs is more than max_num_batched_tokens")

    def estimate_step_s(self, num_tokens: int, num_context_tokens: float, num_pairs: float) -> float:
        """Return the step's duration. Attention's memory reads and its arithmetic partly overlap."""
        index = min(max(bisect_left(self.step_ms, (num_tokens,)), 1), len(self.step_ms) - 1)
        (x0, y0), (x1, y1) = self.step_ms[index - 1], self.step_ms[index]
        dense_ms = y0 + (y1 - y0) * max(num_tokens - x0, 0) / (x1 - x0)
        attention_ns: float = (
            (num_context_tokens * self.read_ns) ** _OVERLAP_NORM_ORDER
            + (num_pairs * self.pair_ns) ** _OVERLAP_NORM_ORDER
        ) ** (1 / _OVERLAP_NORM_ORDER)
        return dense_ms * 1e-3 + attention_ns * 1e-9


QWEN3_8B_H100 = HardwareProfile(
    name="Qwen3-8B in bf16 on H100 80GB",
    step_ms=[
        (1, 5.21),
        (5, 5.96),
        (19, 6.24),
        (48, 6.35),
        (128, 6.65),
        (256, 8.6),
        (512, 12.4),
        (768, 17.8),
        (1024, 23.4),
        (6144, 128.5),
    ],
    read_ns=48.5,
    pair_ns=0.97,
    request_ms=5.0,
    kv_tokens=416_000,
    kv_bytes_per_token=144 * 1024,
    host_gb_per_s=45.0,
    link_gb_per_s=45.0,  # Assumes one 400 Gb/s network adapter for each GPU.
)


def read_profile(path: Path) -> HardwareProfile:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(_MAX_FILE_BYTES), type=HardwareProfile)
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BenchError(f"{path} is not a profile: {error}") from error
