"""Dense Qwen3: RMSNorm is applied to each head's query and key before RoPE."""

from kvferry.model_loader.hf_config import JsonObject, parse_decoder_config
from kvferry.model_loader.rope import parse_rope_config
from kvferry.models.decoder import Architecture


def parse_architecture(raw: JsonObject) -> Architecture:
    config = parse_decoder_config({"head_dim": 128, **raw})
    bias = config.attention_bias
    return Architecture(config, parse_rope_config(raw), qkv_bias=bias, output_bias=bias, qk_norm=True)
