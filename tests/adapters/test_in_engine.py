"""Compares pooling, prompt logprobs and LoRA adapters in an engine with transformers and PEFT."""

import json
import random
import shutil
from typing import get_args

import numpy as np
import pytest
import safetensors.torch
import torch
from pytest import approx

from kvferry.core.config import LoraConfig
from kvferry.core.lora import LoraAdapterError, LoraAdapterFiles
from kvferry.core.pooling import PoolingParams, PoolingType
from tests.support.adapters import compute_token_logprobs, save_adapter
from tests.support.engines import EngineHarness, generate_reference_tokens, make_random_prompt
from tests.support.hybrid_models import save_hybrid_model
from tests.support.mla_models import MTP_LAYER_PREFIX, add_mtp_layer, save_mla_model
from tests.support.quantized import quantize_checkpoint
from tests.support.tiny_models import load_reference_model, save_tiny_model, write_tensors

LORA = LoraConfig(max_loras=3, max_lora_rank=8)
POOLING_FUNCTIONS = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, range(1, len(states) + 1)),
}


def get_pooling_values(harness, sequence):
    return np.frombuffer(harness.outputs[sequence.request_id][0].readings.values, np.float32).tolist()


def load_adapter(harness, slot, directory):
    weight_pool = harness.engine.model_runner.lora_manager.weight_pool
    harness.engine.executor.load_lora(
        slot, weight_pool.pack_adapter(LoraAdapterFiles.from_directory(directory))
    )


def add_lora_request(harness, slot, prompt, **params):
    return harness.add_request(prompt, lora_slot=slot, root_hash=bytes([slot + 1]) * 16, **params)


@pytest.mark.parametrize("seed", range(4))
async def test_pooling_with_chunking_preemption_and_cache_hits(directory, reference, seed):
    rng = random.Random(seed)
    harness = EngineHarness(directory, overlap=bool(seed % 2), max_num_batched_tokens=rng.choice([23, 200]))
    shared, cases = make_random_prompt(rng, 170), []
    for pooling in rng.sample([*get_args(PoolingType), None, None, None], 9):
        prompt = shared[: rng.randrange(170)] + make_random_prompt(rng, rng.randrange(1, 40))
        readout = PoolingParams(pooling=pooling, start=rng.choice([1, rng.randint(1, len(prompt))]))
        cases.append((harness.add_request(prompt, max_tokens=1, readout=readout), prompt, readout))
    scheduler = harness.engine.scheduler
    while await harness.step():
        unfinished = [each for each in scheduler.running if each.num_computed_tokens < len(each.token_ids)]
        if unfinished and scheduler.num_preemptions < 6:
            scheduler._preempt(unfinished[0])
    assert scheduler.num_preemptions and not harness.pool.num_used_blocks
    for sequence, prompt, readout in cases:
        if readout.pooling:
            expected = POOLING_FUNCTIONS[readout.pooling](
                reference.model(torch.tensor([prompt]))[0][0]
            ).tolist()
        else:
            expected = (
                compute_token_logprobs(reference, prompt)[readout.start - 1 :] if len(prompt) > 1 else []
            )
        assert get_pooling_values(harness, sequence) == approx(expected, abs=2e-3)
        assert harness.get_output_tokens(sequence) == []


async def test_prompt_logprobs_bound_the_number_of_logit_rows(directory, monkeypatch):
    harness, sizes = EngineHarness(directory, max_num_batched_tokens=1024), []
    model = harness.engine.model_runner.model
    compute_logits = model.compute_logits
    monkeypatch.setattr(
        model,
        "compute_logits",
        lambda output: sizes.append(len(output.hidden_states)) or compute_logits(output),
    )
    await harness.generate([5] * 1000, max_tokens=1, readout=PoolingParams())
    assert sum(sizes) == 1000 and max(sizes) == 128


@pytest.mark.parametrize("overlap", [False, True])
async def test_adapters_share_steps_with_each_other_and_the_base(directory, reference, tmp_path, overlap):
    configs = [
        {"r": 8, "use_rslora": True},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "lora_alpha": 16},
        {"rank_pattern": {"k_proj": 2, r"layers\.0\.mlp\..*": 7}, "alpha_pattern": {"o_proj": 1}},
    ]
    models = {
        slot: save_adapter(directory, tmp_path / str(slot), seed=slot, **c) for slot, c in enumerate(configs)
    }
    harness = EngineHarness(directory, lora=LORA, overlap=overlap, max_num_batched_tokens=48)
    for slot in models:
        load_adapter(harness, slot, tmp_path / "0")  # The next load must overwrite all of it.
        load_adapter(harness, slot, tmp_path / str(slot))
    prompt = make_random_prompt(random.Random(0), 10) * 4  # Repetition causes n-gram drafts.
    sequences = {
        slot: add_lora_request(harness, slot, prompt, readout=PoolingParams(alone=False))
        for slot in (0, -1, 1, 2)
    }
    await harness.run_until_idle()
    for slot, model in (models | {-1: reference}).items():
        assert get_pooling_values(harness, sequences[slot]) == approx(
            compute_token_logprobs(model, prompt), abs=2e-3
        )
        assert harness.get_output_tokens(sequences[slot]) == generate_reference_tokens(model, prompt)


@pytest.mark.parametrize("overlap", [False, True])
async def test_lora_with_mtp_gives_the_same_tokens_as_lora_alone(tmp_path, overlap):
    directory = save_mla_model(tmp_path / "model")
    adapted = save_adapter(directory, tmp_path / "adapter", target_modules=FAMILIES["glm_moe_dsa"][1])
    tensors = add_mtp_layer(directory)
    tensors[f"{MTP_LAYER_PREFIX}.shared_head.norm.weight"] *= 4  # Makes drafts probable enough to verify.
    write_tensors(directory, tensors)
    prompt, tokens, stats = make_random_prompt(random.Random(0), 20), {}, {}
    for method in "ngram", "mtp":
        harness = EngineHarness(directory, lora=LORA, overlap=overlap, speculative_method=method)
        load_adapter(harness, 0, tmp_path / "adapter")
        sequences = [add_lora_request(harness, slot, prompt, max_tokens=20) for slot in (0, -1)]
        await harness.run_until_idle()
        tokens[method], stats[method] = list(map(harness.get_output_tokens, sequences)), harness.engine.stats
    assert tokens["mtp"] == tokens["ngram"]
    assert tokens["mtp"][0] == generate_reference_tokens(adapted, prompt, 20) != tokens["mtp"][1]
    assert stats["mtp"].drafted_tokens > stats["ngram"].drafted_tokens + 10


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FAMILIES = {
    "qwen2": (save_tiny_model, "all-linear"),
    "gemma2": (save_hybrid_model, "all-linear"),
    "qwen3_5_text": (save_hybrid_model, "all-linear"),
    "qwen3_next": (save_hybrid_model, [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
    "glm_moe_dsa": (save_mla_model, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
}


@pytest.mark.parametrize("family", FAMILIES)
async def test_other_families(tmp_path, family):
    save, targets = FAMILIES[family]
    directory = save(tmp_path / "model", family)
    model = save_adapter(directory, tmp_path / "adapter", target_modules=targets)
    harness, prompt = (
        EngineHarness(directory, lora=LORA, max_num_batched_tokens=48),
        make_random_prompt(random.Random(0), 70),
    )
    load_adapter(harness, 1, tmp_path / "adapter")
    await harness.generate(prompt)
    scored = add_lora_request(harness, 1, prompt, readout=PoolingParams(), max_tokens=1)
    pooled = harness.add_request(prompt, readout=PoolingParams(pooling="mean"), max_tokens=1)
    await harness.run_until_idle()
    assert get_pooling_values(harness, scored) == approx(compute_token_logprobs(model, prompt), abs=2e-3)
    states = load_reference_model(directory).model(torch.tensor([prompt]))[0][0]
    assert get_pooling_values(harness, pooled) == approx(states.mean(0).tolist(), abs=2e-3)


@pytest.mark.parametrize("form", ["on loading", "block", "nvfp4"])
async def test_quantized_weights(directory, tmp_path, form):
    """FP8 also rounds activations, so the error is measured relative to the adapter's effect."""
    served = shutil.copytree(directory, tmp_path / "served")
    if form != "on loading":
        directory = shutil.copytree(directory, tmp_path / "rounded")
        write_tensors(directory, quantize_checkpoint(served, form))
    model, prompt = save_adapter(directory, tmp_path / "adapter"), make_random_prompt(random.Random(0), 100)
    harness = EngineHarness(served, lora=LORA, quantization="fp8" if form == "on loading" else None)
    load_adapter(harness, 0, tmp_path / "adapter")
    sequence = add_lora_request(harness, 0, prompt, readout=PoolingParams(), max_tokens=1)
    await harness.run_until_idle()
    actual, adapted = (
        np.array(get_pooling_values(harness, sequence)),
        np.array(compute_token_logprobs(model, prompt)),
    )
    assert (
        abs(actual - adapted).mean()
        < 0.2 * abs(adapted - compute_token_logprobs(load_reference_model(directory), prompt)).mean()
    )


def test_unsupported_adapters_are_rejected_with_the_cause(directory, tmp_path):
    weight_pool = EngineHarness(directory, lora=LORA).engine.model_runner.lora_manager.weight_pool
    for config, message in [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["lm_head"]}, "lm_head.lora_A"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
        ({"r": 9}, "--max-lora-rank is 8"),
    ]:
        save_adapter(directory, tmp_path, **config)
        with pytest.raises(LoraAdapterError, match=message):
            weight_pool.pack_adapter(LoraAdapterFiles.from_directory(tmp_path))

    save_adapter(directory, tmp_path)
    files = LoraAdapterFiles.from_directory(tmp_path)
    config, tensors = json.loads(files.config), safetensors.torch.load(files.weights)
    name = min(tensors)
    for settings, changed, message in [
        ({"peft_type": "IA3"}, tensors, "peft_type"),
        ({"bias": "all"}, tensors | {"base_model.model.model.norm.bias": torch.ones(4)}, "norm.bias"),
        ({"alora_invocation_tokens": [5]}, tensors, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, tensors, "layer_replication"),
        ({"r": "four"}, tensors, r"\$\.r"),
        ({"alpha_pattern": {"(": 1}}, tensors, "alpha_pattern"),
        ({}, {}, "no tensor"),
        ({}, {key: value for key, value in tensors.items() if key != name}, f"lacks tensor {name}"),
        ({}, tensors | {name: tensors[name][:, 1:].contiguous()}, name),
        ({}, tensors | {name: tensors[name] / 0}, "not finite"),
    ]:
        with pytest.raises(LoraAdapterError, match=message):
            weight_pool.pack_adapter(
                LoraAdapterFiles(json.dumps(config | settings).encode(), safetensors.torch.save(changed))
            )
    with pytest.raises(LoraAdapterError, match="adapter_model.safetensors"):
        weight_pool.pack_adapter(LoraAdapterFiles(files.config, files.weights[:-1]))
    edited = (
        json.dumps(config | {"off_in_the_future": None}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert torch.equal(
        weight_pool.pack_adapter(LoraAdapterFiles(edited, files.weights)), weight_pool.pack_adapter(files)
    )
