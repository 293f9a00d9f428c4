"""The torch back end of the gated delta rule: recurrent for a single token, and chunked for more."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from kvferry_kernels.attention.shared_prefix import QuerySpan
from kvferry_kernels.batch import LayerCache
from kvferry_kernels.gated_delta.common import (
    CHUNK_SIZE,
    L2_EPS,
    GatedDeltaShape,
    GatedDeltaWeights,
    SequenceChunk,
    expand_chunks_per_token,
    split_sequence_chunks,
)

_MIN_LOG_DECAY = -30.0  # The decay is negligible here. Lower values produce slow subnormal numbers.


class TorchDeltaMetadata(NamedTuple):
    """Row indices refer to [a zero row | the convolution states of `source_blocks` | the step's inputs]."""

    backend: "TorchDeltaBackend"
    chunks: list[SequenceChunk]
    source_blocks: torch.Tensor
    conv_input_rows: torch.Tensor  # [tap, token]: the input row
    target_blocks: torch.Tensor
    conv_state_rows: torch.Tensor  # [target, ring buffer index]: the row to store


class TorchDeltaBackend:
    def __init__(self, block_size: int, taps: int) -> None:
        self._block_size = block_size
        self._conv_state_length = taps - 1

    def build(self, spans: Sequence[QuerySpan]) -> TorchDeltaMetadata:
        chunks, conv_length = split_sequence_chunks(spans, self._block_size), self._conv_state_length
        span_start, start, source, _, stop, target = expand_chunks_per_token(chunks).astype(np.int64).T
        sources, source_index = np.unique(source.clip(0), return_inverse=True)
        token = np.arange(len(span_start))
        input_index = token + np.arange(-conv_length, 1)[:, None]
        position = input_index - span_start + start
        history = np.where(position < 0, 0, 1 + source_index * conv_length + position % conv_length)
        taps = np.where(input_index < span_start, history, 1 + len(sources) * conv_length + input_index)
        last = np.flatnonzero((token + 1 == stop) & (target >= 0))
        state_rows = np.take_along_axis(taps[1:, last], (position[1:, last] % conv_length).argsort(0), 0).T
        return TorchDeltaMetadata(
            self, chunks, *map(torch.from_numpy, (sources, taps, target[last], state_rows))
        )

    def forward(
        self,
        qkvz: torch.Tensor,
        ba: torch.Tensor,
        weights: GatedDeltaWeights,
        shape: GatedDeltaShape,
        layer: LayerCache[TorchDeltaMetadata],
    ) -> torch.Tensor:
        heads, group, key_dim, value_dim, taps = shape
        states, conv_states = layer.cache.tensor_split([shape.recurrent_state_size], 2)
        states = states.unflatten(2, (-1, key_dim))  # A key head's value heads are stacked as rows.
        qkv, z = qkvz.tensor_split([len(weights.conv)], 1)
        filters = _group_by_key_head(weights.conv[:, 0].T, shape).float()
        conv_out = _causal_conv1d(
            _group_by_key_head(qkv, shape), filters, conv_states.unflatten(2, (taps - 1, -1)), layer.metadata
        )
        qk, v = conv_out[..., : 2 * key_dim].unflatten(2, (2, -1)), conv_out[..., 2 * key_dim :]
        q, k = (qk * qk.square().sum(3, keepdim=True).add_(L2_EPS).rsqrt_()).unbind(2)
        b, a = ba.float().view(-1, 2, heads, group).unbind(1)
        rate = functional.softplus(a + weights.dt_bias.view(heads, group))
        log_decay, beta = -weights.a_log.exp().view(heads, group) * rate, b.sigmoid()
        inputs = q * key_dim**-0.5, k, v.unflatten(2, (group, -1)), log_decay, beta

        results = []
        for span_start, _, source, first, stop, target in layer.metadata.chunks:
            if first == span_start:
                state = states[source] if source >= 0 else torch.zeros_like(states[0])
                state_block = source
            if target < 0 or target != state_block:
                state, state_block = state.clone() if target < 0 else states[target].copy_(state), target
            if stop - first == 1:
                results.append(_recurrent_update(state, *(part[first] for part in inputs)))
            else:
                for start in range(first, stop, CHUNK_SIZE):
                    results.append(
                        _chunked_update(
                            state, *(part[start : min(start + CHUNK_SIZE, stop)] for part in inputs)
                        )
                    )
        out = torch.rms_norm(torch.cat(results), (value_dim,), weights.norm_weight.float(), weights.eps)
        return out.flatten(1).mul_(functional.silu(z.float())).to(z.dtype)


def _group_by_key_head(rows: torch.Tensor, shape: GatedDeltaShape) -> torch.Tensor:
    """Reorder [row, queries | keys | values] to [row, key head, query | key | values]."""
    return torch.cat([part.unflatten(1, (shape.key_heads, -1)) for part in rows.split(shape.qkv_sizes, 1)], 2)


def _causal_conv1d(
    inputs: torch.Tensor, filters: torch.Tensor, conv_states: torch.Tensor, metadata: TorchDeltaMetadata
) -> torch.Tensor:
    """Apply the convolution and SiLU to `inputs`, and update `conv_states`."""
    history = conv_states[metadata.source_blocks].transpose(1, 2).flatten(0, 1)
    rows = torch.cat([history.new_zeros(1, *history.shape[1:]), history, inputs])
    conv_states[metadata.target_blocks] = rows[metadata.conv_state_rows].transpose(1, 2)
    conv_out = torch.zeros(inputs.shape)
    for tap, input_index in zip(filters, metadata.conv_input_rows, strict=True):
        conv_out.addcmul_(rows.index_select(0, input_index), tap)
    return functional.silu(conv_out, inplace=True)


def _recurrent_update(
    state: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
) -> torch.Tensor:
    """Process one token. `state` is [key head, group * value channel, key channel]."""
    state.view(*beta.shape, -1).mul_(log_decay.exp()[..., None])
    k = k[:, None]
    delta = (v - (k @ state.mT).view_as(v)).mul_(beta[..., None])
    state.addcmul_(delta.view(len(k), -1, 1), k)
    return (q[:, None] @ state.mT).view(1, *v.shape)


def _chunked_update(state: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """Process several tokens, whose state updates are coupled by a triangular system."""
    q, k = (part.transpose(0, 1)[:, None] for part in inputs[:2])  # [key head, 1, token, channel]
    v, log_decay, beta = (part.movedim(0, 2) for part in inputs[2:])  # [key head, group, token, ...]
    grouped_state = state.unflatten(1, (v.shape[1], -1))
    cumulative_log_decay = log_decay.cumsum(2)[..., None]
    pairwise_decay = (cumulative_log_decay - cumulative_log_decay.mT).clamp_(_MIN_LOG_DECAY, 0).exp_().tril_()
    decay = cumulative_log_decay.clamp(min=_MIN_LOG_DECAY).exp_()
    errors = (v - decay * (k @ grouped_state.mT)) * beta[..., None]
    system = k @ k.mT * pairwise_decay * beta[..., None]
    deltas = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    out: torch.Tensor = decay * (q @ grouped_state.mT) + (q @ k.mT * pairwise_decay) @ deltas
    grouped_state.mul_(decay[:, :, -1:]).add_((deltas * pairwise_decay[:, :, -1, :, None]).mT @ k)
    return out.movedim(2, 0)
