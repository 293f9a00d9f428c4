"""Tests LoRA adapters and pooling through the worker protocol."""

import random

import numpy as np
import torch
from pytest import approx

from kvferry.core.config import LoraConfig, OffloadConfig
from kvferry.core.lora import LoraAdapterFiles, LoraRequest
from kvferry.core.pooling import PoolingParams
from tests.support.adapters import compute_token_logprobs, save_adapter
from tests.support.engines import generate_reference_tokens, make_random_prompt
from tests.support.workers import run_node

PROMPT = make_random_prompt(random.Random(0), 150)
LORA = {"lora": LoraConfig(max_loras=1)}


def make_lora_request(directory):
    return LoraRequest(
        LoraAdapterFiles.from_directory(directory).compute_digest(), (str(directory / "gone"), str(directory))
    )


async def get_pooling_values(node, **params):
    output = await node.outputs[node.send_request(PROMPT, remote=False, max_tokens=1, **params)].get()
    return np.frombuffer(output.readings.values, np.float32).tolist()


async def test_each_rank_loads_its_shard_of_an_adapter(directory, tmp_path):
    model, adapter = save_adapter(directory, tmp_path), make_lora_request(tmp_path)
    async with run_node(directory, ranks=(1, 2), model=LORA, kv_cache_gb=0.05) as node:
        tokens, report = await node.generate(PROMPT, adapter=adapter)
        assert tokens == generate_reference_tokens(model, PROMPT) and report.remote_tokens == len(PROMPT) - 1
        assert await get_pooling_values(node, adapter=adapter, readout=PoolingParams()) == approx(
            compute_token_logprobs(model, PROMPT), abs=2e-3
        )
        mean = model.get_base_model().model(torch.tensor([PROMPT]))[0][0].mean(0).tolist()
        assert await get_pooling_values(
            node, adapter=adapter, readout=PoolingParams(pooling="mean")
        ) == approx(mean, abs=2e-3)


async def test_modified_adapter_files_are_rejected(directory, tmp_path):
    save_adapter(directory, tmp_path)
    adapter = make_lora_request(tmp_path)
    save_adapter(directory, tmp_path, seed=1)
    async with run_node(directory, ["decode"], model=LORA, kv_cache_gb=0.05) as node:
        tokens, error = await node.generate(PROMPT, adapter=adapter)
        assert not tokens and "as it was loaded" in error


async def test_lora_and_pooling_requests_are_limited_to_device_memory(directory, tmp_path):
    model, adapter = save_adapter(directory, tmp_path), make_lora_request(tmp_path)
    offload_config, size = OffloadConfig(host_cache_gb=0.01), 8 * 16 * 2048 / 2**30  # 8 blocks
    async with run_node(
        directory, ["decode"], offload_config, model=LORA, kv_cache_gb=size, block_size=16
    ) as node:
        for params in {"adapter": adapter}, {"readout": PoolingParams()}:
            assert "holds only 128 tokens" in (await node.generate(PROMPT, **params))[1]
        tokens, _ = await node.generate(PROMPT[:120], adapter=adapter, max_tokens=50)
        assert tokens == generate_reference_tokens(model, PROMPT[:120], 8)
