"""Compare the decode step time of four full-width GLM-5.2 layers with the memory-bandwidth lower bound.

    python benchmarks/glm.py [--context 32768] [--sequences 1 8 64] [--kv-cache-dtype fp8] [--profile]

The weights are random FP8. All four layers are MoE and one has an indexer, about the whole model's ratio.
A step is one CUDA graph without the LM head, which is as large as the four layers. The lower bound divides
the bytes that a step must read by the read bandwidth: the weights without scales and unselected experts,
and each sequence's index keys and selected latents. `--tiny` is a dry run for a CPU.
"""

import argparse
import json
import random
import tempfile
from array import array
from collections.abc import Callable
from pathlib import Path

import floors
import torch
from rich.console import Console
from rich.table import Table

from kvferry.core.config import CacheConfig, ModelConfig
from kvferry.device.runtime import get_local_device
from kvferry.engine.build import GPU_MAX_BATCHED_TOKENS
from kvferry.executor.input_buffers import InputBuffers
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.interfaces import ModelOutput
from kvferry.models.loading import load_weights
from kvferry.models.spec import load_model_spec
from kvferry.scheduler.output import ScheduledRequest

CONFIG = json.loads("""{
    "architectures": ["GlmMoeDsaForCausalLM"], "dtype": "bfloat16", "vocab_size": 154880,
    "hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 4, "num_attention_heads": 64,
    "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
    "v_head_dim": 256, "first_k_dense_replace": 0, "moe_intermediate_size": 2048, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "index_topk": 2048, "index_topk_pattern": "FSSS", "rope_theta": 8000000,
    "max_position_embeddings": 1048576,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}
}""")
TINY_CONFIG = json.loads("""{
    "vocab_size": 512, "hidden_size": 128, "num_attention_heads": 2, "q_lora_rank": 128, "index_topk": 32,
    "moe_intermediate_size": 128, "n_routed_experts": 16, "max_position_embeddings": 1024
}""")


class LayerBenchmark:
    """Runs the layers for `num_sequences` sequences without a shared prefix, over a random KV cache."""

    def __init__(
        self, config: dict[str, object], cache: CacheConfig, num_sequences: int, context_len: int
    ) -> None:
        device = get_local_device()
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(config))
            self.spec = spec = load_model_spec(ModelConfig(path=directory, load_format="dummy"), device)
        weights = {
            name: torch.empty(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in spec.get_tensor_specs().items()
        }
        load_weights(spec, weights)
        self._model = spec.build_model(weights)
        self.layout = layout = build_kv_cache_layout(spec, cache, device)
        num_blocks = layout.get_min_num_blocks(context_len)
        buffer = torch.empty(num_sequences * num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        for blocks in buffer.view(layout.dtype).split(num_blocks):
            blocks.copy_(torch.randn_like(blocks, dtype=torch.bfloat16))
        self._inputs = InputBuffers(
            layout, layout.get_layer_views(buffer), spec.dtype, GPU_MAX_BATCHED_TOKENS
        )
        self._block_tables = [
            array("i", range(start, start + num_blocks)) for start in range(0, len(buffer), num_blocks)
        ]
        self._prompts = [
            array("i", random.Random(seed).choices(range(spec.vocab_size), k=context_len))
            for seed in range(num_sequences)
        ]

    def prepare_step(self, num_sequences: int, query_len: int) -> Callable[[int], ModelOutput]:
        """Return a function that runs the last `query_len` tokens of each sequence, until the next call."""
        requests = [
            ScheduledRequest(
                request_id="",
                start=len(prompt) - query_len,
                end=len(prompt),
                token_ids=prompt[-query_len:],
                pending_sample_index=None,
                draft_token_ids=[],
                lora_slot=-1,
                block_ids=[block_table],
            )
            for prompt, block_table in zip(self._prompts[:num_sequences], self._block_tables, strict=False)
        ]
        num_tokens = num_sequences * query_len
        self._inputs.upload(requests, num_tokens)
        metadata = self._inputs.build_attention_metadata(requests, [query_len] * num_sequences)

        def run_step(_: int) -> ModelOutput:
            token_ids, batch = self._inputs.build_forward_batch(num_tokens, metadata)
            return self._model.forward(self._model.embed_tokens(token_ids), batch, finish_last_layer=True)

        return run_step


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--profile", action="store_true", help="list each step's slowest kernels")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    config, context_len = (CONFIG | TINY_CONFIG, 128) if args.tiny else (CONFIG, args.context)
    bytes_per_us = floors.measure_read_bandwidth()
    cache = CacheConfig(kv_cache_dtype=args.kv_cache_dtype)
    benchmark = LayerBenchmark(config, cache, max(args.sequences), context_len)
    title = f"{floors.get_device_name()}: {bytes_per_us / 1e3:.0f} GB/s"
    table = Table("step", "µs", "MB to read", "of peak bandwidth", title=title)
    for num_sequences, query_len in (
        *((count, 1) for count in args.sequences),
        (1, min(context_len // 2, 2048)),
    ):
        run_step = benchmark.prepare_step(num_sequences, query_len)
        expert_usage = floors.ExpertUsageCounter()
        with expert_usage.record_calls(num_sequences * query_len):
            run_step(0)
        num_bytes = floors.count_weight_bytes(benchmark.spec, include_head=False) + expert_usage.num_bytes
        num_bytes += num_sequences * floors.count_state_bytes(benchmark.layout, context_len)
        step_us = floors.time_call_us(run_step, 4)
        if query_len == 1:
            table.add_row(
                f"{num_sequences} x decode at {context_len}",
                f"{step_us:.0f}",
                f"{num_bytes / 1e6:.0f}",
                f"{num_bytes / bytes_per_us / step_us:.0%}",
            )
        else:
            table.add_row(f"prefill of the last {query_len}", f"{step_us:.0f}")
        if args.profile:
            print(f"{num_sequences} x {query_len} tokens")
            with floors.profile_slowest_kernels():
                floors.time_call_us(run_step, 1)
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
