"""Compares the mixture-of-experts layer with transformers."""

import random
import re
import shutil

import pytest
import torch

from kvferry.core.errors import StartupError
from kvferry.layers import moe
from kvferry_kernels.linear.ops import rms_norm
from kvferry_kernels.moe.ops import fused_moe
from kvferry_kernels.moe.routing import select_experts
from tests.models.test_loading import read_model_spec
from tests.models.test_logits import assert_logits_match
from tests.support.family_checks import check_all_worker_paths
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import edit_config, read_tensors, save_tiny_model, write_tensors

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
QWEN_MOE_CONFIG = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "head_dim": 64}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("model"), "qwen3_moe", norm_topk_prob=True, **QWEN_MOE_CONFIG
    )


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def fuse_experts(directory, suffixes=("",)):
    """Store each layer's experts in two tensors, as Qwen3.5's checkpoints do."""
    tensors = read_tensors(directory)
    for layer in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
        for suffix in suffixes:
            gate, up, down = (
                torch.stack(
                    [tensors.pop(f"{layer}.experts.{i}.{part}_proj.weight{suffix}") for i in range(8)]
                )
                for part in ("gate", "up", "down")
            )
            tensors[f"{layer}.experts.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{layer}.experts.down_proj{suffix}"] = down
    write_tensors(directory, tensors)


async def test_all_worker_paths(original):
    await check_all_worker_paths(original)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2, "attention_bias": True}]
)
def test_dense_layers_and_unnormalized_routing_weights(tmp_path, device, options):
    assert_logits_match(save_tiny_model(tmp_path, "qwen3_moe", **QWEN_MOE_CONFIG, **options), device)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_experts(directory, device):
    fuse_experts(directory)
    assert_logits_match(directory, device)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok = 9"),
        ({"num_experts": 9}, "mlp.gate.weight has shape [8, 128]"),
        ({"num_experts": 10**9}, "limit of 1024"),
        ({"moe_intermediate_size": 32}, "experts.0.gate_proj.weight has shape [64, 128]"),
        ({"mlp_only_layers": [1]}, "lacks tensor model.layers.1.mlp.gate_proj.weight"),
    ],
)
def test_invalid_config_is_named_in_the_error(directory, keys, message):
    edit_config(directory, drop=["num_local_experts"], **QWEN_MOE_CONFIG | keys)
    with pytest.raises(StartupError, match=re.escape(message)):
        read_model_spec(directory)


def test_dummy_weights_use_the_experts_of_a_deep_model_evenly(directory, monkeypatch):
    edit_config(
        directory, drop=["layer_types"], num_hidden_layers=32, moe_intermediate_size=16, hidden_size=256
    )
    token_counts = []

    def count_expert_tokens(x, norm, experts, *rest):
        selected, _ = select_experts(rms_norm(x, norm) @ experts.router.T, experts.bias, experts.routing)
        token_counts.append(selected.flatten().bincount(minlength=8))
        fused_moe(x, norm, experts, *rest)

    monkeypatch.setattr(moe, "fused_moe", count_expert_tokens)
    StandaloneModel(directory, load_format="dummy").compute_logits(
        random.Random(0).sample(range(320), 300), num_decode_steps=0
    )
    by_layer = torch.stack(token_counts).view(-1, 32, 8).sum(0) / (300 * 3 / 8)
    assert 0.5 < by_layer.min() < by_layer.max() < 1.5
