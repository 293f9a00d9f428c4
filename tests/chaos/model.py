"""A tiny Llama, written without transformers: chaos runs need no oracle, and its import is slow."""

import json

import torch

from tests.support.tiny_models import TINY_CONFIG, save_tiny_tokenizer, write_tensors


def save_plain_model(directory, seed=0):
    vocab, hidden, inner = (TINY_CONFIG[f"{name}_size"] for name in ("vocab", "hidden", "intermediate"))
    narrow = hidden * TINY_CONFIG["num_key_value_heads"] // TINY_CONFIG["num_attention_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (narrow, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    for number in range(TINY_CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(seed)

    def make_weight(shape):
        noise = torch.randn(shape, generator=generator)
        return 1 + 0.2 * noise if len(shape) == 1 else 1.5 * noise * shape[1] ** -0.5

    directory.mkdir(exist_ok=True)
    write_tensors(directory, {f"{name}.weight": make_weight(shape) for name, shape in shapes.items()})
    family = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float32"}
    (directory / "config.json").write_text(json.dumps(TINY_CONFIG | family))
    save_tiny_tokenizer(directory)
    return directory
