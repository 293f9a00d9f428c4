"""The state that a router needs to migrate a sequence to another worker, or to decide not to.

A sequence whose worker fails twice without progress in between is quarantined. Workers run quarantined
sequences one at a time, so further crashes identify one request and clear the rest of its batch.
"""

import asyncio
from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvferry.core.messages import (
    DEFAULT_TENANT,
    QUARANTINE_TOKENS,
    GenerateRequest,
    SamplingParams,
    SequenceOutput,
)
from kvferry.core.segments import SegmentPlan
from kvferry.core.trace import Migration, RequestTrace, now_us
from kvferry.router.placement import Placement, WorkerState

_QUARANTINE_FAILURE_COUNT = 2
_MAX_ISOLATED_FAILURES = 2  # A single failure may be a coincidence.
_MAX_MIGRATIONS = 16


@dataclass(slots=True, eq=False)
class RequestState:
    trace: RequestTrace
    tokens: "array[int]"  # The prompt, followed by the output so far.
    root_hash: bytes
    params: SamplingParams
    priority: int
    tenant: str = DEFAULT_TENANT
    segments: SegmentPlan | None = None
    block_hashes: list[bytes] = field(default_factory=list)
    placement: Placement | None = None  # None while no decode worker is running.
    restart_timer: asyncio.TimerHandle | None = None  # Fails the request if no decode worker restarts.
    decode_worker: WorkerState | None = None  # The most recent one.
    is_prefilling: bool = False
    is_isolated: bool = False
    _num_tokens_at_resume: int = 0  # Output tokens at the start of the current attempt.
    _num_worker_failures: int = 0  # Since the sequence last made progress.
    _num_isolated_failures: int = 0

    @property
    def attempt_id(self) -> str:
        """A distinct id for each attempt, as workers may still be cleaning up the previous one."""
        attempt = len(self.trace.migrations)
        return f"{self.trace.request_id}#{attempt}" if attempt else self.trace.request_id

    @property
    def is_quarantined(self) -> bool:
        return self._num_worker_failures >= _QUARANTINE_FAILURE_COUNT

    @property
    def needs_prompt_outputs(self) -> bool:
        """Whether `params.readout` needs the decode worker to compute more than the last prompt token."""
        readout, length = self.params.readout, len(self.tokens)
        return readout is not None and readout.get_output_positions(length).start < length - 1

    def start_attempt(self, placement: Placement) -> GenerateRequest:
        """Start an attempt on `placement`, and return the message for its decode worker."""
        trace, decoder, prefiller = self.trace, placement.decode_worker.info, placement.prefill_worker
        self.placement, self.decode_worker, self.is_prefilling = placement, placement.decode_worker, True
        self._num_tokens_at_resume = num_generated = trace.output_tokens
        if trace.migrations:
            trace.migrations[-1].destination_worker = decoder.id
        if not num_generated:
            trace.decode_worker, trace.prefill_worker = decoder.id, prefiller.info.id if prefiller else None
        params, max_new_tokens = self.params, max(decoder.max_model_len - len(self.tokens), 1)
        if num_generated or params.max_tokens > max_new_tokens:  # A restarted worker may have less KV memory.
            params = replace(params, max_tokens=min(params.max_tokens - num_generated, max_new_tokens))
        return GenerateRequest(
            request_id=self.attempt_id,
            tokens=self.tokens.tobytes(),
            root=self.root_hash,
            hashes=b"".join(self.block_hashes),
            params=params,
            tenant=self.tenant,
            priority=self.priority,
            prefill=prefiller.info if prefiller else None,
            peer=placement.peer_worker.info if placement.peer_worker else None,
            num_output_tokens=num_generated,
            suspect=self.is_quarantined,
            segments=self.segments,
        )

    def record_output(self, output: SequenceOutput) -> None:
        """Record `output`. Only the first prefill report, the original prompt's, is left on it."""
        trace = self.trace
        self.tokens.extend(output.token_ids)
        trace.output_tokens += len(output.token_ids)
        if output.interventions:
            trace.interventions += output.interventions
        if output.transfers and (target_report := output.prefill or trace.prefill):
            target_report.transfers += output.transfers
        if output.readings:  # A migration need not compute the prompt outputs again.
            self.params = replace(self.params, readout=None)
        if (report := output.prefill) is None:
            return
        if trace.migrations:
            for transfer in report.transfers:
                transfer.request_id = trace.request_id
            trace.migrations[-1].resumed_us = now_us()
            trace.migrations[-1].computed_tokens = report.remote_tokens + report.local_tokens
        if trace.prefill is None:
            trace.prefill = report
        else:
            trace.prefill.transfers += report.transfers
            output.prefill = None

    def record_worker_failure(self) -> str | None:
        """Record a migration, and return an error message if the request must not be retried."""
        assert self.placement is not None
        trace, worker = self.trace, self.placement.decode_worker.info
        if trace.output_tokens - self._num_tokens_at_resume >= QUARANTINE_TOKENS:
            self._num_worker_failures = self._num_isolated_failures = 0
        elif self.is_isolated:
            self._num_isolated_failures += 1
        self._num_worker_failures += 1
        self.is_isolated = False
        trace.migrations.append(
            Migration(
                request_id=trace.request_id,
                source_worker=worker.id,
                source_epoch=worker.epoch,
                output_tokens=trace.output_tokens,
                lost_us=now_us(),
            )
        )
        if self._num_isolated_failures >= _MAX_ISOLATED_FAILURES or len(trace.migrations) >= _MAX_MIGRATIONS:
            return f"This request was given up: {len(trace.migrations)} workers stopped while running it."
        return None
