"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from kvferry.model_loader.hf_config import JsonObject, parse_decoder_config
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture


def parse_architecture(raw: JsonObject) -> Architecture:
    config = parse_decoder_config(raw)
    bias = config.attention_bias
    return Architecture(
        config, parse_rope_config(raw), qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias
    )
