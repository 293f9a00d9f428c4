"""Records the Triton launches of a worker on a simulated GPU.

The real engine is built over meta tensors, which have shapes, strides and offsets but no data.
"""

import json
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton

from kvferry.core.config import BatchConfig, CacheConfig, LoraConfig, ModelConfig
from kvferry.engine.build import GPU_MAX_BATCHED_TOKENS, build_engine
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.spec import load_model_spec
from kvferry.worker.segments.compatibility import get_unsupported_reason
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry_kernels.attention.incremental import IncrementalAttention
from kvferry_kernels.kv_ops.anchor_match import match_anchors
from kvferry_kernels.kv_ops.checksum import compute_block_checksums
from kvferry_kernels.linear.weights import FP8_DTYPE

_GPU = torch.device("cuda")
_META = torch.device("meta")
_BLOCK_COUNT = 1024
# Tile choices depend on ranges of token counts, and each range includes a power of two.
_STEP_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, GPU_MAX_BATCHED_TOKENS]


class _NoOp:
    """Replaces CUDA streams and graphs."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _NoOp


@contextmanager
def simulate_device(architecture, on_launch):
    """Inside, torch reports a GPU of `architecture`, and a launch calls `on_launch` instead of running.

    The kernels cache the device's properties, so a process can simulate only one architecture.
    """
    properties = SimpleNamespace(
        multi_processor_count=architecture.multiprocessor_count,
        shared_memory_per_block_optin=architecture.shared_memory_bytes,
    )

    def record_launch(kernel, *args, grid, warmup, **kwargs):
        on_launch(kernel, grid, args, kwargs)

    no_ops = ("graph_pool_handle", "Stream", "current_stream", "synchronize", "CUDAGraph")
    patches = [
        patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            get_device_capability=lambda: architecture.capability,
            get_device_properties=lambda: properties,
            stream=nullcontext,
            **dict.fromkeys(no_ops, _NoOp),
        ),
        patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False, pin_memory=lambda tensor: tensor),
        patch.object(triton.JITFunction, "run", record_launch),
        patch("kvferry.executor.cuda_graphs.compile_only", nullcontext),
        patch("kvferry.executor.cuda_graphs._CUDA_GRAPH_SIZES", _STEP_SIZES),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


def run_deployment(deployment):
    """Make every launch of a worker, unless the simulated GPU refuses the deployment's formats."""
    with TemporaryDirectory() as model_directory:
        (Path(model_directory) / "config.json").write_text(json.dumps(deployment.get_config_json()))
        config = ModelConfig(
            path=model_directory,
            load_format="dummy",
            dtype=deployment.dtype,
            speculative_method=deployment.speculative_method,
            lora=deployment.max_lora_rank and LoraConfig(max_lora_rank=deployment.max_lora_rank),
        )
        spec = load_model_spec(config, _GPU)
    layout = build_kv_cache_layout(spec, CacheConfig(kv_cache_dtype=deployment.kv_cache_dtype), _GPU)
    weights = {
        name: torch.empty(shape, dtype=dtype, device=_META)
        for name, (shape, dtype) in spec.get_tensor_specs().items()
    }
    uses_fp8 = FP8_DTYPE in {layout.dtype, *(tensor.dtype for tensor in weights.values())}
    if uses_fp8 and torch.cuda.get_device_capability() < (8, 9):  # The memory server rejects this.
        return
    kv_cache_buffer = torch.empty(_BLOCK_COUNT, layout.block_bytes, dtype=torch.uint8, device=_META)
    engine = build_engine(spec, weights, layout, kv_cache_buffer, BatchConfig())
    compute_block_checksums(kv_cache_buffer, _create_indices(2))
    if layout.is_uniform_full_attention:
        _attend_to_offloaded_blocks(engine.model_runner, spec.dtype)
    if get_unsupported_reason(engine.model_runner) is None:
        _reuse_segments(engine)


def _create_indices(*shape):
    return torch.empty(shape, dtype=torch.int32, device=_META)


def _attend_to_offloaded_blocks(runner, dtype):
    state = runner.layout.specs[0]
    queries = torch.empty(1, state.num_heads, state.head_dim, dtype=dtype, device=_META)
    IncrementalAttention(queries, 1.0, runner.metadata_builders[0]).attend_blocks(runner.kv_caches[0], [0, 1])


def _reuse_segments(engine):
    runs = SegmentRunCache(engine)
    match_anchors(runs.cache, _create_indices(256), _create_indices(2, 4), _create_indices(2, 4, 5), 128)
    slots = np.arange(256)
    runs.blend(slots, slots, slots, _create_indices(256, 4), torch.empty(256, 4, device=_META))
