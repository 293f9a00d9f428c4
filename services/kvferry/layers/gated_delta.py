"""The gated delta rule, which is the linear attention of Qwen3-Next and Qwen3.5."""

from functools import partial
from itertools import accumulate

import torch

from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.hf_config import DecoderConfig
from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.batch import ForwardBatch
from kvferry_kernels.gated_delta.ops import GatedDeltaShape, GatedDeltaWeights, gated_delta_rule
from kvferry_kernels.linear.ops import NormWeight, linear


class GatedDeltaNet:
    """With `interleaved`, as in Qwen3-Next, the checkpoint groups input projection rows by key head."""

    def __init__(
        self,
        config: DecoderConfig,
        shape: GatedDeltaShape,
        parameters: ParameterProvider,
        name: str,
        interleaved: bool,
    ) -> None:
        tp_group, hidden_size = parameters.tp_group, config.hidden_size
        # These three sizes are per key head.
        key_size, value_size, group_size = shape.key_dim, shape.group * shape.value_dim, shape.group
        self.shape = shape._replace(key_heads=tp_group.get_num_local_heads(shape.key_heads, exact=True))
        shard_heads = partial(tp_group.shard_heads, shape.key_heads)
        (local_heads,) = shard_heads(1).ranges

        def shard_interleaved(*sizes: int) -> ShardSpec:
            """Return this rank's rows, ordered by projection. `sizes` are the rows per key head of each."""
            *offsets, head_stride = 0, *accumulate(sizes)
            ranges = (
                range(head * head_stride + offset, head * head_stride + offset + size)
                for offset, size in zip(offsets, sizes, strict=True)
                for head in local_heads
            )
            return ShardSpec(shape.key_heads * head_stride, tuple(ranges))

        qkv_shard = shard_heads(key_size, key_size, value_size)
        if interleaved:
            qkvz = {"in_proj_qkvz": shard_interleaved(key_size, key_size, value_size, value_size)}
            ba = {"in_proj_ba": shard_interleaved(group_size, group_size)}
        else:
            qkvz = {"in_proj_qkv": qkv_shard, "in_proj_z": shard_heads(value_size)}
            ba = {"in_proj_b": shard_heads(group_size), "in_proj_a": shard_heads(group_size)}
        self.in_proj_qkvz = parameters.get_linear(name, hidden_size, bias=False, quantize=True, **qkvz)
        self.in_proj_ba = parameters.get_linear(name, hidden_size, bias=False, quantize=False, **ba)
        self.weights = GatedDeltaWeights(
            parameters.get_tensor(f"{name}.conv1d.weight", qkv_shard, 1, shape.taps),
            parameters.get_tensor(f"{name}.A_log", shard_heads(group_size), dtype=torch.float32),
            parameters.get_tensor(f"{name}.dt_bias", shard_heads(group_size), dtype=torch.float32),
            parameters.get_tensor(f"{name}.norm.weight", shape.value_dim, dtype=torch.float32),
            config.rms_norm_eps,
        )
        self.o_proj = parameters.get_linear(name, shard_heads(value_size), out_proj=hidden_size)

    def forward(
        self, hidden_states: torch.Tensor, norm: NormWeight, batch: ForwardBatch, layer_index: int
    ) -> torch.Tensor:
        qkvz = linear(hidden_states, self.in_proj_qkvz, norm)
        ba = linear(hidden_states, self.in_proj_ba, norm)
        return gated_delta_rule(qkvz, ba, self.weights, self.shape, batch.layers[layer_index])
