"""Attention of one sequence in several passes, for keys that do not fit in device memory at once."""

from array import array
from typing import cast

import torch

from kvferry_kernels.attention.backend import AttentionBackend, AttentionMetadataBuilder
from kvferry_kernels.attention.shared_prefix import KVRange, QuerySpan
from kvferry_kernels.kv_ops.turboquant import get_turboquant_format


class IncrementalAttention:
    """Accumulates the exact attention of `q` [tokens, heads, head_dim] over blocks given in any order."""

    def __init__(self, q: torch.Tensor, scale: float, backend: AttentionMetadataBuilder) -> None:
        """`backend` must come from `ops.create_metadata_builder`."""
        self._q = q
        self._scale = scale
        self._backend = cast(AttentionBackend, backend)
        self._out = torch.zeros_like(q, dtype=torch.float32)
        self._lse = torch.full_like(self._out[..., :1], -torch.inf)

    def attend_blocks(self, cache: torch.Tensor, blocks: list[int], start: int | None = None) -> None:
        """Attend to `blocks`, which precede the queries or, with `start`, contain them from that offset."""
        num_keys = len(blocks) * cache.shape[3]
        span = QuerySpan(array("i", blocks), num_keys if start is None else start, len(self._q))
        kv_range = KVRange(span.block_table, 0, min(span.start + span.length, num_keys), [0])
        out, lse = self._backend.forward_range(self._q, cache, span, kv_range, self._scale)
        merged_lse = torch.logaddexp(self._lse, lse[..., None])
        self._out.mul_((self._lse - merged_lse).exp_())
        self._out.addcmul_(out.view_as(self._out), (lse[..., None] - merged_lse).exp_())
        self._lse, self._format = merged_lse, get_turboquant_format(cache)

    def get_output(self) -> torch.Tensor:
        """Return the output in the shape and dtype of `ops.paged_attention`."""
        out = self._out.to(self._q.dtype).flatten(1)
        return self._format.apply_inverse_rotation(out) if self._format else out

    def score_blocks(self, cache: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """Estimate each block's relevance to the next token: its keys' maximum score for the last query.

        Dequantizing TurboQuant keys costs too much for an estimate, so all such blocks score 0.
        """
        if get_turboquant_format(cache):
            return self._out.new_zeros(len(blocks))
        keys = cache[:, 0].index_select(0, blocks).to(self._q.dtype)  # [block, head, token, channel]
        last_query = self._q[-1].unflatten(0, (cache.shape[2], -1))
        return torch.einsum("bhtc,hgc->bhtg", keys, last_query).flatten(1).amax(1).float()
