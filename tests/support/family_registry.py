"""Maps each family to a function `save(directory, family)` that writes a tiny checkpoint."""

from functools import partial

from tests.support.hybrid_models import HYBRID_CONFIGS, save_hybrid_model
from tests.support.mla_models import MLA_CONFIGS, save_mla_model
from tests.support.tiny_models import save_tiny_model

FAMILIES = {
    "llama": partial(save_tiny_model, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "qwen2": save_tiny_model,
    "qwen3": save_tiny_model,
    "qwen3_moe": partial(save_tiny_model, num_experts=5, num_experts_per_tok=3, moe_intermediate_size=48),
    **dict.fromkeys(HYBRID_CONFIGS, save_hybrid_model),
    **dict.fromkeys(MLA_CONFIGS, save_mla_model),
}
