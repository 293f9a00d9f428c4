"""The model protocols, and a model that implements `CausalLM` without the built-in decoder."""

import json
import random
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from kvferry.core.errors import StartupError
from kvferry.device.runtime import get_local_device
from kvferry.layers.attention import PagedAttention
from kvferry.model_loader.hf_config import parse_decoder_config
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture
from kvferry.models.interfaces import ModelOutput, SupportsExternalAttention, SupportsKeyRotation
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.family_registry import FAMILIES
from tests.support.standalone_model import StandaloneModel
from tests.support.tiny_models import TINY_CONFIG, VOCAB_SIZE, save_tiny_tokenizer

HIDDEN_SIZE, NUM_LAYERS, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 128, 2, 4, 2, 32
QKV_SIZES = [NUM_HEADS * HEAD_DIM, NUM_KV_HEADS * HEAD_DIM, NUM_KV_HEADS * HEAD_DIM]
LAYER_SHAPES = {
    "qkv": (sum(QKV_SIZES), HIDDEN_SIZE),
    "out": (HIDDEN_SIZE, HIDDEN_SIZE),
    "norm_weight": (HIDDEN_SIZE,),
    "norm_bias": (HIDDEN_SIZE,),
}
TENSOR_SHAPES = {
    "token_embeddings": (VOCAB_SIZE, HIDDEN_SIZE),
    "position_embeddings": (TINY_CONFIG["max_position_embeddings"], HIDDEN_SIZE),
    **{f"{i}.{name}": shape for i in range(NUM_LAYERS) for name, shape in LAYER_SHAPES.items()},
}
TOKENS = make_random_prompt(random.Random(0), 70)


def run_layers(tensors, hidden_states, positions, compute_attention):
    """Run a post-norm decoder with LayerNorm and learned position embeddings."""
    hidden_states = hidden_states + tensors["position_embeddings"][positions]
    for i in range(NUM_LAYERS):
        query, key, value = functional.linear(hidden_states, tensors[f"{i}.qkv"]).split(QKV_SIZES, dim=1)
        output = functional.linear(compute_attention(i, query, key, value), tensors[f"{i}.out"])
        norm = tensors[f"{i}.norm_weight"], tensors[f"{i}.norm_bias"]
        hidden_states = functional.layer_norm(hidden_states + output, (HIDDEN_SIZE,), *norm)
    return hidden_states


class PostNormModel:
    draft_model = None

    def __init__(self, parameters):
        self.tensors = {name: parameters.get_tensor(name, *shape) for name, shape in TENSOR_SHAPES.items()}
        device = self.tensors["token_embeddings"].device
        self.attentions = [PagedAttention(i, NUM_HEADS, HEAD_DIM, device) for i in range(NUM_LAYERS)]

    def embed_tokens(self, token_ids):
        return self.tensors["token_embeddings"][token_ids]

    def forward(self, hidden_states, batch, finish_last_layer=False):
        def compute_attention(layer_index, *qkv):
            return self.attentions[layer_index].forward(*qkv, batch)

        return ModelOutput(run_layers(self.tensors, hidden_states, batch.positions, compute_attention))

    def compute_logits(self, output):
        return functional.linear(output.hidden_states, self.tensors["token_embeddings"])

    def compute_final_hidden_states(self, output):
        return output.hidden_states


@dataclass(frozen=True)
class PostNormArchitecture(Architecture):
    def build_model(self, parameters):
        return PostNormModel(parameters)


def parse_architecture(raw):
    return PostNormArchitecture(parse_decoder_config(raw), parse_rope_config(raw))


def compute_expected_logits(tensors, token_ids):
    """Run the same layers with torch's attention and no cache."""

    def compute_attention(_, *qkv):
        heads = (tensor.unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for tensor in qkv)
        output = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)

    embeddings, positions = tensors["token_embeddings"], torch.arange(len(token_ids))
    return run_layers(tensors, embeddings[token_ids], positions, compute_attention) @ embeddings.T


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    """Save and register a `PostNormModel` checkpoint in `tmp_path`, and return its tensors."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator) * 0.1 + name.endswith("norm_weight")
        for name, shape in TENSOR_SHAPES.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(TINY_CONFIG | {"architectures": ["PostNormForCausalLM"]})
    )
    save_tiny_tokenizer(tmp_path)
    monkeypatch.setattr(
        "kvferry.models.spec.find_architecture_parser", lambda _: f"{__name__}:parse_architecture"
    )
    return tensors


def test_paged_attention_matches_torch_in_chunked_prefill_and_decode(tmp_path, tensors):
    logits = StandaloneModel(tmp_path, get_local_device()).compute_logits(TOKENS)
    torch.testing.assert_close(logits, compute_expected_logits(tensors, TOKENS), atol=1e-3, rtol=0)


async def test_engine_serves_a_model_that_implements_only_causal_lm(tmp_path, tensors):
    """The prompts share a prefix, and the longest needs several prefill chunks."""
    harness = EngineHarness(tmp_path, max_num_batched_tokens=32)
    prompts = [TOKENS, TOKENS[:40] + TOKENS[:5], TOKENS[:1]]
    sequences = [harness.add_request(prompt, max_tokens=8, logprobs=1) for prompt in prompts]
    await harness.run_until_idle()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        token_ids = harness.get_output_tokens(sequence)
        logprobs = [row.logprob for output in harness.outputs[sequence.request_id] for row in output.logprobs]
        expected = compute_expected_logits(tensors, prompt + token_ids)[len(prompt) - 1 : -1].log_softmax(1)
        assert token_ids == expected.argmax(1).tolist()
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


def test_optional_protocols_are_not_assumed(tmp_path, tensors):
    assert not isinstance(StandaloneModel(tmp_path).model, SupportsExternalAttention | SupportsKeyRotation)
    with pytest.raises(StartupError, match="--speculative-method mtp needs"):
        StandaloneModel(tmp_path, speculative_method="mtp")


@pytest.mark.parametrize(
    ("family", "has_shared_table"),
    [("qwen3", True), ("gemma3_text", False), ("qwen3_5_text", False), ("deepseek_v3", False)],
)
def test_rope_table_is_shared_only_if_all_layers_rotate_keys_alike(tmp_path, family, has_shared_table):
    FAMILIES[family](tmp_path, family)
    assert (StandaloneModel(tmp_path).model.get_shared_rope_table() is not None) == has_shared_table
