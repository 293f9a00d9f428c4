"""Builds an engine over weights and a KV cache buffer, with defaults for its device."""

import torch

from kvferry.core.config import BatchConfig
from kvferry.core.messages import WorkerStats
from kvferry.distributed.process_group import ProcessGroup
from kvferry.engine.engine import Engine
from kvferry.executor.executor import Executor, LocalExecutor
from kvferry.executor.lora import LoraManager
from kvferry.executor.model_runner import ModelRunner
from kvferry.executor.tensor_parallel import RankGroup, TensorParallelExecutor
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_cache.block_table import FULL_RETENTION
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.kv_cache.manager import KVCacheManager
from kvferry.models.lora import LoraWeightPool
from kvferry.models.spec import ModelSpec
from kvferry.scheduler.policy import SchedulerConfig
from kvferry.scheduler.scheduler import OffloadBackend, Scheduler
from kvferry.spec_decode.mtp import MtpProposer
from kvferry.spec_decode.ngram import NgramProposer
from kvferry.spec_decode.policy import DraftPolicy
from kvferry.spec_decode.proposer import Proposer
from kvferry.structured_output.manager import StructuredOutputManager

GPU_MAX_BATCHED_TOKENS = 8192
_GPU_MIXED_BATCH_TOKENS = 512
_GPU_TOKEN_ALIGNMENT = 256
_CPU_MAX_BATCHED_TOKENS = 1024
_CPU_MULTI_TENANT_STEP_COST = 256  # A step of 1,024 tokens takes about 2 s on two cores.
_TYPICAL_CONTEXT_TOKENS = 1024


def _estimate_attention_parity(spec: ModelSpec, layout: KVCacheLayout) -> int:
    """Return `SchedulerConfig.attention_parity_tokens`.

    A dense layer's matrix products take about 24 * hidden_size**2 FLOPs per token, and full attention takes
    4 * hidden_size per context token at about two thirds of their rate. Windowed layers add no such cost.
    """
    num_full_layers = sum(layout.groups[offset.group] == FULL_RETENTION for offset in layout.layer_offsets)
    return 4 * spec.hidden_size * len(layout.layer_offsets) // max(num_full_layers, 1)


def _compute_max_decode_blocks(
    weights: dict[str, torch.Tensor], layout: KVCacheLayout, max_num_seqs: int
) -> int:
    """Return the KV blocks of a full batch of typical sequences, or of twice the weights' size if more.

    Below the latter, reading the weights again for a second part of the batch would cost too much throughput.
    """
    sequence_blocks = sum(
        retention.get_num_blocks(_TYPICAL_CONTEXT_TOKENS, layout.block_size) for retention in layout.groups
    )
    weight_bytes = sum(tensor.nbytes for tensor in weights.values())
    return max(max_num_seqs * sequence_blocks, 2 * weight_bytes // layout.block_bytes)


def build_scheduler_config(
    spec: ModelSpec, weights: dict[str, torch.Tensor], layout: KVCacheLayout, batch: BatchConfig, on_gpu: bool
) -> SchedulerConfig:
    default_max_tokens = GPU_MAX_BATCHED_TOKENS if on_gpu else _CPU_MAX_BATCHED_TOKENS
    max_num_batched_tokens = batch.max_num_batched_tokens or default_max_tokens
    max_num_seqs = min(batch.max_num_seqs, max_num_batched_tokens)
    return SchedulerConfig(
        max_num_seqs,
        max_num_batched_tokens,
        mixed_batch_tokens=_GPU_MIXED_BATCH_TOKENS if on_gpu else max_num_batched_tokens,
        token_alignment=_GPU_TOKEN_ALIGNMENT if on_gpu else 1,
        attention_parity_tokens=_estimate_attention_parity(spec, layout),
        max_decode_blocks=_compute_max_decode_blocks(weights, layout, max_num_seqs),
        max_multi_tenant_step_cost=max_num_batched_tokens if on_gpu else _CPU_MULTI_TENANT_STEP_COST,
    )


def build_local_executor(
    spec: ModelSpec,
    weights: dict[str, torch.Tensor],
    layout: KVCacheLayout,
    kv_cache_buffer: torch.Tensor,
    config: SchedulerConfig,
    packed: bool,
    process_group: ProcessGroup | None,
) -> LocalExecutor:
    """Build one rank's model and capture its graphs. All ranks of `process_group` must do so concurrently."""
    lora_pool = LoraWeightPool(spec, kv_cache_buffer.device) if spec.config.lora else None
    model = (lora_pool or spec).build_model(weights, packed=packed, process_group=process_group)
    lora_manager = LoraManager(lora_pool, config.max_num_batched_tokens) if lora_pool else None
    model_runner = ModelRunner(spec, model, layout, kv_cache_buffer, config, lora_manager)
    model_runner.capture_cuda_graphs()
    return LocalExecutor(model_runner)


def build_engine(
    spec: ModelSpec,
    weights: dict[str, torch.Tensor],
    layout: KVCacheLayout,
    kv_cache_buffer: torch.Tensor,
    batch: BatchConfig,
    async_scheduling: bool | None = None,
    packed: bool = False,
    *,
    block_pool: BlockPool | None = None,
    stats: WorkerStats | None = None,
    offload_backend: OffloadBackend | None = None,
    rank_group: RankGroup | None = None,
) -> Engine:
    """The caller adds this engine's blocks of `kv_cache_buffer` to the block pool, which starts empty.

    `async_scheduling` defaults to True on a GPU. `rank_group` is required with tensor parallelism.
    """
    on_gpu = kv_cache_buffer.is_cuda
    config = build_scheduler_config(spec, weights, layout, batch, on_gpu)
    process_group = rank_group.process_group if rank_group else None
    executor: Executor = build_local_executor(
        spec, weights, layout, kv_cache_buffer, config, packed, process_group
    )
    if rank_group:
        executor = TensorParallelExecutor(executor, rank_group)
    block_pool = BlockPool() if block_pool is None else block_pool
    scheduler = Scheduler(
        KVCacheManager(block_pool, layout.groups, layout.block_size), config, offload_backend
    )
    draft_policy = DraftPolicy(
        max_draft_tokens=batch.num_speculative_tokens,
        token_budget=128 if on_gpu else 24,
        min_probability=0.1 if on_gpu else 0.2,
        min_draft_tokens=2 if on_gpu else 1,
        max_num_batched_tokens=config.max_num_batched_tokens,
    )
    proposer: Proposer = NgramProposer()
    if executor.model_runner.draft_runner:
        proposer = MtpProposer(executor, scheduler, draft_policy, fallback=proposer)
    return Engine(
        scheduler,
        executor,
        StructuredOutputManager(spec.config.path, spec.vocab_size),
        proposer,
        draft_policy,
        WorkerStats() if stats is None else stats,
        on_gpu if async_scheduling is None else async_scheduling,
    )
