"""The routing results that the matrix kernels take to multiply by the weights of several experts.

A pair is one token with one of its experts. Its index is token * top_k + the expert's rank for that token.
"""

from typing import NamedTuple

import torch


class TopKOutput(NamedTuple):
    expert_ids: torch.Tensor  # [tokens, top_k]: local expert indices; -1 for an expert of another rank
    weights: torch.Tensor  # float32 [tokens, top_k]
    shared_weights: torch.Tensor | None  # float32 [tokens]


class ExpertAssignments(NamedTuple):
    pairs: torch.Tensor  # [local experts, tokens]; only the first `counts[i]` entries of row i are valid
    counts: torch.Tensor
    top_k: int
    mean_count: int  # pairs per expert under uniform routing
