"""Validation of configs and checkpoints, and the inputs of the weights digest."""

import json
import shutil

import pytest
import torch

from kvferry.core.config import ModelConfig
from kvferry.core.errors import StartupError
from kvferry.model_loader.checkpoint import EMBEDDING_WEIGHT, HEAD_WEIGHT, Checkpoint
from kvferry.models.spec import load_model_spec
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import (
    compute_reference_logits,
    convert_to_block_fp8,
    edit_config,
    read_tensors,
    save_tiny_model,
    write_tensors,
)

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def read_model_spec(directory, device="cpu", **settings):
    return load_model_spec(ModelConfig(path=str(directory), **settings), torch.device(device))


def test_rope_scaling_keeps_the_base_of_rope_parameters(directory):
    saved = {"rope_type": "default", "rope_theta": 1e7}
    edit_config(
        directory, drop=["rope_theta"], rope_parameters=saved, rope_scaling={"type": "yarn", "factor": 4}
    )
    rope = read_model_spec(directory).architecture.rope
    assert (rope.rope_theta, rope.factor) == (1e7, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": None}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 33}, "head_dim"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "ramp": 1}}, "ramp"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"dtype": "int8"}, "int8"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "128 wide"),
    ],
)
def test_invalid_config_is_named_in_the_error(directory, keys, message):
    edit_config(directory, **keys)
    with pytest.raises(StartupError, match=message):
        read_model_spec(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({K_PROJ: None}, f"lacks tensor {K_PROJ}"),
        ({EMBEDDING_WEIGHT: None}, f"lacks tensor {EMBEDDING_WEIGHT}"),
        ({"lm_head.weight": None}, "lacks tensor lm_head.weight"),
        ({K_PROJ: torch.zeros(128, 64)}, rf"{K_PROJ} has shape \[128, 64\].*\[64, 128\]"),
        ({K_PROJ: torch.zeros(64, 128, dtype=torch.int8)}, f"{K_PROJ} is torch.int8"),
        ({K_PROJ: torch.zeros(64, 128, dtype=torch.float8_e4m3fn)}, f"{K_PROJ} is torch.float8"),
        ({"model.layers.0.mlp.up_proj.bias": torch.zeros(256)}, "does not use tensor .*up_proj.bias"),
    ],
)
def test_invalid_tensor_is_named_in_the_error(directory, change, message):
    write_tensors(directory, {k: v for k, v in (read_tensors(directory) | change).items() if v is not None})
    with pytest.raises(StartupError, match=message):
        read_model_spec(directory)


def test_fused_parts_must_all_be_fp8(directory):
    convert_to_block_fp8(directory, skip=[K_PROJ])
    with pytest.raises(StartupError, match=f"{K_PROJ} should be FP8 like"):
        read_model_spec(directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_corrupt_or_missing_file_is_named_in_the_error(directory, name):
    path = directory / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        read_model_spec(directory)
    path.unlink()
    with pytest.raises(StartupError, match=name):
        read_model_spec(directory)


def test_index_cannot_point_outside_the_directory(directory):
    (directory / "model.safetensors").rename(directory.parent / "outside.safetensors")
    index = {"weight_map": {K_PROJ: "../outside.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="not a file of the model's directory"):
        read_model_spec(directory)


@pytest.mark.parametrize("stored", ["embeddings", "head", "equal", "distinct"])
def test_tied_checkpoint_loads_as_in_transformers(directory, stored):
    edit_config(directory, tie_word_embeddings=True)
    tensors = read_tensors(directory)
    if stored == "equal":
        tensors[HEAD_WEIGHT] = tensors[EMBEDDING_WEIGHT].clone()
    elif stored != "distinct":
        del tensors[HEAD_WEIGHT if stored == "embeddings" else EMBEDDING_WEIGHT]
    write_tensors(directory, tensors)
    model, token_ids = StandaloneModel(directory), list(range(3, 20))
    assert (HEAD_WEIGHT in model.tensors) == (stored == "distinct")
    torch.testing.assert_close(
        model.compute_logits(token_ids), compute_reference_logits(directory, token_ids), atol=1e-4, rtol=0
    )


def test_stored_rope_frequencies_are_ignored(directory):
    shapes = read_model_spec(directory).get_tensor_specs()
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    write_tensors(directory, read_tensors(directory) | extra)
    assert read_model_spec(directory).get_tensor_specs() == shapes


def test_yarn_extends_max_model_len(directory):
    assert read_model_spec(directory).max_model_len == 2048
    edit_config(
        directory, rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    )
    assert read_model_spec(directory).max_model_len == 4096


def test_auto_dtype(directory):
    edit_config(directory, drop=["dtype"], torch_dtype="float16")
    assert read_model_spec(directory, "cuda").dtype == torch.float16
    assert read_model_spec(directory).dtype == torch.float32
    assert read_model_spec(directory, dtype="bfloat16").dtype == torch.bfloat16


def test_weights_replaced_during_loading_are_rejected(directory, monkeypatch):
    digest, weights = Checkpoint.hash_tensor, directory / "model.safetensors"

    def hash_and_replace_file(self, name):
        if name == K_PROJ:
            shutil.copy(weights, directory / "new").replace(weights)
        return digest(self, name)

    monkeypatch.setattr(Checkpoint, "hash_tensor", hash_and_replace_file)
    with pytest.raises(StartupError, match="model.safetensors changed while"):
        StandaloneModel(directory)


def test_digest_ignores_path_sharding_and_unused_keys(original, tmp_path):
    edit_config(save_tiny_model(tmp_path, shard_size="200KB"), use_cache=False, note="x")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert StandaloneModel(tmp_path).digest == StandaloneModel(original).digest


def test_digest_depends_on_everything_that_changes_the_computation(directory):
    settings = [{}, {"dtype": "bfloat16"}, {"quantization": "fp8"}, {"load_format": "dummy"}]
    digests = [StandaloneModel(directory, **each).digest for each in settings]
    for keys in [{"rms_norm_eps": 0.1}, {"rope_scaling": {"type": "linear", "factor": 2}}]:
        edit_config(directory, **keys)
        digests.append(StandaloneModel(directory).digest)
    tensors = read_tensors(directory)
    tensors[K_PROJ][-1, -1] += 0.001
    write_tensors(directory, tensors)
    digests.append(StandaloneModel(directory).digest)
    assert len(set(digests)) == len(digests)
