"""Qwen3.5's text model: Qwen3-Next's layers, with a dense MLP or with experts in every layer."""

from dataclasses import replace

from kvferry.layers.moe import parse_qwen_moe_config
from kvferry.model_loader.hf_config import JsonObject
from kvferry.models.decoder import Architecture
from kvferry.models.qwen3_next import parse_hybrid_architecture


def parse_architecture(raw: JsonObject) -> Architecture:
    return parse_hybrid_architecture(raw)


def parse_moe_architecture(raw: JsonObject) -> Architecture:
    moe = parse_qwen_moe_config({**raw, "norm_topk_prob": True})
    dense = parse_hybrid_architecture({**raw, "intermediate_size": moe.intermediate_size})
    return replace(dense, moe=moe, sparse_layers=tuple(range(dense.config.num_hidden_layers)))
