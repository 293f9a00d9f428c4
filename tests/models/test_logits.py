"""Compares logits with transformers, through chunked prefill and decode."""

import random

import pytest
import torch

from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import (
    VOCAB_SIZE,
    compute_reference_logits,
    convert_to_block_fp8,
    edit_config,
    save_tiny_model,
    write_tensors,
)

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=100)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def compute_relative_error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


def assert_logits_match(directory, device):
    actual = StandaloneModel(directory, device).compute_logits(TOKENS)
    torch.testing.assert_close(actual, compute_reference_logits(directory, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01, "head_dim": 128}),
        ("qwen2", {"shard_size": "200KB"}),
        ("qwen2", {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("qwen3", {}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 128}),
    ],
)
def test_family(tmp_path, device, family, options):
    assert_logits_match(save_tiny_model(tmp_path, family, **options), device)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500.0},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_parameters": YARN | {"rope_theta": 1e3}},
        {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
        {"rope_parameters": YARN | {"attention_factor": 0.8}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ],
)
def test_rope(tmp_path, device, rope):
    edit_config(save_tiny_model(tmp_path), drop=["rope_parameters"], **rope)
    assert_logits_match(tmp_path, device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_half_precision(tmp_path, device, family, dtype):
    save_tiny_model(tmp_path, family, dtype=getattr(torch, dtype))
    logits = StandaloneModel(tmp_path, device, dtype=dtype).compute_logits(TOKENS)
    assert compute_relative_error(logits, compute_reference_logits(tmp_path, TOKENS)) < (
        0.03 if dtype == "bfloat16" else 0.004
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_quantized_at_load(tmp_path, device, family):
    save_tiny_model(tmp_path, family, dtype=torch.bfloat16)
    standalone = StandaloneModel(tmp_path, device, quantization="fp8")
    quantized = {name for name, tensor in standalone.tensors.items() if tensor.dtype == torch.float8_e4m3fn}
    assert quantized == {name for name in standalone.tensors if name.endswith("_proj.weight")}
    assert (
        compute_relative_error(standalone.compute_logits(TOKENS), compute_reference_logits(tmp_path, TOKENS))
        < 0.2
    )


def test_block_scaled_checkpoint(tmp_path, device):
    """`k_proj` ends inside a scale block, the MLP has partial blocks, and one projection is not FP8."""
    save_tiny_model(
        tmp_path, "qwen2", dtype=torch.bfloat16, hidden_size=256, intermediate_size=320, num_key_value_heads=1
    )
    values = convert_to_block_fp8(tmp_path, skip=["1.self_attn.o_proj"])
    standalone = StandaloneModel(tmp_path, device)

    layer = standalone.model.layers[0]
    for weight, parts in [
        (layer.self_attn.qkv_proj, ["self_attn.q", "self_attn.k", "self_attn.v"]),
        (layer.mlp.gate_up_proj, ["mlp.gate", "mlp.up"]),
        (layer.mlp.down_proj, ["mlp.down"]),
    ]:
        expected = torch.cat([values[f"model.layers.0.{part}_proj.weight"] for part in parts])
        scale = weight.scale.repeat_interleave(128, 1)[:, : expected.shape[1]]
        assert torch.equal((weight.data.float() * scale).cpu(), expected)

    logits = standalone.compute_logits(TOKENS)
    write_tensors(tmp_path, values)
    edit_config(tmp_path, drop=["quantization_config"])
    assert compute_relative_error(logits, compute_reference_logits(tmp_path, TOKENS)) < 0.15


@pytest.mark.parametrize("quant_format", ["plain", "channel", "block"])
def test_dummy_weights_keep_a_deep_model_well_scaled(tmp_path, device, quant_format):
    save_tiny_model(tmp_path, "qwen3", dtype=torch.bfloat16)
    if quant_format == "block":
        convert_to_block_fp8(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, drop=["layer_types"], num_hidden_layers=36)
    settings = {"load_format": "dummy", "quantization": "fp8" if quant_format == "channel" else None}
    first, second = (StandaloneModel(tmp_path, device, **settings) for _ in range(2))
    logits = first.compute_logits(TOKENS[:20], num_decode_steps=1)
    assert 0.7 < logits.std() < 1.4
    assert first.digest == second.digest
    assert torch.equal(logits, second.compute_logits(TOKENS[:20], num_decode_steps=1))
