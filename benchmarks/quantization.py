"""Measure how much FP8 weights and a quantized KV cache change a model's predictions from bfloat16.

    python benchmarks/quantization.py MODEL_DIRECTORY DIALOGUES.jsonl[.gz]

Every variant prefills the same dialogues. The statistics cover the positions that predict an assistant
token. The float32 row shows the rounding error of bfloat16 itself.
"""

import argparse
from array import array
from itertools import islice
from pathlib import Path

import torch
from dialogues import Dialogue, read_dialogues

from kvferry.core.config import CacheConfig, ModelConfig
from kvferry.core.math_utils import ceil_div
from kvferry.device.runtime import get_local_device
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.loading import load_weights
from kvferry.models.spec import load_model_spec
from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import ForwardBatch, LayerCache

# name: (dtype, weight quantization, KV cache dtype)
VARIANTS = {
    "bfloat16": ("bfloat16", None, "auto"),
    "float32": ("float32", None, "auto"),
    "FP8 weights": ("bfloat16", "fp8", "auto"),
    "FP8 KV": ("bfloat16", None, "fp8"),
    "FP8 weights and KV": ("bfloat16", "fp8", "fp8"),
    "TurboQuant k8v4": ("bfloat16", None, "turboquant_k8v4"),
    "TurboQuant k8v3": ("bfloat16", None, "turboquant_k8v3"),
}


def compute_logprobs(
    config: ModelConfig, cache: CacheConfig, dialogues: list[Dialogue], max_tokens: int
) -> torch.Tensor:
    """Return the logprobs that predict assistant tokens in each dialogue's first `max_tokens` tokens."""
    device = get_local_device()
    spec = load_model_spec(config, device)
    weights = {
        name: torch.empty(s, dtype=t, device=device) for name, (s, t) in spec.get_tensor_specs().items()
    }
    load_weights(spec, weights)
    model, layout = spec.build_model(weights), build_kv_cache_layout(spec, cache, device)
    table = array("i", range(ceil_div(max_tokens, layout.block_size)))
    caches = layout.get_layer_views(
        torch.zeros(len(table), layout.block_bytes, dtype=torch.uint8, device=device)
    )
    builder = layout.specs[0].create_metadata_builder(caches[0], spec.dtype, max_tokens, layout.block_size)
    results = []
    for dialogue in dialogues:
        tokens = torch.tensor(dialogue.tokens[:max_tokens], dtype=torch.int32, device=device)
        positions = torch.arange(len(tokens), dtype=torch.int32, device=device)
        metadata = builder.build([QuerySpan(table, 0, len(tokens))])
        batch = ForwardBatch(positions, [LayerCache(c, positions, metadata) for c in caches])
        output = model.forward(model.embed_tokens(tokens), batch)
        if rows := [index - 1 for reply in dialogue.replies for index in reply if index < max_tokens]:
            logits = model.compute_logits(output.select_rows(torch.tensor(rows, device=device)))
            results.append(logits.float().log_softmax(1).cpu())
    return torch.cat(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("dialogues", type=Path)
    parser.add_argument("--count", type=int, default=6, help="dialogues to read")
    parser.add_argument("--tokens", type=int, default=2048, help="tokens to read from each dialogue")
    parser.add_argument("--only", default="", help="compare only the variants whose names contain this")
    args = parser.parse_args()
    dialogues = list(islice(read_dialogues(args.dialogues, args.model), args.count))

    baseline = None
    for name, (dtype, quantization, kv_cache_dtype) in VARIANTS.items():
        if baseline is not None and args.only not in name:
            continue
        config = ModelConfig(path=str(args.model), dtype=dtype, quantization=quantization)
        cache, device = CacheConfig(kv_cache_dtype=kv_cache_dtype), get_local_device()
        bytes_per_token = build_kv_cache_layout(
            load_model_spec(config, device), cache, device
        ).bytes_per_token
        logprobs = compute_logprobs(config, cache, dialogues, args.tokens)
        if baseline is None:
            baseline = logprobs
            print(f"{len(baseline)} positions")
            print(f"{'':20}{'mean KL':>10}{'p99 KL':>10}{'same top token':>16}{'KV bytes':>10}")
        kl = (baseline.exp() * (baseline - logprobs)).sum(1)
        top1_agreement = (baseline.argmax(1) == logprobs.argmax(1)).float().mean()
        print(
            f"{name:20}{kl.mean():10.4f}{kl.quantile(0.99):10.4f}{top1_agreement:16.1%}{bytes_per_token:10}",
            flush=True,
        )


if __name__ == "__main__":
    main()
