"""Gemma 3's text model: Gemma 2 with QK normalization and separate RoPE settings per layer type."""

from kvferry.model_loader.hf_config import JsonObject, parse_config_value, require_supported_values
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture
from kvferry.models.gemma2 import SLIDING_ATTENTION, parse_gemma_architecture

# The configs of the multimodal models omit every key that has its default value.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}


def parse_architecture(raw: JsonObject) -> Architecture:
    raw = {**_DEFAULTS, **raw}
    require_supported_values(raw, attn_logit_softcapping=())  # transformers ignores this key.
    rope_by_layer_type = parse_config_value(
        raw.get("rope_parameters") or {}, dict[str, JsonObject | None], "config.json: rope_parameters"
    )
    scaling = parse_config_value(raw.get("rope_scaling") or {}, dict, "config.json: rope_scaling")
    full, sliding = (
        parse_rope_config(
            {**raw, "rope_scaling": None, "rope_parameters": parameters, "rope_theta": raw[theta]}
        )
        for parameters, theta in [
            ({**(rope_by_layer_type.get("full_attention") or {}), **scaling}, "rope_theta"),
            (rope_by_layer_type.get(SLIDING_ATTENTION), "rope_local_base_freq"),
        ]
    )
    return parse_gemma_architecture(raw, raw["sliding_window_pattern"], full, sliding, qk_norm=True)
