"""Samples a step's tokens from its logits, on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from msgspec import Struct

from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import SamplingParams, TokenLogprobs
from kvferry.device.runtime import DeviceEvent, copy_to_device, to_pinned_tensor
from kvferry.executor.penalties import PenaltyProcessor, PenaltyState
from kvferry.scheduler.sequence import Sequence
from kvferry.structured_output.grammar_state import GrammarState
from kvferry.structured_output.manager import StructuredOutputManager
from kvferry_kernels.sampling import ops as sampling

_MIN_TEMPERATURE = 1e-5  # A lower temperature means greedy sampling.


class SamplingRequest(Struct):
    """One sequence's rows of logits: one for the token at `position`, and one after each draft token."""

    sequence: Sequence
    position: int
    draft_token_ids: list[int]
    penalties: PenaltyState | None
    grammar_state: GrammarState | None


class _ConstrainedRequest(NamedTuple):
    request: SamplingRequest
    grammar_state: GrammarState
    rows: range


@dataclass
class SamplerOutput:
    token_ids: torch.Tensor  # One for each row of logits.
    # The unmodified logits, [1, vocab_size], of each sequence whose mask was late. Its samples are invalid.
    late_logits: dict[Sequence, torch.Tensor]
    _num_top_logprobs: dict[int, int]  # By row, for the rows that report logprobs.
    _event: DeviceEvent

    async def wait(self) -> tuple[list[int], dict[int, TokenLogprobs]]:
        """Return the token ids, and the logprobs by row, once they have reached the host."""
        token_ids, *columns = await self._event.wait()
        logprobs = {
            row: TokenLogprobs(logprob, list(zip(top_ids[:count], top_values[:count], strict=True)))
            for (row, count), logprob, top_values, top_ids in zip(
                self._num_top_logprobs.items(), *columns, strict=True
            )
        }
        return token_ids, logprobs


class Sampler:
    def __init__(
        self,
        device: torch.device,
        structured_output_manager: StructuredOutputManager,
        penalty_processor: PenaltyProcessor,
    ) -> None:
        self._device = device
        self._structured_output_manager = structured_output_manager
        self._penalty_processor = penalty_processor

    def sample(
        self,
        compute_logits: Callable[[], torch.Tensor],
        requests: list[SamplingRequest],
        mask_timeout_s: float,
    ) -> SamplerOutput:
        """Queue `compute_logits` and the sampling. Each token before a request's `position` must be known.

        Grammar masks are computed meanwhile, and get `mask_timeout_s` more: see `SamplerOutput.late_logits`.
        """
        device = self._device
        row_params: list[SamplingParams] = []
        positions: list[int] = []
        penalties: dict[int, PenaltyState] = {}
        constrained: list[_ConstrainedRequest] = []
        for request in requests:
            params, first_row = request.sequence.sampling_params, len(row_params)
            assert params is not None
            num_rows = 1 + len(request.draft_token_ids)
            row_params += [params] * num_rows
            positions += range(request.position, request.position + num_rows)
            if request.penalties:
                penalties[first_row] = request.penalties
                for row, draft_token_id in enumerate(request.draft_token_ids, first_row):
                    penalties[row + 1] = penalties[row].copy_with_token(draft_token_id)
            if request.grammar_state:
                rows = range(first_row, first_row + num_rows)
                constrained.append(_ConstrainedRequest(request, request.grammar_state, rows))

        if constrained and len({request.sequence.tenant for request in requests}) == 1:
            # No other tenant is waiting, and sampling a large batch twice would cost throughput.
            batch_s = self._structured_output_manager.estimate_batch_time(len(constrained))
            mask_timeout_s = max(mask_timeout_s, batch_s)
        with self._fill_masks(constrained, mask_timeout_s) if constrained else nullcontext() as masks:
            logits = model_logits = compute_logits()
            num_top_logprobs = {
                row: params.logprobs for row, params in enumerate(row_params) if params.logprobs is not None
            }
            if num_top_logprobs:
                logprob_rows = copy_to_device(np.array(list(num_top_logprobs)), device)
                logprobs = logits[logprob_rows].log_softmax(1, dtype=torch.float32)
            if penalties:
                logits = logits.to(torch.float32, copy=bool(constrained))
                self._penalty_processor.apply_penalties(logits, penalties)
            host_settings = build_sampling_settings(row_params)
            is_truncated = ((host_settings[:, 1:] != (0, 1, 0)).any(1) & (host_settings[:, 0] > 0)).any()
            settings = copy_to_device(host_settings, device)
            seeds = [params.seed for params in row_params]
            noise_keys = copy_to_device(compute_noise_keys(seeds, positions), device)
        late_logits = {
            request.sequence: model_logits[rows.start : rows.start + 1].clone()
            for request, grammar_state, rows in constrained
            if grammar_state.is_pending
        }
        if masks is not None and len(late_logits) < len(constrained):
            masked_rows = np.array([row for each in constrained for row in each.rows], np.int32)
            if late_logits:
                is_ready = np.array(
                    [not each.grammar_state.is_pending for each in constrained for _ in each.rows]
                )
                masks, masked_rows = to_pinned_tensor(masks.numpy()[is_ready], device), masked_rows[is_ready]
            sampling.apply_token_bitmask(
                logits, copy_to_device(masked_rows, device), masks.to(device, non_blocking=True)
            )
        thresholds = sampling.compute_logit_thresholds(logits, settings) if is_truncated else None
        token_ids = sampling.sample_tokens(logits, settings, noise_keys, thresholds)
        if not num_top_logprobs:
            return SamplerOutput(token_ids, late_logits, {}, DeviceEvent(device, token_ids))
        sampled_logprobs = logprobs.gather(1, token_ids[logprob_rows, None].long())[:, 0]
        event = DeviceEvent(
            device, token_ids, sampled_logprobs, *logprobs.topk(max(num_top_logprobs.values()))
        )
        return SamplerOutput(token_ids, late_logits, num_top_logprobs, event)

    @contextmanager
    def _fill_masks(self, constrained: list[_ConstrainedRequest], timeout_s: float) -> Iterator[torch.Tensor]:
        """Yield masks in host memory. On exit they are ready, except those of pending grammar states."""
        manager = self._structured_output_manager
        shape = sum(len(each.rows) for each in constrained), ceil_div(manager.vocab_size, 32)
        masks = torch.empty(shape, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        drafts = [(each.grammar_state, each.request.draft_token_ids[:]) for each in constrained]
        with manager.fill_masks_in_background(drafts, masks.numpy(), timeout_s):
            yield masks


def warm_up_sampling_kernels(logits: torch.Tensor) -> None:
    """Compile every kernel that `Sampler.sample` can launch for logits of this dtype and vocabulary size."""
    zeros = logits.new_zeros(1, ceil_div(logits.shape[1], 32), dtype=torch.int32)
    settings = logits.new_zeros(1, 4, dtype=torch.float32)
    for row in logits[:1], logits[:1].float():
        sampling.apply_token_bitmask(row, zeros[:, 0], zeros)
        for thresholds in None, sampling.compute_logit_thresholds(row, settings):
            sampling.sample_tokens(row, settings, zeros, thresholds)


def build_sampling_settings(row_params: list[SamplingParams]) -> npt.NDArray[np.float32]:
    settings = np.array([(p.temperature, p.top_k, p.top_p, p.min_p) for p in row_params], np.float32)
    settings[settings[:, 0] < _MIN_TEMPERATURE, 0] = 0
    return settings


def compute_noise_keys(seeds: list[int], positions: list[int]) -> npt.NDArray[np.int32]:
    """Return a 64-bit hash of each (seed, position), as a pair of int32."""
    keys = _splitmix64(_splitmix64(np.array(seeds, np.uint64)) + np.array(positions, np.uint64))
    return keys.view(np.int32).reshape(-1, 2)


def _splitmix64(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Apply the SplitMix64 finalizer."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
