"""Compare one engine's decode step time, with random weights, with the memory-bandwidth lower bound.

    python benchmarks/families.py write qwen3-30b-a3b DIRECTORY [--form fp8]
    python benchmarks/families.py time DIRECTORY [--steps 128x1024 96x1024+4x16384] [--kv-cache-dtype fp8]

`write` adds a config.json to a directory; serving it also requires a tokenizer of that vocabulary size.
`time` accepts any model directory, and `+4x16384` distributes the sequences over four shared prefixes. The
step time covers the whole engine, with the LM head and sampling at temperature 1. The lower bound divides
the bytes that a step must read by the read bandwidth: the dense weights, the selected experts, and each
sequence's cache, with each shared prefix counted once. The "experts" column is the number of selected
experts relative to uniformly random routing.
"""

import argparse
import asyncio
import json
import random
import re
import secrets
import time
from array import array
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args
from unittest.mock import patch

import floors
import glm
import torch
from rich.console import Console
from rich.table import Table

from kvferry.core.config import BatchConfig, CacheConfig, KvCacheDtype, ModelConfig
from kvferry.core.hashing import HASH_BYTES
from kvferry.core.messages import SamplingParams
from kvferry.device.runtime import get_local_device
from kvferry.engine.build import build_engine
from kvferry.engine.engine import Engine
from kvferry.executor.cuda_graphs import CudaGraphCache
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.loading import load_weights
from kvferry.models.spec import ModelSpec, load_model_spec

QWEN3_30B_A3B = json.loads("""{
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16",
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true, "rope_theta": 1000000,
    "max_position_embeddings": 40960, "bos_token_id": 1, "eos_token_id": 2
}""")
TINY = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 4, "moe_intermediate_size": 32}
SHAPES = {"qwen3-30b-a3b": QWEN3_30B_A3B, "glm-5.2-4-layers": glm.CONFIG, "tiny": QWEN3_30B_A3B | TINY}
QUANTIZATION_CONFIGS = {
    "bf16": None,
    "fp8": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
NUM_WARMUP_STEPS = NUM_EXPERT_COUNT_STEPS = 4


class BatchShape(NamedTuple):
    name: str
    num_sequences: int
    context_len: int  # Per sequence, excluding its shared prefix.
    num_prefixes: int
    prefix_len: int

    @property
    def num_tokens(self) -> int:
        return self.num_sequences * self.context_len + self.num_prefixes * self.prefix_len

    def get_max_num_steps(self, num_timed_steps: int) -> int:
        """Include the steps in which the first sequence decodes while the other prompts are prefilled."""
        return self.num_tokens // 512 + NUM_WARMUP_STEPS + 2 * num_timed_steps + NUM_EXPERT_COUNT_STEPS + 8


def parse_batch_shape(text: str) -> BatchShape:
    if not (match := re.fullmatch(r"(\d+)x(\d+)(?:\+(\d+)x(\d+))?", text)):
        raise ValueError(text)
    return BatchShape(text, *map(int, match.groups("0")))


async def run_steps(engine: Engine, num_steps: int) -> float:
    """Return the elapsed time in seconds."""
    start = time.perf_counter()
    for _ in range(num_steps):
        async for _result in engine.step():
            pass
    return time.perf_counter() - start


async def measure_batch(
    spec: ModelSpec, engine: Engine, shape: BatchShape, bytes_per_us: float, args: argparse.Namespace
) -> list[str]:
    """Return the table row for `shape`."""

    def make_token_ids(seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(spec.vocab_size), k=length)

    sequences, num_sequences, root_hash = [], shape.num_sequences, secrets.token_bytes(HASH_BYTES)
    prefixes = [make_token_ids(num_sequences + i, shape.prefix_len) for i in range(shape.num_prefixes)] or [
        []
    ]
    for seed in range(num_sequences):
        token_ids = array("i", prefixes[seed % len(prefixes)] + make_token_ids(seed, shape.context_len))
        params = SamplingParams(max_tokens=shape.get_max_num_steps(args.repeats), seed=seed)
        sequences.append(engine.scheduler.create_sequence(str(seed), token_ids, root_hash, params))
        engine.add_request(sequences[-1])
    prefill_s = 0.0
    while any(len(sequence.token_ids) == shape.prefix_len + shape.context_len for sequence in sequences):
        prefill_s += await run_steps(engine, 1)
    await run_steps(engine, NUM_WARMUP_STEPS)
    lengths = [len(sequence.token_ids) + args.repeats // 2 for sequence in sequences]
    step_us = await run_steps(engine, args.repeats) / args.repeats * 1e6
    if args.profile:
        with floors.profile_slowest_kernels():
            await run_steps(engine, args.repeats)
    usage = floors.ExpertUsageCounter()
    with patch.object(CudaGraphCache, "try_replay", return_value=False), usage.record_calls(num_sequences):
        await run_steps(engine, NUM_EXPERT_COUNT_STEPS)
    assert len(engine.scheduler.running) == num_sequences, "not every sequence was in every step"
    for sequence in sequences:
        engine.finish_request(sequence)
    await run_steps(engine, 1)
    layout = engine.model_runner.layout
    num_bytes = floors.count_weight_bytes(spec) + usage.num_bytes / NUM_EXPERT_COUNT_STEPS
    num_bytes += sum(floors.count_state_bytes(layout, length) for length in lengths)
    if shape.prefix_len:
        num_bytes -= (num_sequences - shape.num_prefixes) * floors.count_state_bytes(layout, shape.prefix_len)
    return [
        shape.name,
        f"{step_us:.0f}",
        f"{num_bytes / 1e6:.0f}",
        f"{num_bytes / bytes_per_us / step_us:.0%}",
        f"{usage.num_used_experts / usage.num_expected_experts:.0%}" if usage.num_used_experts else "",
        f"{shape.num_tokens / prefill_s:.0f}",
    ]


async def time_steps(args: argparse.Namespace) -> None:
    device, bytes_per_us = get_local_device(), floors.measure_read_bandwidth()
    config = ModelConfig(path=str(args.directory), load_format="dummy", quantization=args.quantization)
    spec = load_model_spec(config, device)
    weights = {
        name: torch.empty(shape, dtype=dtype, device=device)
        for name, (shape, dtype) in spec.get_tensor_specs().items()
    }
    load_weights(spec, weights)
    layout = build_kv_cache_layout(spec, CacheConfig(kv_cache_dtype=args.kv_cache_dtype), device)

    def count_blocks(shape: BatchShape) -> int:
        max_len = shape.context_len + shape.get_max_num_steps(args.repeats)
        blocks_per_sequence = layout.get_min_num_blocks(max_len) + 4 * len(layout.groups)
        return shape.num_sequences * blocks_per_sequence + shape.num_prefixes * layout.get_min_num_blocks(
            shape.prefix_len
        )

    num_blocks = max(map(count_blocks, args.steps))
    kv_cache_buffer = torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
    batch = BatchConfig(
        max_num_seqs=max(shape.num_sequences for shape in args.steps), num_speculative_tokens=0
    )
    engine = build_engine(spec, weights, layout, kv_cache_buffer, batch)
    scheduler = engine.scheduler
    scheduler.block_pool.add_blocks(range(num_blocks))
    scheduler.config = replace(scheduler.config, mixed_batch_tokens=scheduler.config.max_num_batched_tokens)
    columns = (
        "sequences x context",
        "µs/step",
        "MB to read",
        "of peak bandwidth",
        "experts",
        "prompt tokens/s",
    )
    table = Table(*columns, title=f"{floors.get_device_name()}: {bytes_per_us / 1e3:.0f} GB/s")
    for shape in args.steps:
        table.add_row(*await measure_batch(spec, engine, shape, bytes_per_us, args))
    Console(width=100).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    write_parser, time_parser = commands.add_parser("write"), commands.add_parser("time")
    write_parser.add_argument("shape", choices=SHAPES)
    for command in write_parser, time_parser:
        command.add_argument("directory", type=Path)
    write_parser.add_argument("--form", choices=QUANTIZATION_CONFIGS, default="fp8")
    default_shapes = [
        *map(parse_batch_shape, ("1x1024", "4x1024", "16x1024", "128x1024", "1x32768", "96x1536+4x16384"))
    ]
    time_parser.add_argument(
        "--steps", type=parse_batch_shape, nargs="+", default=default_shapes, metavar="SEQUENCESxCONTEXT"
    )
    time_parser.add_argument("--quantization", choices=["fp8"])
    time_parser.add_argument("--kv-cache-dtype", choices=get_args(KvCacheDtype), default="auto")
    time_parser.add_argument("--repeats", type=int, default=64)
    time_parser.add_argument("--profile", action="store_true", help="list each step's slowest kernels")
    args = parser.parse_args()
    if args.command == "time":
        asyncio.run(time_steps(args))
    else:
        args.directory.mkdir(parents=True, exist_ok=True)
        config = SHAPES[args.shape] | {"quantization_config": QUANTIZATION_CONFIGS[args.form]}
        (args.directory / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
