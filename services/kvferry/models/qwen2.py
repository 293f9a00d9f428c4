"""Qwen2 and Qwen2.5: only the QKV projections have a bias, and they always do."""

from kvferry.model_loader.hf_config import JsonObject, parse_decoder_config
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture


def parse_architecture(raw: JsonObject) -> Architecture:
    return Architecture(parse_decoder_config(raw), parse_rope_config(raw), qkv_bias=True)
