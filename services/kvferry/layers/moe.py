"""The mixture-of-experts (MoE) layer, and the parsing of its Qwen and DeepSeek config keys."""

from dataclasses import dataclass

import torch
from msgspec import Struct

from kvferry.core.errors import StartupError
from kvferry.distributed.shard_spec import ShardSpec
from kvferry.model_loader.dense_parameter import TensorSource
from kvferry.model_loader.hf_config import (
    JsonObject,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    parse_config_value,
    require_supported_values,
)
from kvferry.model_loader.parameters import ParameterProvider
from kvferry_kernels.linear.weights import LinearWeight, NormWeight
from kvferry_kernels.moe.ops import fused_moe
from kvferry_kernels.moe.routing import MoeRoutingConfig, MoeWeights

MAX_EXPERTS = 1024  # The GPU kernel sorts a token's expert scores in registers.


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    intermediate_size: int
    routing: MoeRoutingConfig
    shared_size: int = 0  # The intermediate size of the shared expert, or 0 if there is none.
    shared_gate: bool = False  # If True, a sigmoid gate scales the shared expert's output.

    def __post_init__(self) -> None:
        num_experts, routing = self.num_experts, self.routing
        group_size, remainder = divmod(num_experts, routing.groups)
        if num_experts > MAX_EXPERTS:
            raise StartupError(f"config.json: {num_experts} experts exceed the limit of {MAX_EXPERTS}")
        if remainder or routing.top_groups > routing.groups or (group_size < 2 and routing.groups > 1):
            raise StartupError(
                f"config.json: n_group = {routing.groups} and topk_group = {routing.top_groups} "
                f"are incompatible with {num_experts} experts"
            )
        if routing.top_k > (num_candidates := group_size * routing.top_groups):
            raise StartupError(
                f"config.json: num_experts_per_tok = {routing.top_k} exceeds the "
                f"{num_candidates} candidate experts of a token"
            )

    def get_peak_activation_size(self, hidden_size: int) -> int:
        """Return the peak number of activation elements per token in this layer."""
        return (
            self.routing.top_k * (2 * self.intermediate_size + hidden_size)
            + 3 * self.shared_size
            + 2 * self.num_experts
        )


class _QwenMoeLayersConfig(Struct):
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


class _QwenMoeConfig(Struct):
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    shared_expert_intermediate_size: NonNegativeInt = 0


class _DeepseekMoeConfig(Struct):
    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt | None = 1
    n_group: PositiveInt | None = 1
    topk_group: PositiveInt | None = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5


def parse_qwen_moe_config(raw: JsonObject) -> MoeConfig:
    alias = {"num_experts": raw["num_local_experts"]} if "num_local_experts" in raw else {}
    config = parse_config_value({**raw, **alias}, _QwenMoeConfig)
    routing = MoeRoutingConfig(config.num_experts_per_tok, normalize=config.norm_topk_prob)
    shared_size = config.shared_expert_intermediate_size
    return MoeConfig(config.num_experts, config.moe_intermediate_size, routing, shared_size, shared_size > 0)


def parse_qwen_moe_layers(raw: JsonObject, num_layers: int) -> tuple[int, ...]:
    config = parse_config_value(raw, _QwenMoeLayersConfig)
    step = config.decoder_sparse_step
    return tuple(i for i in range(step - 1, num_layers, step) if i not in (config.mlp_only_layers or ()))


def parse_deepseek_moe_config(raw: JsonObject) -> MoeConfig:
    require_supported_values(raw, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    config = parse_config_value(raw, _DeepseekMoeConfig)
    groups = config.n_group or 1, config.topk_group or 1
    routing = MoeRoutingConfig(
        config.num_experts_per_tok, True, config.norm_topk_prob, config.routed_scaling_factor, *groups
    )
    shared_size = config.moe_intermediate_size * (config.n_shared_experts or 0)
    return MoeConfig(config.n_routed_experts, config.moe_intermediate_size, routing, shared_size)


class SparseMoeBlock:
    """Each rank has a subset of the experts or a shard of each expert, and computes a partial sum."""

    def __init__(self, config: MoeConfig, parameters: ParameterProvider, name: str, hidden_size: int) -> None:
        num_experts = config.num_experts
        local_experts, intermediate_shard = parameters.tp_group.shard_experts(
            num_experts, config.intermediate_size
        )
        gates = [TensorSource(f"{name}.gate.weight", ShardSpec.from_size(num_experts))]
        if config.shared_gate:
            gates.append(TensorSource(f"{name}.shared_expert_gate.weight", ShardSpec.from_size(1)))
        router = parameters.get_dense_matrix(f"{name}.gate.weight", gates, hidden_size)
        bias = shared_expert = None
        if config.routing.sigmoid:
            bias = parameters.get_tensor(
                f"{name}.gate.e_score_correction_bias", num_experts, dtype=torch.float32
            )
        if config.shared_size:
            module = f"{name}.shared_expert" if config.shared_gate else f"{name}.shared_experts"
            shard = parameters.tp_group.shard_dimension(config.shared_size)
            shared_expert = (
                parameters.get_linear(module, hidden_size, gate_proj=shard, up_proj=shard),
                parameters.get_linear(module, shard, down_proj=hidden_size),
            )
        routed_experts = _load_routed_experts(
            parameters, f"{name}.experts", num_experts, local_experts, hidden_size, intermediate_shard
        )
        self.experts = MoeWeights(
            config.routing, num_experts, router, bias, local_experts, *routed_experts, shared_expert
        )

    def forward_add(
        self,
        hidden_states: torch.Tensor,
        norm: NormWeight,
        out: torch.Tensor,
        slot_mapping: torch.Tensor | None,
    ) -> None:
        fused_moe(hidden_states, norm, self.experts, out, slot_mapping)


def _load_routed_experts(
    parameters: ParameterProvider,
    name: str,
    num_experts: int,
    local_experts: range,
    hidden_size: int,
    intermediate_shard: ShardSpec,
) -> tuple[LinearWeight, LinearWeight]:
    """Return the stacked gate/up and down weights of `local_experts`. Other experts are only validated."""
    is_fused = any(parameters.has_tensor(f"{name}.gate_up_proj{suffix}") for suffix in ("", "_packed"))
    if is_fused:
        up_offset, gate_ranges = intermediate_shard.full_size, intermediate_shard.ranges
        up_ranges = tuple(range(span.start + up_offset, span.stop + up_offset) for span in gate_ranges)
        gate_up_shards = {"gate_up_proj": ShardSpec(2 * up_offset, gate_ranges + up_ranges)}
    else:
        gate_up_shards = {"gate_proj": intermediate_shard, "up_proj": intermediate_shard}

    def make_source(expert: int, projection: str, rows: ShardSpec) -> TensorSource:
        rows = rows if expert in local_experts else ShardSpec(rows.full_size, ())
        if is_fused:
            return TensorSource(f"{name}.{projection}", rows, (expert, num_experts))
        return TensorSource(f"{name}.{expert}.{projection}.weight", rows)

    experts = range(num_experts)
    gate_up = [make_source(expert, *item) for expert in experts for item in gate_up_shards.items()]
    down = [make_source(expert, "down_proj", ShardSpec.from_size(hidden_size)) for expert in experts]
    return (
        parameters.get_stacked_weight(f"{name}.gate_up_proj", gate_up, hidden_size),
        parameters.get_stacked_weight(f"{name}.down_proj", down, intermediate_shard),
    )
