"""Small random checkpoints of the families with sliding-window or recurrent layers."""

import torch

from tests.support.tiny_models import read_tensors, save_tiny_model, write_tensors

_GEMMA = {"num_hidden_layers": 3, "head_dim": 64, "sliding_window": 40, "query_pre_attn_scalar": 48}
_QWEN = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
HYBRID_CONFIGS = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "qwen3_next": _QWEN | _EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _EXPERTS,
}


def save_hybrid_model(directory, family, **config):
    save_tiny_model(directory, family, **HYBRID_CONFIGS[family] | config)
    tensors = read_tensors(directory)
    for name, tensor in tensors.items():
        if name.endswith(
            "dt_bias"
        ):  # A slow decay keeps the recurrent state relevant, so its loss is detected.
            tensor.copy_(torch.linspace(-6, -1, len(tensor)))
        elif (
            name.endswith("norm.weight") and "linear_attn" not in name
        ):  # These norms multiply by 1 + weight.
            tensor.sub_(1)
    write_tensors(directory, tensors)
    return directory
