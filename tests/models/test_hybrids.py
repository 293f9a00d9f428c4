"""Compares Gemma and the gated delta families with transformers."""

import random
import shutil

import pytest
import torch

from kvferry.core.errors import StartupError
from kvferry.device.runtime import get_local_device
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.family_checks import check_all_worker_paths
from tests.support.hybrid_models import HYBRID_CONFIGS, save_hybrid_model
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import (
    compute_reference_logits,
    convert_to_block_fp8,
    edit_config,
    load_reference_model,
    read_tensors,
    write_tensors,
)

TOKENS = make_random_prompt(random.Random(0), 150)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {family: save_hybrid_model(tmp_path_factory.mktemp(family), family) for family in HYBRID_CONFIGS}


@pytest.fixture
def copy_checkpoint(directories, tmp_path):
    return lambda family: shutil.copytree(directories[family], tmp_path / family)


def assert_logits_match(directory, expected):
    logits = StandaloneModel(directory, get_local_device(), dtype="float32").compute_logits(TOKENS)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", HYBRID_CONFIGS)
def test_logits(directories, family):
    expected = compute_reference_logits(directories[family], TOKENS)
    assert_logits_match(directories[family], expected)
    rounded = StandaloneModel(directories[family], get_local_device(), dtype="bfloat16").compute_logits(
        TOKENS
    )
    reference_logits = load_reference_model(directories[family]).bfloat16()(torch.tensor([TOKENS])).logits[0]
    error, reference_error = (
        (logits - expected).norm(dim=1).median() for logits in (rounded, reference_logits)
    )
    assert error < 2 * reference_error  # The median ignores tokens that rounding routes to other experts.
    if get_local_device().type == "cpu":
        assert ((rounded - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@pytest.mark.parametrize("family", HYBRID_CONFIGS)
async def test_all_worker_paths(directories, family):
    await check_all_worker_paths(directories[family])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
async def test_batch_larger_than_the_block_pool(directories, family):
    rng = random.Random(1)
    prompts = [
        TOKENS[: rng.choice([0, 48, 100])] + make_random_prompt(rng, rng.randint(1, 40)) for _ in range(6)
    ]
    harness = EngineHarness(directories[family], num_blocks=30, overlap=True, max_num_batched_tokens=50)
    reference = load_reference_model(directories[family])
    for prompt, output_ids in zip(prompts, await harness.generate(*prompts, max_tokens=30), strict=True):
        logits = reference(torch.tensor([prompt + output_ids])).logits[0, len(prompt) - 1 : -1]
        assert len(output_ids) == 30 and (logits.amax(1) - logits[range(30), output_ids]).max() < 1e-3


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "turboquant_k8v4"])
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
async def test_quantized_kv_cache_is_within_tolerance(directories, family, kv_cache_dtype):
    harness = EngineHarness(directories[family], kv_cache_dtype=kv_cache_dtype, dtype="bfloat16")
    (output_ids,) = await harness.generate(TOKENS)
    logits = compute_reference_logits(directories[family], TOKENS + output_ids)[len(TOKENS) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(output_ids)), output_ids]).max() < 0.5


@pytest.mark.parametrize(
    ("family", "wrapper", "vision"),
    [
        ("gemma3_text", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}),
        ("qwen3_5_text", "qwen3_5", {"depth": 1, "num_heads": 1, "out_hidden_size": 128}),
        ("qwen3_5_moe_text", "qwen3_5_moe", {"depth": 1, "num_heads": 1, "out_hidden_size": 128}),
    ],
)
def test_text_model_loads_from_a_multimodal_checkpoint(directories, tmp_path, family, wrapper, vision):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = load_reference_model(directories[family])
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(wrapper, text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    for original_format in True, False:
        model.save_pretrained(tmp_path, save_original_format=original_format)
        if "qwen" in family:
            write_tensors(tmp_path, read_tensors(tmp_path) | {"mtp.fc.weight": torch.zeros(2, 2)})
        assert_logits_match(tmp_path, expected)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.audio_tower.weight": torch.zeros(2)})
    with pytest.raises(StartupError, match="does not use tensor model.audio_tower.weight"):
        StandaloneModel(tmp_path)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma2", {"rope_theta": 500.0, "hidden_act": "gelu_pytorch_tanh"}),
        (
            "gemma3_text",
            {"sliding_window_pattern": 2, "rope_local_base_freq": 300.0, "final_logit_softcapping": 3.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (
            "qwen3_next",
            {"full_attention_interval": 2, "partial_rotary_factor": 0.5, "rope_theta": 500.0}
            | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        ),
    ],
)
def test_legacy_config_keys(copy_checkpoint, family, keys):
    edit_config(directory := copy_checkpoint(family), drop=["layer_types", "rope_parameters"], **keys)
    assert_logits_match(directory, compute_reference_logits(directory, TOKENS))


def test_gemma_rejects_float16(directories):
    with pytest.raises(StartupError, match="--dtype bfloat16"):
        StandaloneModel(directories["gemma3_text"], dtype="float16")


def test_block_scaled_interleaved_projections(copy_checkpoint):
    directory = copy_checkpoint("qwen3_next")
    config = (directory / "config.json").read_text()
    # `convert_to_block_fp8` converts only tensors whose names end in `_proj.weight`.
    write_tensors(directory, {n.replace("qkvz", "qkvz_proj"): t for n, t in read_tensors(directory).items()})
    values = {n.replace("qkvz_proj", "qkvz"): t for n, t in convert_to_block_fp8(directory).items()}
    write_tensors(directory, {n.replace("qkvz_proj", "qkvz"): t for n, t in read_tensors(directory).items()})
    logits = StandaloneModel(directory, get_local_device(), dtype="bfloat16").compute_logits(TOKENS)
    write_tensors(directory, values)
    (directory / "config.json").write_text(config)
    expected = compute_reference_logits(directory, TOKENS)
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.25


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation = 'relu'"),
        ("gemma2", {"layer_types": ["full_attention"]}, "1 entries for 3 layers"),
        ("gemma2", {"sliding_window": 0}, "sliding_window"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "no full_attention"),
        ("qwen3_5_text", {"layer_types": ["full_attention"] * 3}, "no linear_attention"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"linear_key_head_dim": 48}, "linear_key_head_dim"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "not a multiple"),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "rotates 19 of 64"),
    ],
)
def test_invalid_config_is_named_in_the_error(copy_checkpoint, family, keys, message):
    edit_config(directory := copy_checkpoint(family), **keys)
    with pytest.raises(StartupError, match=message):
        StandaloneModel(directory)
