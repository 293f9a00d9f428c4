"""Measure, on CPU, the bytes streamed per output token of a long context for each eviction policy.

python benchmarks/streaming.py MODEL_DIRECTORY [--context TOKENS] [--pool TOKENS]
"""

import argparse
import asyncio
from array import array
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer

from kvferry.core import rpc
from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig, OffloadConfig
from kvferry.core.hashing import HASH_BYTES, compute_block_hashes
from kvferry.core.messages import GenerateRequest, SamplingParams, WorkerToRouterMessage
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.memory_server.server import MemoryServer
from kvferry.memory_server.sizing import GIB
from kvferry.models.spec import load_model_spec
from kvferry.worker.startup import start_worker
from kvferry_kernels.attention.incremental import IncrementalAttention

SECRET, HOST, ROOT, NEW_TOKENS = b"secret", "127.0.0.1", bytes(HASH_BYTES), 17
_clock = count()
POLICIES = {
    "predictor": IncrementalAttention.score_blocks,
    "least recently loaded": lambda self, cache, blocks: torch.full((len(blocks),), float(next(_clock))),
    "most recently loaded": lambda self, cache, blocks: torch.zeros(len(blocks)),
}


async def main(directory: str, context: int, pool: int) -> None:
    model, device = ModelConfig(path=directory, dtype="float32"), torch.device("cpu")
    layout = build_kv_cache_layout(load_model_spec(model, device), CacheConfig(), device)
    memory_server, token_gb = MemoryServer(), layout.bytes_per_token / GIB
    info = await memory_server.start(model, CacheConfig(kv_cache_gb=pool * token_gb), 1, SECRET, HOST)
    store = await memory_server.start_store(
        "store", OffloadConfig(host_cache_gb=2 * context * token_gb), "", SECRET, None
    )
    batch = BatchConfig(num_speculative_tokens=0)
    worker = await start_worker("decode", "decode", info, batch, "", SECRET, HOST, None, store)
    worker_task = asyncio.create_task(worker.run())
    channel = await rpc.connect(worker.info.address, SECRET)
    messages = channel.iter_messages(WorkerToRouterMessage)
    text = "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/**/*.md")))
    tokens = array("i", Tokenizer.from_file(f"{directory}/tokenizer.json").encode(text).ids[:context])
    print(f"{len(tokens)} tokens are {len(tokens) * layout.bytes_per_token / 1e6:.1f} MB of KV")
    for name, score_blocks in POLICIES.items():
        with patch.object(IncrementalAttention, "score_blocks", score_blocks):
            channel.send(
                GenerateRequest(
                    request_id=name,
                    tokens=tokens.tobytes(),
                    root=ROOT,
                    hashes=b"".join(compute_block_hashes(ROOT, tokens, layout.block_size)),
                    params=SamplingParams(max_tokens=NEW_TOKENS, temperature=0),
                )
            )
            while not (outputs := (await anext(messages)).outputs) or not outputs[0].finish:
                pass
        (receipt,) = outputs[0].transfers
        seconds, steps = receipt.duration_s, NEW_TOKENS - 1
        print(f"{name:22} {receipt.bytes / steps / 1e6:6.1f} MB and {1000 * seconds / steps:4.0f} ms a token")
    worker_task.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--context", type=int, default=1536)
    parser.add_argument("--pool", type=int, default=1024)
    asyncio.run(main(**vars(parser.parse_args())))
