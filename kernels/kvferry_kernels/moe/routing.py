"""Selection of each token's experts and their routing weights."""

from dataclasses import dataclass, field

import torch

from kvferry_kernels.linear.weights import LinearWeight


@dataclass(frozen=True, slots=True)
class MoeRoutingConfig:
    top_k: int
    sigmoid: bool = False  # whether scores are the sigmoid of each logit instead of a softmax
    normalize: bool = True  # whether a token's weights are scaled to sum to 1
    scale: float = 1.0
    groups: int = 1  # groups of adjacent experts, each scored by the sum of its top two
    top_groups: int = 1  # groups that a token may use


@dataclass(frozen=True, slots=True)
class MoeWeights:
    """A layer's router, and the experts on this rank."""

    routing: MoeRoutingConfig
    num_experts: int  # on all ranks
    router: torch.Tensor  # [num_experts, hidden], plus a row for the shared expert's gate if it has one
    bias: torch.Tensor | None  # float32 [num_experts]; affects the selection but not the weights
    local_experts: range
    gate_up: LinearWeight  # the [gate | up] rows of each local expert, concatenated
    down: LinearWeight
    shared: tuple[LinearWeight, LinearWeight] | None = None  # gate_up and down of the shared expert
    _expert_slices: dict[int, tuple[LinearWeight, LinearWeight]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def shared_is_gated(self) -> bool:
        return len(self.router) > self.num_experts

    def get_expert(self, expert_id: int) -> tuple[LinearWeight, LinearWeight]:
        """Return the `gate_up` and `down` rows of a local expert, which are sliced on first use."""
        if expert_id not in self._expert_slices:
            index, count = expert_id - self.local_experts.start, len(self.local_experts)

            def slice_expert(weight: LinearWeight) -> LinearWeight:
                num_rows = len(weight.data) // count
                return weight.slice_rows(index * num_rows, (index + 1) * num_rows)

            self._expert_slices[expert_id] = slice_expert(self.gate_up), slice_expert(self.down)
        return self._expert_slices[expert_id]


def select_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: MoeRoutingConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Map float32 `logits` [tokens, experts] to expert ids and routing weights, each [tokens, top_k]."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    biased_scores = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = biased_scores.unflatten(1, (routing.groups, -1))
        top_groups = grouped.topk(2).values.sum(2).topk(routing.top_groups).indices
        excluded = torch.ones(grouped.shape[:2], dtype=torch.bool, device=logits.device).scatter_(
            1, top_groups, False
        )
        biased_scores = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
    expert_ids = biased_scores.topk(routing.top_k).indices
    weights = scores.gather(1, expert_ids)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return expert_ids, weights * routing.scale
