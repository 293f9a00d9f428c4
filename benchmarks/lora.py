"""Time decode and prefill steps without LoRA, with it enabled but unused, and with adapters mixed.

    python benchmarks/lora.py [--model DIRECTORY] [--rank 16] [--quantization fp8]

Weights and adapters are random. Without --model, the shape is Qwen3-8B's.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from array import array
from pathlib import Path

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from kvferry.core.config import BatchConfig, CacheConfig, LoraConfig, ModelConfig
from kvferry.core.messages import SamplingParams
from kvferry.device.runtime import get_local_device
from kvferry.engine.build import build_engine
from kvferry.engine.engine import Engine
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.loading import load_weights
from kvferry.models.spec import load_model_spec

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
NUM_SLOTS, OUTPUT_TOKENS = 8, 32


async def measure_step_ms(
    engine: Engine, batch_size: int, prompt_length: int, max_tokens: int, num_adapters: int
) -> float:
    """Return the mean duration of a decode step, or the prefill's duration if `max_tokens` is 1."""
    params = SamplingParams(max_tokens=max_tokens, temperature=0)
    for index in range(batch_size):
        token_ids = array("i", random.choices(range(256), k=prompt_length))
        sequence = engine.scheduler.create_sequence(str(index), token_ids, os.urandom(16), params)
        sequence.lora_slot = index % num_adapters if num_adapters else -1
        engine.add_request(sequence)
    while max_tokens > 1 and len(sequence.token_ids) == prompt_length:
        async for _ in engine.step():
            pass
    started, steps = time.perf_counter(), engine.stats.steps
    await engine.run_until_idle()
    return (time.perf_counter() - started) * 1e3 / (engine.stats.steps - steps if max_tokens > 1 else 1)


async def measure_configurations(config: ModelConfig, rank: int, batches: list[int], prompt: int) -> Table:
    device = get_local_device()
    spec = load_model_spec(config, device)
    weights = {
        name: torch.empty(s, dtype=t, device=device) for name, (s, t) in spec.get_tensor_specs().items()
    }
    load_weights(spec, weights)
    layout = build_kv_cache_layout(spec, CacheConfig(), device)
    blocks = layout.get_min_num_blocks(prompt) + 2 * max(batches) * layout.get_min_num_blocks(
        4 * OUTPUT_TOKENS + layout.block_size
    )
    kv_cache_buffer = torch.zeros(blocks, layout.block_bytes, dtype=torch.uint8, device=device)
    cases = [(batch, 2 * OUTPUT_TOKENS, OUTPUT_TOKENS) for batch in batches] + [(1, prompt, 1)]
    table = Table("ms", *(f"Step of {batch}" for batch in batches), f"Prompt of {prompt}")
    enabled = LoraConfig(max_loras=NUM_SLOTS, max_lora_rank=rank)
    for lora, rows in (
        (None, {"Off": 0}),
        (enabled, {"On, unused": 0, "One adapter": 1, f"{NUM_SLOTS} adapters": NUM_SLOTS}),
    ):
        spec = load_model_spec(replace(config, lora=lora), device)
        engine = build_engine(spec, weights, layout, kv_cache_buffer, BatchConfig(num_speculative_tokens=0))
        engine.scheduler.block_pool.add_blocks(range(blocks))
        if lora_manager := engine.model_runner.lora_manager:
            lora_manager.weight_pool.slots.normal_(0, 0.01)
        for name, adapters in rows.items():
            times = [
                min([await measure_step_ms(engine, *case, adapters) for _ in range(3)]) for case in cases
            ]
            table.add_row(name, *(f"{each:.2f}" for each in times))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a directory with a config.json")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--prompt", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        Path(directory, "config.json").write_text(json.dumps(QWEN3_8B))
        config = ModelConfig(
            path=options.model or directory, load_format="dummy", quantization=options.quantization
        )
        Console().print(
            asyncio.run(measure_configurations(config, options.rank, options.batch, options.prompt))
        )


if __name__ == "__main__":
    main()
