"""Tiny models with latent attention, and the MTP layer that transformers does not save."""

import torch

from tests.support.tiny_models import read_tensors, save_tiny_model, write_tensors

LAYERS = 4
MTP_LAYER_PREFIX = f"model.layers.{LAYERS}"
_SHARED = {
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rms_norm_eps": 1e-3,
}
MLA_CONFIGS = {
    # With few heads, many scores would be exactly zero, and torch.topk breaks ties arbitrarily.
    "glm_moe_dsa": {
        "index_topk": 24,
        "index_n_heads": 32,
        "index_head_dim": 32,
        "index_topk_pattern": "FSFS",
    },
    "deepseek_v3": {"n_group": 2, "topk_group": 1},
}


def save_mla_model(directory, family="glm_moe_dsa", **config):
    save_tiny_model(directory, family, **(_SHARED | MLA_CONFIGS[family] | config))
    tensors, generator = read_tensors(directory), torch.Generator().manual_seed(1)
    for name in (name for name in tensors if name.endswith("e_score_correction_bias")):
        tensors[name].normal_(0, 0.1, generator=generator)
    write_tensors(directory, tensors)
    return directory


def add_mtp_layer(directory):
    """Add an MTP layer whose decoder block is a copy of layer 2, and return all tensors."""
    tensors, generator = read_tensors(directory), torch.Generator().manual_seed(2)
    hidden_size = len(tensors["model.norm.weight"])
    added = {
        name.replace("model.layers.2", MTP_LAYER_PREFIX): t
        for name, t in tensors.items()
        if ".layers.2." in name
    }
    for name in "enorm", "hnorm", "shared_head.norm":
        added[f"{MTP_LAYER_PREFIX}.{name}.weight"] = 1 + 0.2 * torch.randn(hidden_size, generator=generator)
    added[f"{MTP_LAYER_PREFIX}.eh_proj.weight"] = (
        torch.randn(hidden_size, 2 * hidden_size, generator=generator) / hidden_size**0.5
    )
    added[f"{MTP_LAYER_PREFIX}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    added[f"{MTP_LAYER_PREFIX}.shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {name: tensor.clone() for name, tensor in added.items()}
    write_tensors(directory, tensors)
    return tensors
