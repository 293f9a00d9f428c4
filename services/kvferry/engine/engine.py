"""The step loop. The same engine serves the prefill and decode roles.

With asynchronous scheduling, the forward pass of step N+1 is queued before the tokens of step N reach the
host, and reads them on the device. Its sampling is queued after they arrive, so penalties and grammar masks
are up to date, and are computed while that forward pass runs. A sequence whose mask misses the timeout keeps
its logits, and is sampled in a later step.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import torch
from msgspec import Struct

from kvferry.core.messages import SequenceOutput, WorkerStats
from kvferry.device.runtime import DeviceEvent
from kvferry.engine.output_processor import OutputProcessor, complete_deferred_output
from kvferry.engine.sampling_state import SamplingState
from kvferry.engine.stats import StepStatsCollector, update_moving_average
from kvferry.executor.executor import Executor
from kvferry.executor.penalties import PenaltyProcessor
from kvferry.executor.pooler import Pooler
from kvferry.executor.sampler import Sampler, SamplerOutput, SamplingRequest
from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.output import ScheduledRequest
from kvferry.scheduler.scheduler import ScheduledBatch, Scheduler
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.spec_decode.policy import DraftPolicy
from kvferry.spec_decode.proposer import Proposer
from kvferry.structured_output.grammar_state import GrammarState
from kvferry.structured_output.manager import StructuredOutputManager

_MIN_TIMED_PREFILL_TOKENS = 128  # A shorter step gives a poor estimate of the prefill throughput.
_MASK_TIMEOUT_S = 0.008  # The shortest timeout for masks. Long steps wait longer.
_POLL_INTERVAL_S = 0.001  # Used only while no sequence can run until a background grammar job ends.


class StepResult(Struct):
    """The results that became available at one point of a step."""

    outputs: list[SequenceOutput] = []
    # The requests and block leases that were admitted, and the prefill-only requests that were scheduled.
    updated_ids: list[str] = []
    # The sequences that left the scheduler at their device length limit. Their outputs have no finish reason.
    exceeded_device: list[Sequence] = []
    is_step_finished: bool = False  # A step has completed on the device, even if `outputs` is empty.


@dataclass(slots=True)
class _InFlightStep:
    scheduled: list[ScheduledRequest]
    sampled: list[SamplingRequest]
    sampler_output: SamplerOutput | DeviceEvent  # A `DeviceEvent` if nothing is sampled.
    num_tokens: int
    queued_at: float


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        structured_output_manager: StructuredOutputManager,
        proposer: Proposer,
        draft_policy: DraftPolicy,
        stats: WorkerStats,
        async_scheduling: bool,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.model_runner = runner = executor.model_runner
        self.structured_output_manager = structured_output_manager
        self.stats = stats
        self.stats_collector = StepStatsCollector(scheduler.block_pool, runner.layout.block_size)
        self._proposer = proposer
        self._draft_policy = draft_policy
        self._async_scheduling = async_scheduling
        self._penalty_processor = PenaltyProcessor()
        self._sampler = Sampler(runner.device, structured_output_manager, self._penalty_processor)
        self._output_processor = OutputProcessor(scheduler, structured_output_manager, proposer, stats)
        self._states: dict[Sequence, SamplingState] = {}  # Of the unfinished sequences that sample.
        self._late_logits: dict[Sequence, torch.Tensor] = {}  # Of the sequences that wait for a mask.
        self._deferred_outputs: dict[Sequence, SequenceOutput] = {}  # A grammar job is checking their tokens.
        self._in_flight: _InFlightStep | None = None
        self._last_finished_at = 0.0

    def create_sampling_state(
        self, sequence: Sequence, grammar_state: GrammarState | None = None
    ) -> SamplingState:
        """Return the initial state of `sequence`, and set its `max_reusable_tokens` if it has a pooler."""
        params, token_ids = sequence.sampling_params, sequence.token_ids
        assert params is not None
        output_start = len(token_ids) - sequence.num_resumed_tokens
        penalties = self._penalty_processor.create_penalties(params, token_ids[:output_start])
        if penalties:
            for token_id in token_ids[output_start:]:
                penalties.add_token(token_id)
        pooler = Pooler(params.readout, token_ids) if params.readout else None
        if pooler:
            sequence.max_reusable_tokens = pooler.num_skippable_tokens
        return SamplingState(grammar_state, penalties, pooler)

    def add_request(self, sequence: Sequence, state: SamplingState | None = None) -> None:
        """Queue `sequence`. If it samples, `state` defaults to one without a grammar."""
        if sequence.sampling_params is not None:
            self._states[sequence] = state or self.create_sampling_state(sequence)
        self.scheduler.add_request(sequence)

    def finish_request(self, sequence: Sequence) -> None:
        """Finish or abort `sequence`, and discard its sampling state. Repeated calls are allowed."""
        self.scheduler.finish_request(sequence)
        if (state := self._states.pop(sequence, None)) and state.grammar_state:
            self.structured_output_manager.cancel(state.grammar_state)
            self._deferred_outputs.pop(sequence, None)
            self._late_logits.pop(sequence, None)

    async def step(self) -> AsyncIterator[StepResult]:
        """Run one step, and yield each result as soon as it is available. An idle engine yields nothing.

        The previous step's tokens arrive in the middle of this one, and should not wait for its sampling.
        The caller must exhaust the iterator, and may add or finish requests whenever it is suspended.
        """
        # The next positions depend on the number of accepted draft tokens.
        if self._in_flight and any(request.draft_token_ids for request in self._in_flight.sampled):
            yield await self._finish_in_flight_step()
        if self._proposer.begin_step():
            if self._in_flight:
                yield await self._finish_in_flight_step()
            await self._proposer.prepare_drafts()
        batch, model_output = self.scheduler.schedule(), None
        queued_at = time.perf_counter()
        if batch.sequences:
            self._propose_drafts(batch)
            model_output = self.executor.execute_model(batch.output)
            self._proposer.record_step(batch, model_output)
        if updated_ids := batch.output.admitted_ids + batch.output.prefill_only_ids:
            yield StepResult(updated_ids=updated_ids)
        if self._in_flight:
            yield await self._finish_in_flight_step()
            if not batch.sequences:
                return
        self.structured_output_manager.poll_jobs()
        if not (batch.sequences or self._late_logits or self._deferred_outputs):
            return
        if self._deferred_outputs and (result := self._collect_deferred_outputs()).outputs:
            yield result
        step = self._sample(batch, model_output, queued_at)
        if not (step.scheduled or step.sampled):  # Every sequence is waiting for a grammar job.
            await asyncio.sleep(_POLL_INTERVAL_S)
            yield StepResult()
            return
        self._in_flight = step
        yield StepResult() if self._async_scheduling else await self._finish_in_flight_step()

    async def run_until_idle(self) -> list[SequenceOutput]:
        """Run steps until one yields nothing, and return all of their outputs."""
        outputs = []
        while results := [result async for result in self.step()]:
            outputs += [output for result in results for output in result.outputs]
        return outputs

    def propose_drafts_unbatched(
        self, sequence: Sequence, state: SamplingState, max_draft_tokens: int
    ) -> list[int]:
        """Return up to `max_draft_tokens` draft tokens for a sequence that runs outside `step`."""
        policy = self._draft_policy
        limit = min(policy.max_draft_tokens, max_draft_tokens, sequence.num_remaining_tokens - 1)
        if limit <= 0:
            return []
        return self._proposer.propose(sequence, state.proposer_state, limit, policy.min_probability)

    async def sample_unbatched(
        self,
        sequence: Sequence,
        state: SamplingState,
        start: int,
        draft_token_ids: list[int],
        model_output: ModelOutput,
    ) -> SequenceOutput:
        """Sample and append the next tokens of a sequence that runs outside `step`.

        `model_output` has rows for the tokens from position `start`, then for `draft_token_ids`.
        Draft tokens that the grammar rejects are removed from that list.
        """
        position, grammar_state = len(sequence.token_ids), state.grammar_state
        self._drop_invalid_drafts(state, draft_token_ids)
        request = SamplingRequest(sequence, position, draft_token_ids, state.penalties, grammar_state)
        row = position - start - 1
        logits = self.executor.compute_logits(model_output, list(range(row, row + 1 + len(draft_token_ids))))
        while (samples := self._sampler.sample(logits.clone, [request], _MASK_TIMEOUT_S)).late_logits:
            logits = samples.late_logits[sequence]
            draft_token_ids.clear()
            await self._wait_for_grammar(state)
        token_ids, logprobs = await samples.wait()
        sequence.pending_sample_index = 0
        output = self._output_processor.process_samples(request, state, token_ids, logprobs)
        if state.is_grammar_pending:
            await self._wait_for_grammar(state)
            complete_deferred_output(sequence, state, output)
        if output.finish:
            self.finish_request(sequence)
        return output

    async def _wait_for_grammar(self, state: SamplingState) -> None:
        while state.is_grammar_pending:
            await asyncio.sleep(_POLL_INTERVAL_S)
            self.structured_output_manager.poll_jobs()

    def _propose_drafts(self, batch: ScheduledBatch) -> None:
        policy, requests = self._draft_policy, batch.output.requests
        num_tokens = sum(request.end - request.start for request in requests)
        if (max_draft_tokens := policy.get_max_draft_tokens(num_tokens, len(requests))) <= 0:
            return
        min_probability = policy.get_min_probability(len(requests))
        proposals = []
        for sequence, request in zip(batch.sequences, requests, strict=True):
            limit = min(max_draft_tokens, sequence.num_remaining_tokens - 1)
            if limit > 0 and request.end == sequence.num_tokens:
                proposer_state = self._states[sequence].proposer_state
                drafts = self._proposer.propose(sequence, proposer_state, limit, min_probability)
                proposals.append((sequence, request, drafts))
        if policy.should_verify(sum(len(drafts) for _, _, drafts in proposals), len(requests)):
            for proposal in proposals:
                self.scheduler.add_draft_tokens(*proposal)

    def _drop_invalid_drafts(self, state: SamplingState, draft_token_ids: list[int]) -> None:
        if state.grammar_state:
            manager = self.structured_output_manager
            del draft_token_ids[manager.count_valid_drafts(state.grammar_state, draft_token_ids) :]

    def _sample(
        self, batch: ScheduledBatch, model_output: ModelOutput | None, queued_at: float
    ) -> _InFlightStep:
        """Queue the sampling of `batch`, and of the late sequences whose masks have become ready."""
        scheduled = batch.output.requests
        sampled, rows, num_tokens = self._select_rows(batch, model_output) if model_output else ([], [], 0)
        late_requests = self._select_late_requests(len(rows)) if self._late_logits else []
        sampled += late_requests
        if not sampled:
            return _InFlightStep(scheduled, [], DeviceEvent(self.model_runner.device), num_tokens, queued_at)

        def compute_logits() -> torch.Tensor:
            parts = [self.executor.compute_logits(model_output, rows)] if model_output and rows else []
            parts += [self._late_logits.pop(request.sequence) for request in late_requests]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        # With overlap, this is about the previous step's duration, and the wait overlaps the forward pass.
        step_s = time.perf_counter() - queued_at
        mask_timeout_s = max(_MASK_TIMEOUT_S, step_s if self._async_scheduling else step_s / 2)
        samples = self._sampler.sample(compute_logits, sampled, mask_timeout_s)
        self.executor.store_sampled_tokens(samples.token_ids)
        if samples.late_logits:
            # The scheduler skips a sequence that has all its tokens computed and none pending.
            for sequence in samples.late_logits:
                sequence.pending_sample_index = None
            sampled = [request for request in sampled if request.sequence not in samples.late_logits]
            self._late_logits |= samples.late_logits
        return _InFlightStep(scheduled, sampled, samples, num_tokens, queued_at)

    def _select_rows(
        self, batch: ScheduledBatch, model_output: ModelOutput
    ) -> tuple[list[SamplingRequest], list[int], int]:
        """Run the poolers. Return the requests to sample, their rows, and the step's number of tokens."""
        sampled: list[SamplingRequest] = []
        rows: list[int] = []
        num_tokens = 0
        for sequence, request in zip(batch.sequences, batch.output.requests, strict=True):
            first_row, end, drafts = num_tokens, request.end, request.draft_token_ids
            last_row = first_row + end - request.start - 1
            num_tokens = last_row + 1 + len(drafts)
            if (state := self._states.get(sequence)) is None:  # It is prefill-only, or has finished.
                continue
            if state.pooler:
                state.pooler.process_chunk(self.executor, model_output, first_row, request.start, end)
                sequence.max_reusable_tokens = state.pooler.num_skippable_tokens
            if state.grammar_state:  # It may have been preempted and admitted again since it was late.
                self._late_logits.pop(sequence, None)
            # It may have received forced tokens since it was scheduled.
            if sequence.status is SequenceStatus.RUNNING and end == len(sequence.token_ids):
                if drafts:
                    self._drop_invalid_drafts(state, drafts)
                sequence.pending_sample_index = len(rows)
                rows += range(last_row, last_row + 1 + len(drafts))
                sampled.append(SamplingRequest(sequence, end, drafts, state.penalties, state.grammar_state))
        return sampled, rows, num_tokens

    def _select_late_requests(self, first_row: int) -> list[SamplingRequest]:
        """Return requests for the late sequences whose masks are ready, with samples from `first_row`."""
        requests: list[SamplingRequest] = []
        for sequence in list(self._late_logits):
            state, row, position = self._states[sequence], first_row + len(requests), len(sequence.token_ids)
            if sequence.status is not SequenceStatus.RUNNING:  # After a preemption, logits are recomputed.
                del self._late_logits[sequence]
            elif (
                sequence.num_computed_tokens == position
                and not state.is_grammar_pending
                and row < self.scheduler.config.max_num_batched_tokens  # The runner stores no more samples.
            ):
                sequence.pending_sample_index = row
                requests.append(SamplingRequest(sequence, position, [], state.penalties, state.grammar_state))
        return requests

    async def _finish_in_flight_step(self) -> StepResult:
        step, self._in_flight = self._in_flight, None
        assert step is not None
        result = StepResult(is_step_finished=True)
        if isinstance(step.sampler_output, DeviceEvent):
            await step.sampler_output.wait()
        else:
            token_ids, logprobs = await step.sampler_output.wait()
            for request in step.sampled:
                sequence = request.sequence
                if (state := self._states.get(sequence)) is None:  # It has finished.
                    continue
                output = self._output_processor.process_samples(request, state, token_ids, logprobs)
                if state.grammar_state and state.grammar_state.is_pending:
                    self._deferred_outputs[sequence] = output
                else:
                    result.outputs.append(output)
                    if output.finish:
                        self._finish_with_output(sequence, output, result)
        self._record_step_stats(step, result.outputs)
        return result

    def _collect_deferred_outputs(self) -> StepResult:
        """Return the deferred outputs whose grammar jobs have finished."""
        result = StepResult()
        for sequence in list(self._deferred_outputs):
            if not (state := self._states[sequence]).is_grammar_pending:
                output = self._deferred_outputs.pop(sequence)
                complete_deferred_output(sequence, state, output)
                result.outputs.append(output)
                if output.finish:
                    self._finish_with_output(sequence, output, result)
        return result

    def _finish_with_output(self, sequence: Sequence, output: SequenceOutput, result: StepResult) -> None:
        self.finish_request(sequence)
        if output.finish == "length" and sequence.exceeds_device:
            output.finish = None
            result.exceeded_device.append(sequence)

    def _record_step_stats(self, step: _InFlightStep, outputs: list[SequenceOutput]) -> None:
        now = time.perf_counter()
        seconds = now - max(step.queued_at, self._last_finished_at)
        self.stats_collector.record_inter_token_latency(outputs, now - self._last_finished_at)
        self._last_finished_at = now
        if not step.scheduled:
            return
        self.stats_collector.record_step(step.scheduled, step.num_tokens, seconds)
        stats = self.stats
        stats.steps += 1
        if step.num_tokens - len(step.scheduled) >= _MIN_TIMED_PREFILL_TOKENS:
            throughput = step.num_tokens / seconds
            stats.prefill_tokens_per_s = update_moving_average(stats.prefill_tokens_per_s, throughput)
        elif step.num_tokens == len(step.scheduled):
            stats.decode_step_s = update_moving_average(stats.decode_step_s, seconds)
