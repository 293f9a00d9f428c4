"""A pre-norm decoder layer, and the protocols of its two sublayers.

Attributes are named as in the checkpoints. They are views of tensors that the memory server owns.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

from kvferry.distributed.sharding import TensorParallelGroup
from kvferry.model_loader.hf_config import DecoderConfig
from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.linear.ops import LinearWeight, NormWeight, add_gated_mlp, linear


class AttentionLayer(Protocol):
    """A sublayer that mixes tokens: softmax attention, latent attention or linear attention."""

    o_proj: LinearWeight

    def forward(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        """Apply `norm`, write the cache of `layer_index`, and return the input of `o_proj`."""


class FeedForwardLayer(Protocol):
    def forward_add(
        self,
        hidden_states: torch.Tensor,
        norm: NormWeight,
        out: torch.Tensor,
        slot_mapping: torch.Tensor | None,
    ) -> None:
        """Add this rank's partial result to `out`, which may alias `hidden_states`.

        A negative entry of `slot_mapping` marks a padding row.
        """


class GatedMLP:
    def __init__(self, config: DecoderConfig, parameters: ParameterProvider, name: str, bias: bool) -> None:
        shard = parameters.tp_group.shard_dimension(config.intermediate_size)
        self.gate_up_proj = parameters.get_linear(
            name, config.hidden_size, bias=bias, gate_proj=shard, up_proj=shard
        )
        self.down_proj = parameters.get_linear(name, shard, bias=bias, down_proj=config.hidden_size)

    def forward_add(
        self,
        hidden_states: torch.Tensor,
        norm: NormWeight,
        out: torch.Tensor,
        slot_mapping: torch.Tensor | None,
    ) -> None:
        add_gated_mlp(hidden_states, norm, self.gate_up_proj, self.down_proj, out)


@dataclass(eq=False)
class DecoderLayer:
    layer_index: int
    tp_group: TensorParallelGroup
    input_layernorm: NormWeight
    self_attn: AttentionLayer
    post_attention_layernorm: NormWeight
    mlp: FeedForwardLayer

    def forward_attention(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Run the part of the layer that mixes tokens, and return the input of `o_proj`."""
        return self.self_attn.forward(hidden_states, self.input_layernorm, batch, self.layer_index)

    def forward_post_attention(
        self,
        attention_output: torch.Tensor,
        hidden_states: torch.Tensor,
        slot_mapping: torch.Tensor | None = None,
    ) -> None:
        """Run the per-token part of the layer, and add its results to `hidden_states` in place."""
        tp_group = self.tp_group
        if tp_group.world_size == 1:
            linear(attention_output, self.self_attn.o_proj, add_to=hidden_states)
            self.mlp.forward_add(hidden_states, self.post_attention_layernorm, hidden_states, slot_mapping)
        else:
            # Reduce the partial results first: added to the larger residual, each would lose precision.
            hidden_states.add_(tp_group.all_reduce_sum(linear(attention_output, self.self_attn.o_proj)))
            mlp_output = torch.zeros_like(hidden_states)
            self.mlp.forward_add(hidden_states, self.post_attention_layernorm, mlp_output, slot_mapping)
            hidden_states.add_(tp_group.all_reduce_sum(mlp_output))
