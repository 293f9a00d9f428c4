"""Runs each model family through the GPU's kernels, CUDA graphs and overlapped steps on an emulated GPU."""

import os
import random

import pytest
import torch

from kvferry.core.config import LoraConfig
from tests.adapters.test_in_engine import add_lora_request, load_adapter
from tests.support.adapters import save_adapter
from tests.support.emulated_gpu import emulate_gpu
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.hybrid_models import save_hybrid_model
from tests.support.mla_models import add_mtp_layer, save_mla_model
from tests.support.quantized import load_quantized_reference, quantize_checkpoint
from tests.support.tiny_models import load_reference_model, save_tiny_model, write_tensors

pytestmark = [
    pytest.mark.long_running,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real GPU"),
]
slow = pytest.mark.skipif(
    not os.environ.get("KVFERRY_SLOW_TESTS"), reason="set KVFERRY_SLOW_TESTS=1 to run it"
)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PREFIX = make_random_prompt(random.Random(0), 34)
PROMPTS = [PREFIX, PREFIX[:20] + [7] * 7, [5]]
# The bias makes every output token 7, so that the output is known and n-gram drafts are accepted.
PARAMS = {"max_tokens": 6, "logprobs": 1, "logit_bias": {7: 60.0}}


async def generate_logprobs(directory, adapter_directories=(), **settings):
    """Return the output logprobs of each prompt. Prompt `i` uses `adapter_directories[i]`, if it exists."""
    with emulate_gpu() as graphs:
        harness = EngineHarness(directory, num_blocks=32, max_num_batched_tokens=16, **settings)
        initial_replays, sequences = graphs.num_replays, []
        for slot, adapter_directory in enumerate(adapter_directories):
            load_adapter(harness, slot, adapter_directory)
            sequences.append(add_lora_request(harness, slot, PROMPTS[slot], **PARAMS))
        sequences += [harness.add_request(prompt, **PARAMS) for prompt in PROMPTS[len(sequences) :]]
        await harness.run_until_idle()
    assert graphs.num_replays - initial_replays >= harness.engine.stats.steps
    assert harness.engine.stats.accepted_tokens
    outputs = (harness.outputs[sequence.request_id] for sequence in sequences)
    return [[row.logprob for output in each for row in output.logprobs] for each in outputs]


def assert_matches_references(logprobs, references, tolerance=2e-3):
    for prompt, actual, reference in zip(PROMPTS, logprobs, references, strict=True):
        logits = reference(torch.tensor([prompt + [7] * 5])).logits[0, len(prompt) - 1 :]
        assert actual == pytest.approx(logits.log_softmax(1)[:, 7].tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("save", "family", "config"),
    [
        (save_tiny_model, "qwen3", {}),
        pytest.param(save_tiny_model, "qwen3_moe", EXPERTS, marks=slow),
        pytest.param(save_hybrid_model, "gemma2", {"sliding_window": 20}, marks=slow),
        pytest.param(save_hybrid_model, "qwen3_next", {}, marks=slow),
        pytest.param(save_mla_model, "deepseek_v3", {}, marks=slow),
    ],
)
async def test_model_family(tmp_path, save, family, config):
    directory = save(tmp_path, family, **config)
    assert_matches_references(await generate_logprobs(directory), [load_reference_model(directory)] * 3)


@slow
async def test_glm_with_mtp(tmp_path):
    reference = load_reference_model(save_mla_model(tmp_path))
    add_mtp_layer(tmp_path)
    assert_matches_references(await generate_logprobs(tmp_path, speculative_method="mtp"), [reference] * 3)


@slow
@pytest.mark.parametrize(("weight_format", "tolerance"), [("block", 0.3), ("nvfp4", 2e-3)])
async def test_quantized_experts(tmp_path, weight_format, tolerance):
    """Activations are rounded to FP8, which could change the routing, so every expert is selected."""
    sizes = {"num_experts": 2, "moe_intermediate_size": 128}
    quantized, dequantized = (
        save_tiny_model(tmp_path / name, "qwen3_moe", **EXPERTS | sizes) for name in "ab"
    )
    write_tensors(dequantized, quantize_checkpoint(quantized, weight_format))
    assert_matches_references(
        await generate_logprobs(quantized),
        [load_quantized_reference(dequantized, weight_format)] * 3,
        tolerance,
    )


@slow
async def test_adapters_in_one_batch(tmp_path):
    directory = save_tiny_model(tmp_path / "model", "qwen3")
    adapted = [save_adapter(directory, tmp_path / str(slot), seed=slot) for slot in range(2)]
    logprobs = await generate_logprobs(directory, [tmp_path / "0", tmp_path / "1"], lora=LoraConfig())
    assert_matches_references(logprobs, [*adapted, load_reference_model(directory)])
