"""Compares GLM-5.2 and DeepSeek-V3 with transformers, at lengths well above `index_topk`."""

import random
import shutil
from dataclasses import replace

import pytest
import torch

from kvferry.core.errors import StartupError
from kvferry.device.runtime import get_local_device
from kvferry.kv_cache.layout import KVCacheLayout
from kvferry.models import glm_moe_dsa
from kvferry.models.loading import load_weights
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.family_checks import check_all_worker_paths
from tests.support.mla_models import MLA_CONFIGS, add_mtp_layer, save_mla_model
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import (
    compute_reference_logits,
    convert_to_block_fp8,
    edit_config,
    write_tensors,
)

TOKENS = make_random_prompt(random.Random(0), 90)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save_mla_model(tmp_path_factory.mktemp("glm"))


def compute_logits(directory):
    return StandaloneModel(directory, get_local_device(), dtype="float32").compute_logits(TOKENS)


@pytest.mark.parametrize("family", MLA_CONFIGS)
async def test_all_worker_paths(tmp_path, family):
    await check_all_worker_paths(save_mla_model(tmp_path, family))


@pytest.mark.parametrize(
    "family, config",
    [
        ("glm_moe_dsa", {"index_topk_pattern": None, "index_topk_freq": 2, "attention_bias": True}),
        ("glm_moe_dsa", {"mlp_layer_types": ["sparse", "dense"] * 2, "tie_word_embeddings": True}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
        ("deepseek_v3", {"q_lora_rank": None, "kv_lora_rank": 40, "qk_rope_head_dim": 8}),
    ],
)
def test_logits(tmp_path, family, config):
    save_mla_model(tmp_path, family, **config)
    torch.testing.assert_close(
        compute_logits(tmp_path), compute_reference_logits(tmp_path, TOKENS), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("family", "expected_eps"), [("glm_moe_dsa", 1e-5), ("deepseek_v3", 1e-6)])
def test_latent_norm_epsilon(tmp_path, family, expected_eps):
    attention = StandaloneModel(save_mla_model(tmp_path, family, rms_norm_eps=1e-5)).model.layers[0].self_attn
    assert attention.q_a_layernorm.eps == attention.kv_a_layernorm.eps == expected_eps
    if family == "glm_moe_dsa":
        assert attention.indexer.k_norm.eps == 1e-6


def test_latent_norm_epsilon_is_part_of_the_digest(glm):
    """Block hashes start from the digest, so KV that was stored under another epsilon is never matched."""
    model = StandaloneModel(glm)
    other_spec = replace(model.spec, architecture=replace(model.spec.architecture, latent_norm_eps=1e-6))
    assert load_weights(other_spec, model.tensors) != model.digest


def test_disabled_mtp_layer_uses_no_memory(glm, tmp_path):
    add_mtp_layer(shutil.copytree(glm, tmp_path, dirs_exist_ok=True))
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert StandaloneModel(tmp_path).tensors.keys() == StandaloneModel(glm).tensors.keys()


def test_block_scaled_weights(tmp_path):
    """Every key and expert is selected, so rounding activations to FP8 cannot change a selection."""
    stored = save_mla_model(tmp_path / "fp8", index_topk=128, num_experts_per_tok=8, kv_lora_rank=160)
    plain = shutil.copytree(stored, tmp_path / "plain")
    suffixes = ("_proj.weight", "_with_mqa.weight", "wq_b.weight", "wk.weight")
    write_tensors(plain, convert_to_block_fp8(stored, skip=["weights_proj"], suffixes=suffixes))
    model, expected = (
        StandaloneModel(stored, get_local_device(), dtype="float32"),
        compute_reference_logits(plain, TOKENS),
    )
    assert (model.compute_logits(TOKENS) - expected).norm() < 0.15 * expected.norm()
    assert model.model.layers[0].self_attn.a_proj.data.dtype == torch.float8_e4m3fn


async def test_fp8_kv_cache_is_half_the_size_and_within_tolerance(tmp_path):
    save_mla_model(tmp_path, index_topk=80, num_experts_per_tok=8)
    harness, expected = (
        EngineHarness(tmp_path, kv_cache_dtype="fp8"),
        compute_reference_logits(tmp_path, TOKENS)[-1].log_softmax(0),
    )
    sequence = harness.add_request(TOKENS, max_tokens=1, logprobs=20)
    await harness.run_until_idle()
    ids, values = zip(*harness.outputs[sequence.request_id][0].logprobs[0].top, strict=True)
    assert 0 < (torch.tensor(values) - expected[list(ids)]).abs().mean() < 0.15
    assert harness.engine.model_runner.layout.block_bytes == 16 * (4 * 48 + 2 * 32)
    with pytest.raises(StartupError, match="not TurboQuant"):
        EngineHarness(tmp_path, kv_cache_dtype="turboquant_k8v4")


def test_kv_layout_of_the_published_glm_config():
    from transformers import GlmMoeDsaConfig

    raw = GlmMoeDsaConfig().to_dict() | {"indexer_types": None, "head_dim": 192}
    architecture = glm_moe_dsa.parse_architecture(raw | {"index_topk_freq": 4, "index_skip_topk_offset": 3})
    layout = KVCacheLayout(architecture.get_kv_cache_specs(), torch.bfloat16, 64)
    assert architecture.indexed_layers == (0, 1, *range(2, 78, 4))
    assert (len(layout.groups), layout.block_bytes // 64) == (1, 95_232)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"indexer_types": ["shared", "full"] * 2}, "first layer without an indexer"),
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries for 4 layers"),
        ({"indexer_types": ["full"] * 4}, "layers.1.self_attn.indexer"),
        ({"index_topk_pattern": "FXFS"}, "index_topk_pattern"),
        ({"index_topk": 5000}, "index_topk"),
        ({"index_head_dim": 8}, "index_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
    ],
)
def test_invalid_config_is_named_in_the_error(glm, tmp_path, keys, message):
    edit_config(shutil.copytree(glm, tmp_path, dirs_exist_ok=True), **keys)
    with pytest.raises(StartupError, match=message):
        StandaloneModel(tmp_path)
