"""An engine that runs in the test's own process."""

from array import array
from collections import defaultdict

import torch

from kvferry.core.config import BatchConfig, CacheConfig, ModelConfig
from kvferry.core.messages import SamplingParams
from kvferry.device.runtime import get_local_device
from kvferry.engine.build import build_engine
from kvferry.memory_server.layout import build_kv_cache_layout
from kvferry.models.loading import load_weights
from kvferry.models.spec import load_model_spec

ROOT_HASH = bytes(16)


class EngineHarness:
    """Runs one engine, and records its outputs and sampling states by request id."""

    def __init__(
        self,
        directory,
        *,
        num_blocks=256,
        overlap=None,
        dtype="float32",
        kv_cache_dtype="auto",
        quantization=None,
        lora=None,
        speculative_method="ngram",
        **batch,
    ):
        device = get_local_device()
        config = ModelConfig(
            path=str(directory),
            dtype=dtype,
            quantization=quantization,
            lora=lora,
            speculative_method=speculative_method,
        )
        spec = load_model_spec(config, device)
        weights = {
            name: torch.empty(shape, dtype=tensor_dtype, device=device)
            for name, (shape, tensor_dtype) in spec.get_tensor_specs().items()
        }
        load_weights(spec, weights)
        layout = build_kv_cache_layout(
            spec, CacheConfig(kv_cache_dtype=kv_cache_dtype, block_size=16), device
        )
        kv_cache_buffer = torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        batch.setdefault("max_num_batched_tokens", 128)
        self.engine = build_engine(spec, weights, layout, kv_cache_buffer, BatchConfig(**batch), overlap)
        self.pool = self.engine.scheduler.block_pool
        self.pool.add_blocks(range(num_blocks))
        self.outputs = defaultdict(list)
        self.states = {}

    def add_request(self, prompt, tenant="", lora_slot=-1, root_hash=None, **params):
        params = SamplingParams(**{"max_tokens": 12, "temperature": 0.0} | params)
        request_id, root_hash = str(len(self.states) + 1), root_hash or tenant.encode() + ROOT_HASH
        sequence = self.engine.scheduler.create_sequence(request_id, array("i", prompt), root_hash, params)
        sequence.tenant, sequence.lora_slot = tenant, lora_slot
        grammar_state = params.constraint and self.engine.structured_output_manager.create_state(
            params.constraint, params.stop_token_ids, root_hash, tenant=tenant
        )
        state = self.states[request_id] = self.engine.create_sampling_state(sequence, grammar_state)
        self.engine.add_request(sequence, state)
        return sequence

    async def step(self):
        """Run one step. Return False if the engine was idle."""
        results = [result async for result in self.engine.step()]
        for output in (output for result in results for output in result.outputs):
            self.outputs[output.request_id].append(output)
        return bool(results)

    async def run_until_idle(self):
        while await self.step():
            pass
        assert self.pool.num_used_blocks == 0

    def get_output_tokens(self, sequence):
        return [token for output in self.outputs[sequence.request_id] for token in output.token_ids]

    def get_prefill_report(self, sequence):
        return self.outputs[sequence.request_id][0].prefill

    async def generate(self, *prompts, **params):
        sequences = [self.add_request(prompt, **params) for prompt in prompts]
        await self.run_until_idle()
        return [self.get_output_tokens(sequence) for sequence in sequences]


def generate_reference_tokens(reference, prompt, count=12, **settings):
    token_ids = reference.generate(
        torch.tensor([prompt]),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        **settings,
    )
    return token_ids[0, len(prompt) :].tolist()


def make_random_prompt(rng, length):
    return [rng.randrange(3, 320) for _ in range(length)]
