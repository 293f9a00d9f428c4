"""Appends sampled tokens to their sequences, verifies draft tokens and detects finished sequences."""

from kvferry.core.messages import SequenceOutput, TokenLogprobs, WorkerStats
from kvferry.engine.sampling_state import SamplingState
from kvferry.executor.sampler import SamplingRequest
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.sequence import UNLIMITED, Sequence
from kvferry.spec_decode.proposer import Proposer
from kvferry.structured_output.manager import StructuredOutputManager, read_clocks


class OutputProcessor:
    """Builds `SequenceOutput`s. The caller finishes a sequence whose output has a finish reason."""

    def __init__(
        self,
        scheduler: Scheduler,
        structured_output_manager: StructuredOutputManager,
        proposer: Proposer,
        stats: WorkerStats,
    ) -> None:
        self._scheduler = scheduler
        self._structured_output_manager = structured_output_manager
        self._proposer = proposer
        self._stats = stats

    def process_samples(
        self,
        request: SamplingRequest,
        state: SamplingState,
        token_ids: list[int],
        logprobs: dict[int, TokenLogprobs],
    ) -> SequenceOutput:
        """Process the rows of `token_ids` and `logprobs` that start at the sequence's `pending_sample_index`.

        If `state.is_grammar_pending` afterwards, the output is incomplete until `complete_deferred_output`.
        """
        sequence, grammar_state = request.sequence, state.grammar_state
        manager = self._structured_output_manager
        row, sequence.pending_sample_index = sequence.pending_sample_index, None
        assert row is not None
        output = SequenceOutput(sequence.request_id, [])
        if grammar_state is None:
            num_accepted = _append_samples(request, state, token_ids, row, output)
        elif manager.can_run_inline(grammar_state):
            started = read_clocks()
            num_accepted = _append_samples(request, state, token_ids, row, output)
            for token_id in () if output.finish or row in logprobs else grammar_state.get_forced_tokens():
                if not output.finish:
                    _append_and_check(sequence, state, token_id, output)
            output.interventions = grammar_state.take_interventions() or None
            manager.charge_loop_time(grammar_state.tenant, started)
        else:
            num_accepted = 0
            _append_token(sequence, state, token_ids[row], output)
            manager.defer(grammar_state, token_ids[row], needs_mask=sequence.num_remaining_tokens > 0)
        if request.draft_token_ids:
            self._scheduler.accept_draft_tokens(sequence, num_accepted)
            self._proposer.update(state.proposer_state, num_accepted)
            self._stats.drafted_tokens += len(request.draft_token_ids)
            self._stats.accepted_tokens += num_accepted
        if row in logprobs:
            output.logprobs = [logprobs[row + offset] for offset in range(num_accepted + 1)]
        if state.pooler:
            state.pooler.write_output(output)
            state.pooler, sequence.max_reusable_tokens = None, UNLIMITED
        if report := sequence.prefill_report:
            report.local_tokens = sequence.num_prompt_tokens - report.cached_tokens - report.remote_tokens
            output.prefill, sequence.prefill_report = report, None
        if (request.position + 1) % sequence.block_size == 0 or len(output.token_ids) > 1:
            self._scheduler.cache_full_blocks(sequence)
        return output


def complete_deferred_output(sequence: Sequence, state: SamplingState, output: SequenceOutput) -> None:
    """Add the results of the background job that advanced the grammar by the token of `output`."""
    assert state.grammar_state is not None
    output.interventions = state.grammar_state.take_interventions() or None
    if not output.finish:
        _set_finish_reason(sequence, state, output)


def _append_samples(
    request: SamplingRequest, state: SamplingState, token_ids: list[int], row: int, output: SequenceOutput
) -> int:
    """Append the sample in `row`, and one more for each accepted draft. Return the number of those drafts."""
    sequence, num_accepted = request.sequence, 0
    _append_and_check(sequence, state, token_ids[row], output)
    for draft_token_id in request.draft_token_ids:
        if output.finish or draft_token_id != token_ids[row + num_accepted]:
            break
        num_accepted += 1
        _append_and_check(sequence, state, token_ids[row + num_accepted], output)
    return num_accepted


def _append_and_check(
    sequence: Sequence, state: SamplingState, token_id: int, output: SequenceOutput
) -> None:
    _append_token(sequence, state, token_id, output)
    if state.grammar_state:
        state.grammar_state.accept_token(token_id)
    _set_finish_reason(sequence, state, output)


def _append_token(sequence: Sequence, state: SamplingState, token_id: int, output: SequenceOutput) -> None:
    sequence.token_ids.append(token_id)
    output.token_ids.append(token_id)
    if state.penalties:
        state.penalties.add_token(token_id)


def _set_finish_reason(sequence: Sequence, state: SamplingState, output: SequenceOutput) -> None:
    """Check the stop conditions. `state.grammar_state`, if set, must have accepted the last token."""
    assert sequence.sampling_params is not None
    grammar_state = state.grammar_state
    # Check for an error first, because a failed grammar's mask allows only the EOS token.
    if grammar_state and grammar_state.error:
        output.finish, output.error, output.is_grammar_error = "error", grammar_state.error, True
    elif sequence.token_ids[-1] in sequence.sampling_params.stop_token_ids or (
        grammar_state and grammar_state.is_finished
    ):
        output.finish = "stop"
    elif sequence.num_remaining_tokens <= 0:
        output.finish = "length"
