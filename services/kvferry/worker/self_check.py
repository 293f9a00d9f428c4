"""Describes a worker from measurements of its running engine, and not from its configuration."""

import logging
import math
import platform
import re
import secrets
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity

from kvferry.core import telemetry
from kvferry.core.config import WorkerInfo
from kvferry.core.hashing import HASH_BYTES
from kvferry.core.messages import SamplingParams, SequenceOutput
from kvferry.core.telemetry import KernelInfo, KernelProfile, PrecisionInfo
from kvferry.engine.engine import Engine
from kvferry.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_MAX_PROFILED_KERNELS = 32
_PROBE_TOKEN_IDS = [1, 2, 3]  # Shorter than a block, so they are not cached.
_MMA_ACCUMULATOR_PATTERN = re.compile(r"mma\S*?\.m\d+n\d+k\d+(?:\.row\.col)?\.(f32|f16|s32)")
_PTX_TYPES = {"f32": "float32", "f16": "float16", "s32": "int32"}
# For each launched kernel, the files of its variants in Triton's cache, by suffix.
_launched_kernel_files: dict[str, list[dict[str, Path]]] = defaultdict(list)


def _record_kernel_launch(
    _module: object, _function: object, name: str, files: dict[str, str], _hash: str
) -> None:
    _launched_kernel_files[name].append({Path(file).suffix: Path(file) for file in files.values()})


triton.knobs.runtime.kernel_load_end_hook.add(
    _record_kernel_launch
)  # Triton loads a binary at its first launch.


async def build_engine_record(
    engine: Engine,
    info: WorkerInfo,
    run_id: str,
    spec: ModelSpec,
    weights: Mapping[str, torch.Tensor],
    profile: bool = False,
) -> telemetry.EngineRecord:
    """Run the self-check, which takes three steps. Call this after the warm-up and before any request."""
    runner, scheduler_config = engine.model_runner, engine.scheduler.config
    layout, on_gpu = runner.layout, runner.device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) if profile else nullcontext() as profiler:
        error = await _run_self_check(engine)
    try:
        kernels, accumulation = (
            list_launched_kernels() if on_gpu else [_describe_torch_build()],
            _list_accumulator_dtypes(on_gpu),
        )
    except (OSError, KeyError) as failure:
        logger.warning(
            "Receipts will not list the kernels of %s: Triton's cache is unreadable: %r", info.id, failure
        )
        kernels, accumulation = [], []
    quantized_dtypes = [f"turboquant_k8v{layout.value_bits}"] if layout.value_bits else None
    return telemetry.EngineRecord(
        run_id=run_id,
        worker=info.id,
        epoch=info.epoch,
        devices=[*(info.devices or [info.device])],
        architecture="sm_{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else platform.machine(),
        versions={"python": platform.python_version(), "torch": str(torch.__version__)}
        | ({"triton": triton.__version__, "cuda": str(torch.version.cuda)} if on_gpu else {}),
        identity=info.identity.hex(),
        precision=PrecisionInfo(
            checkpoint=_format_dtypes(spec.stored_dtypes) if spec.stored_dtypes else None,
            weights=_list_tensor_dtypes(weights.values()),
            activations=_format_dtypes(set(runner.output_dtypes)),
            kv_cache=quantized_dtypes or _list_tensor_dtypes(runner.kv_caches),
            accumulation=accumulation,
        ),
        settings={
            "device": torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability(),
            "block_size": layout.block_size,
            "block_bytes": layout.block_bytes,
            "max_model_len": info.max_model_len,
            "max_num_seqs": scheduler_config.max_num_seqs,
            "max_num_batched_tokens": scheduler_config.max_num_batched_tokens,
        },
        kernels=kernels,
        self_check_error=error,
        profile=_list_slowest_kernels(profiler, on_gpu) if profiler else None,
    )


def list_launched_kernels() -> list[KernelInfo]:
    def compute_digest(variants: list[dict[str, Path]]) -> str:
        digests = sorted(sha256(files[".cubin"].read_bytes()).digest() for files in variants)
        return sha256(b"".join(digests)).hexdigest()

    return [
        KernelInfo(name=name, variants=len(variants), sha256=compute_digest(variants))
        for name, variants in sorted(_launched_kernel_files.items())
    ]


def _list_slowest_kernels(profiler: Any, on_gpu: bool) -> list[KernelProfile]:
    profiles = []
    for event in profiler.key_averages():
        if duration_us := event.self_device_time_total if on_gpu else event.self_cpu_time_total:
            profiles.append(
                KernelProfile(name=event.key[:120], calls=event.count, total_us=round(duration_us, 1))
            )
    return sorted(profiles, key=lambda each: -each.total_us)[:_MAX_PROFILED_KERNELS]


def _describe_torch_build() -> KernelInfo:
    """Identify the torch build, whose operators run on a CPU."""
    build = f"{torch.version.git_version} {torch.__config__.show()}"
    return KernelInfo(name="torch", variants=1, sha256=sha256(build.encode()).hexdigest())


def _list_accumulator_dtypes(on_gpu: bool) -> list[str]:
    """List the dtypes in the kernels' PTX. torch accumulates in float32, except cuBLAS's partial sums."""
    dtypes = {"float32"}
    for variants in _launched_kernel_files.values():
        for files in variants:
            dtypes.update(
                _PTX_TYPES[name] for name in _MMA_ACCUMULATOR_PATTERN.findall(files[".ptx"].read_text())
            )
    if on_gpu and torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction:
        dtypes.add("16-bit partial sums allowed in cuBLAS")
    return sorted(dtypes)


def _list_tensor_dtypes(tensors: Iterable[object]) -> list[str]:
    return _format_dtypes({tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)})


def _format_dtypes(dtypes: Iterable[torch.dtype]) -> list[str]:
    return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)


async def run_probe(engine: Engine, token_ids: list[int], params: SamplingParams) -> list[SequenceOutput]:
    """Run one request on an idle `engine`. A random root hash keeps it from sharing KV."""
    root_hash = secrets.token_bytes(HASH_BYTES)
    engine.add_request(engine.scheduler.create_sequence("probe", array("i", token_ids), root_hash, params))
    return await engine.run_until_idle()


async def _run_self_check(engine: Engine) -> float | None:
    """Return the difference between one token's logprobs from a decode step and from a prefill."""

    async def generate(prompt: list[int], max_tokens: int) -> tuple[int, float]:
        """Return the first token and the logprob of the last."""
        outputs = await run_probe(
            engine, prompt, SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=0)
        )
        logprobs = outputs[-1].logprobs
        return outputs[0].token_ids[0], logprobs[-1].logprob if logprobs else math.nan

    first_token_id, decode_logprob = await generate(_PROBE_TOKEN_IDS, 2)
    _, prefill_logprob = await generate([*_PROBE_TOKEN_IDS, first_token_id], 1)
    error = abs(decode_logprob - prefill_logprob)
    return error if math.isfinite(error) else None
