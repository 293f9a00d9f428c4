"""Draft tokens from a model's multi-token prediction (MTP) layer.

Drafts are generated between steps, before the scheduler caches any of the next step's blocks. They write KV
only after a sequence's computed tokens, and the next step overwrites those slots.
"""

from typing import NamedTuple

import numpy as np

from kvferry.device.runtime import DeviceEvent, copy_to_device
from kvferry.executor.draft_runner import MAX_DRAFT_SEQUENCES
from kvferry.executor.executor import Executor
from kvferry.executor.sampler import build_sampling_settings, compute_noise_keys
from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.scheduler import ScheduledBatch, Scheduler
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.spec_decode.policy import DraftPolicy
from kvferry.spec_decode.proposer import Proposer, ProposerState

# The layer is trained to predict one token ahead, and each further application is less accurate.
MAX_MTP_DRAFT_TOKENS = 3


class _ModelDraft(NamedTuple):
    position: int  # The position of the first draft token.
    token_ids: list[int]
    probabilities: list[float]


class MtpProposer:
    """Proposes the MTP layer's drafts, or those of `fallback` if more of them are expected to be accepted."""

    def __init__(
        self, executor: Executor, scheduler: Scheduler, policy: DraftPolicy, fallback: Proposer
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._policy = policy
        self._fallback = fallback
        self._depth = 0  # The number of draft tokens to generate for each sequence in this step.
        self._drafts: dict[Sequence, _ModelDraft] = {}
        self._last_output: ModelOutput | None = None
        # The sequences whose drafts the last step verified, each with its output row minus its position.
        self._row_offsets: list[tuple[Sequence, int]] = []

    def begin_step(self) -> bool:
        self._roll_back_rejected_drafts()
        self._drafts.clear()
        running = self._scheduler.running
        num_step_tokens = sum(sequence.num_tokens - sequence.num_computed_tokens for sequence in running)
        max_draft_tokens = self._policy.get_max_draft_tokens(num_step_tokens, max(len(running), 1))
        self._depth = min(max_draft_tokens, MAX_MTP_DRAFT_TOKENS)
        return self._depth > 0 and any(sequence.sampling_params for sequence in running)

    async def prepare_drafts(self) -> None:
        sequences = list(filter(self._allocate_draft_slots, self._scheduler.running[:MAX_DRAFT_SEQUENCES]))
        if not sequences:
            return
        device, depth = self._executor.model_runner.device, self._depth
        params = [sequence.sampling_params for sequence in sequences if sequence.sampling_params]
        requests = [s.create_scheduled_request(s.num_computed_tokens, len(s.token_ids)) for s in sequences]
        positions = [request.end + offset for offset in range(depth) for request in requests]
        host_keys = compute_noise_keys([each.seed for each in params] * depth, positions)
        noise_keys = copy_to_device(host_keys, device).view(depth, -1, 2)
        settings = copy_to_device(build_sampling_settings(params), device)
        results = self._executor.generate_drafts(requests, settings, noise_keys)
        token_ids, probabilities = await DeviceEvent(device, *results).wait()
        for index, sequence in enumerate(sequences):
            self._drafts[sequence] = _ModelDraft(requests[index].end, token_ids[index], probabilities[index])

    def propose(
        self, sequence: Sequence, state: ProposerState, max_draft_tokens: int, min_probability: float
    ) -> list[int]:
        fallback_token_ids = self._fallback.propose(sequence, state, max_draft_tokens, min_probability)
        draft = self._drafts.get(sequence)
        if draft and draft.position == sequence.num_tokens:
            cumulative = np.cumprod(draft.probabilities[:max_draft_tokens])
            cumulative = cumulative[cumulative >= min_probability]
            if cumulative.sum() > np.cumprod(state.draft_probabilities).sum():
                state.draft_probabilities = []
                return draft.token_ids[: len(cumulative)]
        return fallback_token_ids

    def record_step(self, batch: ScheduledBatch, output: ModelOutput) -> None:
        self._last_output, row = output, 0
        for sequence, request in zip(batch.sequences, batch.output.requests, strict=True):
            if request.draft_token_ids:
                self._row_offsets.append((sequence, row - request.start))
            row += request.end - request.start + len(request.draft_token_ids)

    def update(self, state: ProposerState, num_accepted: int) -> None:
        self._fallback.update(state, num_accepted)

    def _allocate_draft_slots(self, sequence: Sequence) -> bool:
        """Return whether `sequence` is decoding and now has KV slots for its drafts."""
        start, manager = sequence.num_computed_tokens, self._scheduler.kv_cache_manager
        is_decoding = 0 < start == len(sequence.token_ids) - 1 and sequence.num_remaining_tokens > self._depth
        return is_decoding and manager.allocate_slots(sequence.block_tables, start + self._depth)

    def _roll_back_rejected_drafts(self) -> None:
        """Restore each partial block's last hidden state, which a rejected draft may have overwritten."""
        rows, block_ids = [], []
        for sequence, row_offset in self._row_offsets:
            block_index, num_block_tokens = divmod(sequence.num_computed_tokens, sequence.block_size)
            if sequence.status is SequenceStatus.RUNNING and num_block_tokens:
                rows.append(row_offset + sequence.num_computed_tokens - 1)
                block_ids.append(sequence.block_tables.block_ids[0][block_index])
        if rows:
            assert self._last_output is not None
            self._executor.restore_hidden_states(self._last_output, rows, block_ids)
        self._last_output, self._row_offsets = None, []
