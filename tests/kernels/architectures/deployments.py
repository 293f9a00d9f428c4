"""Models at their published widths, and the flags to serve them with.

Each model has one layer of each kind, because more layers repeat the same launches.
"""

from typing import NamedTuple


def describe_model(architecture, hidden_size, intermediate_size, heads, kv_heads, vocab_size, **config):
    return {
        "architectures": [architecture],
        "dtype": "bfloat16",
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab_size,
        "num_hidden_layers": 1,
        "max_position_embeddings": 32_768,
    } | config


_GEMMA_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LATENT_LAYERS = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
MODELS = {
    "SmolLM2-135M": describe_model("LlamaForCausalLM", 576, 1536, 9, 3, 49_152),
    "Qwen2.5-7B": describe_model("Qwen2ForCausalLM", 3584, 18_944, 28, 4, 152_064),
    "Qwen3-8B": describe_model("Qwen3ForCausalLM", 4096, 12_288, 32, 8, 151_936, head_dim=128),
    "Qwen3-30B-A3B": describe_model(
        "Qwen3MoeForCausalLM",
        2048,
        6144,
        32,
        4,
        151_936,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "Qwen3-Next-80B-A3B": describe_model(
        "Qwen3NextForCausalLM",
        2048,
        5120,
        16,
        2,
        151_936,
        **_DELTA_LAYERS,
        linear_num_value_heads=32,
        num_experts=512,
        num_experts_per_tok=10,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "Qwen3.5-27B": describe_model(
        "Qwen3_5ForCausalLM", 5120, 17_408, 24, 4, 248_320, **_DELTA_LAYERS, linear_num_value_heads=48
    ),
    "Qwen3.5-35B-A3B": describe_model(
        "Qwen3_5MoeForCausalLM",
        2048,
        512,
        16,
        2,
        248_320,
        **_DELTA_LAYERS,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "Gemma-2-9B": describe_model(
        "Gemma2ForCausalLM",
        3584,
        14_336,
        16,
        8,
        256_000,
        **_GEMMA_LAYERS,
        head_dim=256,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ),
    "Gemma-3-27B": describe_model(
        "Gemma3ForCausalLM", 5376, 21_504, 32, 16, 262_208, **_GEMMA_LAYERS, head_dim=128, sliding_window=1024
    ),
    "DeepSeek-V3": describe_model(
        "DeepseekV3ForCausalLM",
        7168,
        18_432,
        128,
        128,
        129_280,
        **_LATENT_LAYERS,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
    ),
    "GLM-5.2": describe_model(
        "GlmMoeDsaForCausalLM",
        6144,
        12_288,
        64,
        64,
        154_880,
        **_LATENT_LAYERS,
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=2048,
    ),
}
QUANTIZATION_CONFIGS = {
    "unquantized": None,
    "fp8": {"quant_method": "fp8"},
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8_weight_only": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


class Deployment(NamedTuple):
    model: str
    weights: str = "unquantized"
    kv_cache_dtype: str = "auto"
    dtype: str = "auto"
    max_lora_rank: int | None = None
    speculative_method: str = "ngram"

    def __str__(self):
        flags = [
            f"{key}={getattr(self, key)}"
            for key, default in self._field_defaults.items()
            if getattr(self, key) != default
        ]
        return " ".join([self.model, *flags])

    def get_config_json(self):
        return MODELS[self.model] | {"quantization_config": QUANTIZATION_CONFIGS[self.weights]}


DEPLOYMENTS = [
    *map(Deployment, MODELS),
    Deployment("Qwen3-8B", "fp8", "fp8"),
    Deployment("Qwen3-8B", "fp8_block"),
    Deployment("Qwen3-8B", "nvfp4"),
    Deployment("Qwen3-8B", "fp8_weight_only"),
    Deployment("Qwen3-30B-A3B", "fp8"),
    Deployment("Qwen3.5-35B-A3B", "fp8_block", "fp8"),
    Deployment("Qwen3-30B-A3B", "nvfp4"),
    Deployment("Qwen3-30B-A3B", "fp8_weight_only"),
    Deployment("GLM-5.2", kv_cache_dtype="fp8"),
    Deployment("GLM-5.2", speculative_method="mtp"),
    Deployment("Qwen3-8B", kv_cache_dtype="turboquant_k8v4", max_lora_rank=16),
    Deployment("Qwen3-8B", kv_cache_dtype="turboquant_k8v3", max_lora_rank=256),
    Deployment("Qwen3.5-27B", kv_cache_dtype="turboquant_k8v4"),
    Deployment("Qwen3-8B", dtype="float32", max_lora_rank=256),
    Deployment("Qwen3.5-35B-A3B", dtype="float32"),
    Deployment("GLM-5.2", dtype="float32"),
]
