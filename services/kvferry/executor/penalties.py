"""Repetition, presence and frequency penalties, and logit bias.

What depends only on the request is shared by its choices. A sequence owns one entry per generated token id.
"""

from array import array
from collections.abc import Callable
from copy import copy
from hashlib import sha256
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt
import torch

from kvferry.core.messages import SamplingParams
from kvferry.core.token_values import TokenValues
from kvferry.device.runtime import copy_to_device

_MAX_SPARSE_ENTRIES = 1024  # A larger mapping is kept on the device as a dense row, not uploaded each step.
_DENSE_BATCH_ROWS = 64  # Bounds the temporary memory of applying dense rows.

type _Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class PenaltyState:
    """One sequence's penalties. The repetition penalty covers prompt and output; the others, the output.

    The logit of generated token `token_ids[i]` gets the repetition penalty, then `shifts[i]`, which includes
    its bias. Any other logit gets its entry of `prompt_factors`, then that of `logit_bias`.
    """

    def __init__(self, params: SamplingParams, prompt_factors: TokenValues | None) -> None:
        self.params = params
        self.prompt_factors = prompt_factors
        self.logit_bias = TokenValues.from_mapping(params.logit_bias) if params.logit_bias else None
        self.token_ids = array("i")
        self.shifts = array("f")
        self._indices: dict[int, int] = {}

    def add_token(self, token: int) -> None:
        if not _penalizes_output(self.params):
            return
        is_new = token not in self._indices
        if is_new:
            self._indices[token] = len(self.token_ids)
            self.token_ids.append(token)
            self.shifts.append(self.logit_bias.get(token, 0) if self.logit_bias else 0)
        self.shifts[self._indices[token]] -= self.params.frequency_penalty
        if is_new:
            self.shifts[-1] -= self.params.presence_penalty

    def copy_with_token(self, token: int) -> "PenaltyState":
        other = copy(self)
        other.token_ids, other.shifts, other._indices = self.token_ids[:], self.shifts[:], dict(self._indices)
        other.add_token(token)
        return other


class PenaltyProcessor:
    """Creates the `PenaltyState` of an engine's sequences, and applies them to logits."""

    def __init__(self) -> None:
        self._prompt_factors: WeakValueDictionary[tuple[bytes, float], TokenValues] = WeakValueDictionary()
        self._prompt_applier = _RowApplier(_apply_repetition_penalty, neutral_value=1)
        self._bias_applier = _RowApplier(torch.add, neutral_value=0)

    def create_penalties(self, params: SamplingParams, prompt: "array[int]") -> PenaltyState | None:
        """Return None if `params` changes no logit."""
        if params.repetition_penalty == 1:
            return PenaltyState(params, None) if params.logit_bias or _penalizes_output(params) else None
        key = sha256(prompt).digest(), params.repetition_penalty
        if (factors := self._prompt_factors.get(key)) is None:
            token_ids = np.unique(np.array(prompt, np.int32))
            numbers = np.full(len(token_ids), params.repetition_penalty, np.float32)
            factors = self._prompt_factors[key] = TokenValues(token_ids, numbers)
        return PenaltyState(params, factors)

    def apply_penalties(self, logits: torch.Tensor, penalties: dict[int, PenaltyState]) -> None:
        """Update the contiguous float32 `logits` in place. `penalties` is keyed by row."""
        device, flat_logits = logits.device, logits.view(-1)
        generated = {row: each for row, each in penalties.items() if each.token_ids}
        if generated:  # Their logits are computed from the original values, and written last.
            token_ids = {row: np.array(each.token_ids) for row, each in generated.items()}
            indices = _upload_flat_indices(logits, token_ids)
            factors = np.array([each.params.repetition_penalty for each in generated.values()], np.float32)
            factors = factors.repeat([len(each.token_ids) for each in generated.values()])
            values = _apply_repetition_penalty(flat_logits[indices], copy_to_device(factors, device))
            values += copy_to_device(np.concatenate([each.shifts for each in generated.values()]), device)
        self._prompt_applier.apply(
            logits, {row: each.prompt_factors for row, each in penalties.items() if each.prompt_factors}
        )
        self._bias_applier.apply(
            logits, {row: each.logit_bias for row, each in penalties.items() if each.logit_bias}
        )
        if generated:
            flat_logits[indices] = values


class _RowApplier:
    """Combines rows of logits with `TokenValues` by `operation`, which `neutral_value` leaves unchanged."""

    def __init__(self, operation: _Operation, neutral_value: float) -> None:
        self._operation = operation
        self._neutral_value = neutral_value
        # Those of the last call, so at most one per sequence slot. Holding the mapping keeps its id unique.
        self._dense_rows: dict[int, tuple[TokenValues, torch.Tensor]] = {}

    def apply(self, logits: torch.Tensor, mappings: dict[int, TokenValues]) -> None:
        sparse = {row: each for row, each in mappings.items() if len(each) <= _MAX_SPARSE_ENTRIES}
        if sparse:
            indices = _upload_flat_indices(logits, {row: each.token_ids for row, each in sparse.items()})
            numbers = copy_to_device(
                np.concatenate([each.numbers for each in sparse.values()]), logits.device
            )
            logits.view(-1)[indices] = self._operation(logits.view(-1)[indices], numbers)
        rows = [row for row in mappings if row not in sparse]
        distinct = {id(mappings[row]): mappings[row] for row in rows}
        self._dense_rows = {
            key: self._dense_rows.get(key) or (mapping, self._build_dense_row(logits, mapping))
            for key, mapping in distinct.items()
        }
        for start in range(0, len(rows), _DENSE_BATCH_ROWS):
            batch = rows[start : start + _DENSE_BATCH_ROWS]
            indices = copy_to_device(np.array(batch), logits.device)
            numbers = torch.stack([self._dense_rows[id(mappings[row])][1] for row in batch])
            logits.index_copy_(0, indices, self._operation(logits.index_select(0, indices), numbers))

    def _build_dense_row(self, logits: torch.Tensor, mapping: TokenValues) -> torch.Tensor:
        row = np.full(logits.shape[1], self._neutral_value, np.float32)
        row[mapping.token_ids] = mapping.numbers
        return copy_to_device(row, logits.device)


def _penalizes_output(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def _apply_repetition_penalty(logits: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return torch.where(logits > 0, logits / factors, logits * factors)


def _upload_flat_indices(logits: torch.Tensor, token_ids: dict[int, npt.NDArray[np.int32]]) -> torch.Tensor:
    """Return the index in `logits.view(-1)` of each token id of each row."""
    starts = np.repeat(np.array(list(token_ids)) * logits.shape[1], list(map(len, token_ids.values())))
    return copy_to_device(starts + np.concatenate(list(token_ids.values())), logits.device)
