"""The supported model families. This module does not import torch."""

from kvferry.core.errors import StartupError
from kvferry.model_loader.hf_config import JsonObject, derive_causal_names, parse_config_value

# Maps each name in config.json's `architectures` to its parser in this package, as MODULE:FUNCTION.
MODEL_REGISTRY = {
    "DeepseekV3ForCausalLM": "deepseek_v3:parse_architecture",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa:parse_architecture",
    "LlamaForCausalLM": "llama:parse_architecture",
    "Qwen2ForCausalLM": "qwen2:parse_architecture",
    "Qwen3ForCausalLM": "qwen3:parse_architecture",
    "Qwen3MoeForCausalLM": "qwen3_moe:parse_architecture",
    "Qwen3NextForCausalLM": "qwen3_next:parse_architecture",
    "Qwen3_5ForCausalLM": "qwen3_5:parse_architecture",
    "Qwen3_5ForConditionalGeneration": "qwen3_5:parse_architecture",
    "Qwen3_5MoeForCausalLM": "qwen3_5:parse_moe_architecture",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5:parse_moe_architecture",
    "Gemma2ForCausalLM": "gemma2:parse_architecture",
    "Gemma3ForCausalLM": "gemma3:parse_architecture",
    "Gemma3ForConditionalGeneration": "gemma3:parse_architecture",
}


def find_architecture_parser(raw_config: JsonObject) -> str:
    """Return the parser's name for `pkgutil.resolve_name`. Raise `StartupError` for an unsupported family."""
    names = parse_config_value(raw_config.get("architectures"), list[str], "config.json: architectures")
    for name in names + derive_causal_names(names):
        if name in MODEL_REGISTRY:
            return f"kvferry.models.{MODEL_REGISTRY[name]}"
    raise StartupError(
        f"config.json: architectures = {names} is not supported (supported: {', '.join(MODEL_REGISTRY)})"
    )
