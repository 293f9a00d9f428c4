"""Qwen3-MoE: Qwen3 attention, with softmax-routed experts in place of the dense MLP."""

from dataclasses import dataclass

from kvferry.layers.decoder import FeedForwardLayer
from kvferry.layers.moe import MoeConfig, SparseMoeBlock, parse_qwen_moe_config, parse_qwen_moe_layers
from kvferry.model_loader.hf_config import JsonObject
from kvferry.model_loader.parameters import ParameterProvider
from kvferry.models import qwen3
from kvferry.models.decoder import Architecture


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeArchitecture(Architecture):
    moe: MoeConfig
    sparse_layers: tuple[int, ...]

    @property
    def peak_activation_size(self) -> int:
        return super().peak_activation_size + self.moe.get_peak_activation_size(self.config.hidden_size)

    def build_mlp(self, parameters: ParameterProvider, prefix: str, layer_index: int) -> FeedForwardLayer:
        if layer_index not in self.sparse_layers:
            return super().build_mlp(parameters, prefix, layer_index)
        return SparseMoeBlock(self.moe, parameters, f"{prefix}.mlp", self.config.hidden_size)


def parse_architecture(raw: JsonObject) -> Architecture:
    dense = qwen3.parse_architecture({"head_dim": None, **raw})
    sparse_layers = parse_qwen_moe_layers(raw, dense.config.num_hidden_layers)
    return Qwen3MoeArchitecture(**vars(dense), moe=parse_qwen_moe_config(raw), sparse_layers=sparse_layers)
