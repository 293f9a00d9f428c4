"""Measures the gain from n-gram speculative decoding, for one sequence at a time.

    python benchmarks/speculation.py replay MODEL_DIRECTORY DIALOGUES.jsonl[.gz]
    python benchmarks/speculation.py edit MODEL_DIRECTORY

`replay` needs only the tokenizer: it treats each recorded reply as the model's samples.
`edit` times the engine on a file that the model must return with one name changed.
"""

import argparse
import asyncio
import secrets
import statistics
import time
from array import array
from pathlib import Path

from dialogues import read_dialogues

from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig
from kvferry.core.hashing import HASH_BYTES
from kvferry.core.messages import SamplingParams
from kvferry.device.process_tuning import tune_process

FILE = '''import json
from pathlib import Path


class Inventory:
    """Counts of the parts on each shelf."""

    def __init__(self, path):
        self.path = Path(path)
        self.items = json.loads(self.path.read_text()) if self.path.exists() else {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def take(self, name, count=1):
        if self.items.get(name, 0) < count:
            raise LookupError(f"too few of {name} are left")
        self.items[name] -= count

    def running_low(self, threshold=3):
        return sorted(name for name, count in self.items.items() if count < threshold)

    def save(self):
        self.path.write_text(json.dumps(self.items, indent=2))
'''
TASK = f"```python\n{FILE}```\nRename `items` to `stock` in this file. Reply with the whole file."


def replay_dialogues(args: argparse.Namespace) -> None:
    from kvferry.kv_cache.block_pool import BlockPool
    from kvferry.kv_cache.block_table import FULL_RETENTION
    from kvferry.kv_cache.manager import KVCacheManager
    from kvferry.scheduler.policy import SchedulerConfig
    from kvferry.scheduler.scheduler import Scheduler
    from kvferry.spec_decode.ngram import NgramProposer
    from kvferry.spec_decode.proposer import ProposerState

    tokens = steps = drafted = 0
    proposer, limit = NgramProposer(), BatchConfig().num_speculative_tokens
    kv_cache_manager = KVCacheManager(BlockPool(), [FULL_RETENTION], 16)
    scheduler = Scheduler(kv_cache_manager, SchedulerConfig(1, 1, 1))
    for dialogue in read_dialogues(args.dialogues, args.model):
        for reply in dialogue.replies:
            state, position = ProposerState(), reply.start + 1  # The prefill step samples the first token.
            tokens, steps = tokens + len(reply), steps + 1
            while position < reply.stop:
                sequence = scheduler.create_sequence("replay", dialogue.tokens[:position], b"", None, [])
                drafts = proposer.propose(sequence, state, limit, args.min_probability)
                actual = dialogue.tokens[position : reply.stop - 1]
                matches = [draft == token for draft, token in zip(drafts, actual, strict=False)]
                num_accepted = [*matches, False].index(False)
                if drafts:
                    proposer.update(state, num_accepted)
                position, steps, drafted = position + num_accepted + 1, steps + 1, drafted + len(drafts)
    print(
        f"{tokens} tokens in {steps} steps: {tokens / steps:.2f} tokens and {drafted / steps:.2f} drafts "
        f"a step; {(tokens - steps) / max(drafted, 1):.0%} of drafts accepted"
    )


async def time_file_edit(args: argparse.Namespace) -> None:
    tune_process()
    import torch

    from kvferry.chat.codec import ChatCodec
    from kvferry.chat.request import GenerationRequest, Message
    from kvferry.device.runtime import get_local_device
    from kvferry.engine.build import build_engine
    from kvferry.memory_server.layout import build_kv_cache_layout
    from kvferry.models.loading import load_weights
    from kvferry.models.spec import load_model_spec

    device = get_local_device()
    spec = load_model_spec(ModelConfig(path=str(args.model)), device)
    weights = {
        name: torch.empty(s, dtype=t, device=device) for name, (s, t) in spec.get_tensor_specs().items()
    }
    load_weights(spec, weights)
    layout, codec = build_kv_cache_layout(spec, CacheConfig(), device), ChatCodec(args.model)
    request = GenerationRequest(messages=(Message(role="user", content=TASK),), temperature=0, max_tokens=320)
    prepared = await codec.prepare(request, spec.max_model_len, spec.vocab_size)
    params: SamplingParams = prepared.choices[0].params

    engines = {}
    for name, batch in (
        ("without drafts", BatchConfig(num_speculative_tokens=0)),
        ("with drafts", BatchConfig()),
    ):
        kv_cache_buffer = torch.zeros(128, layout.block_bytes, dtype=torch.uint8, device=device)
        engines[name] = build_engine(
            spec, weights, layout, kv_cache_buffer, batch, packed=device.type == "cpu"
        )
        engines[name].scheduler.block_pool.add_blocks(range(len(kv_cache_buffer)))

    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(args.repeats):
        for name, engine in engines.items():
            root = secrets.token_bytes(HASH_BYTES)  # No repetition finds its prompt cached.
            sequence = engine.scheduler.create_sequence("edit", array("i", prepared.tokens), root, params)
            engine.add_request(sequence)
            start, steps = time.perf_counter(), engine.stats.steps
            await engine.run_until_idle()
            reply = sequence.token_ids[len(prepared.tokens) :]
            rates[name].append(len(reply) / (time.perf_counter() - start))
            print(
                f"{name}: {len(reply)} tokens in {engine.stats.steps - steps} steps, {rates[name][-1]:.1f}/s"
            )
    without, with_drafts = map(statistics.median, rates.values())
    print(
        f"{codec.detokenize(reply)}\nspeed-up of the medians, prompt included: {with_drafts / without:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    replaying, editing = commands.add_parser("replay"), commands.add_parser("edit")
    for command in replaying, editing:
        command.add_argument("model", type=Path)
    replaying.add_argument("dialogues", type=Path)
    replaying.add_argument("--min-probability", type=float, default=0.2, help="the engine's is 0.1 on a GPU")
    editing.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.command == "replay":
        replay_dialogues(args)
    else:
        asyncio.run(time_file_edit(args))


if __name__ == "__main__":
    main()
