"""The bytes that a decode step must read, and this device's read bandwidth."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from unittest.mock import patch

import torch

from kernels import time_kernel_us
from kvferry.device.runtime import get_local_device
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.layers import moe
from kvferry.layers.mla import MlaCacheSpec
from kvferry.models.spec import ModelSpec
from kvferry_kernels.linear.ops import NormWeight, rms_norm
from kvferry_kernels.moe.ops import fused_moe
from kvferry_kernels.moe.routing import MoeWeights, select_experts


def time_call_us(run: Callable[[int], object], repeats: int) -> float:
    """Return the microseconds per call. On a GPU, the calls run inside a CUDA graph."""
    if torch.cuda.is_available():
        return time_kernel_us(run, repeats)
    start = time.perf_counter()
    run(0)
    return (time.perf_counter() - start) * 1e6


def measure_read_bandwidth() -> float:
    """Return the bandwidth in bytes per microsecond."""
    buffer = torch.ones(
        1 << (30 if torch.cuda.is_available() else 24), dtype=torch.bfloat16, device=get_local_device()
    )
    return buffer.nbytes / time_call_us(lambda _: buffer.sum(), 2)


def get_device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def count_weight_bytes(spec: ModelSpec, include_head: bool = True) -> int:
    """Exclude routed experts, and the float32 scales that the loader expands to each row."""
    head_prefix = "model.embed_tokens." if spec.architecture.config.tie_word_embeddings else "lm_head."
    prefixes = ("model.layers.", head_prefix) if include_head else ("model.layers.",)
    return sum(
        prod(shape) * dtype.itemsize
        for name, (shape, dtype) in spec.get_tensor_specs().items()
        if name.startswith(prefixes) and ".experts." not in name and not name.endswith(".weight_scale")
    )


def count_state_bytes(layout: KVCacheLayout, context_len: int) -> float:
    """Count the cache bytes that one sequence reads. The write of a recurrent state is excluded."""
    total = 0.0
    for spec, offset in zip(layout.specs, layout.layer_offsets, strict=True):
        max_tokens = spec.top_k if isinstance(spec, MlaCacheSpec) else spec.retention.lookback_tokens
        num_tokens = (
            layout.block_size if spec.retention.is_recurrent else min(context_len, max_tokens or context_len)
        )
        total += (offset.end - offset.start) * num_tokens / layout.block_size
    return total


class ExpertUsageCounter:
    """Counts the experts that MoE layers select within `record_calls`."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.num_used_experts = 0
        self.num_expected_experts = 0.0  # The expectation under uniformly random routing.

    @contextmanager
    def record_calls(self, num_tokens: int) -> Iterator[None]:
        """Rows after `num_tokens` are padding. The steps must run eagerly, without CUDA graph replay."""

        def record_call(x: torch.Tensor, norm: NormWeight, experts: MoeWeights, *rest: torch.Tensor) -> None:
            logits = rms_norm(x, norm)[:num_tokens].float() @ experts.router[: experts.num_experts].float().T
            num_used = len(select_experts(logits, experts.bias, experts.routing)[0].unique())
            tensors = [tensor for w in (experts.gate_up, experts.down) for tensor in (w.data, w.fp4_scale)]
            total_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
            self.num_bytes += num_used * total_bytes // experts.num_experts
            self.num_used_experts += num_used
            self.num_expected_experts += experts.num_experts * (
                1 - (1 - experts.routing.top_k / experts.num_experts) ** len(logits)
            )
            fused_moe(x, norm, experts, *rest)

        with patch.object(moe, "fused_moe", record_call):
            yield


@contextmanager
def profile_slowest_kernels() -> Iterator[None]:
    """Print the slowest kernels on exit. A kernel that is launched early includes its waiting time."""
    with torch.profiler.profile() as profiler:
        yield
    key = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    for event in sorted(profiler.key_averages(), key=lambda event: -getattr(event, key))[:14]:
        print(f"{getattr(event, key) / event.count:10.1f} µs x {event.count:<5} {event.key[:70]}")
