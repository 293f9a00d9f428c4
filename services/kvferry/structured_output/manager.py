"""Compiles a worker's grammars and computes their masks, so that a slow grammar delays no step.

Normally a step advances its grammar states on the event loop, and computes each tenant's masks as one batch.
A state is *pending*, and its sequence is not sampled, while a background job works on it. That happens if:

- its batch missed the step's timeout, and is still running;
- it is *isolated*, because it or its batch was slow, and runs in jobs separate from other grammars;
- its tenant has exhausted its time budget on the event loop, where llguidance also holds the GIL.

Matchers of one compilation share a lock. A compilation therefore has at most one job at a time, during which
the event loop calls none of its matchers. This module does not import torch.
"""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)
from numpy.typing import NDArray

from kvferry.core.constraint import OutputConstraint
from kvferry.core.fair_executor import FairExecutor
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import DEFAULT_TENANT
from kvferry.structured_output.grammar_state import GrammarState
from kvferry.structured_output.matcher import GrammarCompiler

_SLOW_TOKEN_S = 0.01  # A state stays isolated while a token and its mask exceed this CPU time.
_ORDINARY_MASK_S = 0.002  # The maximum CPU time of one mask of a typical grammar.
_SLOW_BATCH_S = 0.05  # A batch that exceeds both this and `estimate_batch_time` is isolated.
# A token bucket limits each tenant's matcher calls on the event loop. It is refilled by a share of the
# elapsed time, and by an allowance for each call, which exceeds what ordinary grammars take on average.
_ACCEPT_ALLOWANCE_S = 1e-4  # To advance by a step's tokens, and by those that are then forced.
_CALL_ALLOWANCE_S = 2e-5  # For any other call.
_LOOP_TIME_FRACTION = 0.1
_LOOP_TIME_BURST_S = 0.02


class _MaskRows(NamedTuple):
    """A grammar state's `1 + len(drafts)` rows in a step's masks, beginning at row `start`."""

    grammar_state: GrammarState
    matcher: LLMatcher
    start: int
    drafts: list[int]


@dataclass(slots=True)
class _MaskTask:
    """Background work for one grammar state."""

    grammar_state: GrammarState
    token: int | None = None  # If set, the state accepts this token first.
    needs_mask: bool = True
    is_cancelled: bool = False


class _ThreadState(threading.local):
    executor: LLExecutor | None = None  # Each batch thread has its own, so that batches share no threads.


class StructuredOutputManager:
    """Creates grammar states and computes their masks. Only `create_state` is thread-safe."""

    def __init__(self, model_directory: str | Path, vocab_size: int) -> None:
        self._model_directory = Path(model_directory)
        self.vocab_size = vocab_size
        self._lock = threading.Lock()
        self._compiler: GrammarCompiler | None = None
        cpu_count = len(os.sched_getaffinity(0))
        self._batch_thread_count = min(max(cpu_count * 4 // 5, 1), 32)  # llguidance's default
        thread_count = min(max(cpu_count // 4, 1), 4)
        self._compile_threads = FairExecutor(max(thread_count, 2), "grammar-compile")
        self._batch_threads = FairExecutor(2, "mask-batch")
        self._task_threads = FairExecutor(thread_count, "mask-task")
        self._slow_task_threads = FairExecutor(thread_count, "mask-slow-task")
        self._thread_state = _ThreadState()
        self._jobs: dict[Future[None], list[GrammarState]] = {}
        self._busy_lock_ids: set[int] = set()
        self._tasks: dict[GrammarState, _MaskTask] = {}  # Queued or running.
        self._queued_tasks: dict[int, list[_MaskTask]] = {}  # By lock id.
        self._overdrawn_until: dict[str, float] = {}  # When each tenant's token bucket is no longer negative.

    def warm_up(self) -> None:
        """Load the grammar compiler, so that the first constrained request does not wait for it."""
        self._load_compiler()

    def create_state(
        self,
        constraint: OutputConstraint,
        stop_token_ids: Sequence[int],
        root_hash: bytes,
        output: Sequence[int] = (),
        tenant: str = DEFAULT_TENANT,
    ) -> GrammarState:
        """Raise `GrammarError` if the grammar does not compile. This method is thread-safe.

        `output` has the tokens that another worker generated. Their interventions were already reported.
        """
        compiler, matcher = self._load_compiler(), None
        if constraint.grammar is not None:
            matcher = compiler.create_matcher(constraint.grammar, root_hash, is_private=bool(output))
        grammar_state = GrammarState(constraint, matcher, compiler.tokenizer, stop_token_ids, tenant)
        for token in output:
            grammar_state.accept_token(token, release_gil=True)
        if output:
            grammar_state.take_interventions()
        return grammar_state

    async def create_state_async(
        self,
        constraint: OutputConstraint,
        stop_token_ids: Sequence[int],
        root_hash: bytes,
        output: Sequence[int],
        tenant: str,
    ) -> GrammarState:
        job = partial(self.create_state, constraint, stop_token_ids, root_hash, output, tenant)
        return await asyncio.wrap_future(self._compile_threads.submit_for(tenant, job))

    def estimate_batch_time(self, row_count: int) -> float:
        """Return an upper bound in seconds for computing `row_count` masks of typical grammars."""
        return _ORDINARY_MASK_S * row_count / self._batch_thread_count

    def can_run_inline(self, grammar_state: GrammarState) -> bool:
        """Return whether the event loop may call `grammar_state` now. Pass calls to `charge_loop_time`."""
        if grammar_state.matcher is None:
            return True
        return not (
            grammar_state.is_pending
            or grammar_state.is_isolated
            or grammar_state.matcher.lock_id in self._busy_lock_ids
            or self._overdrawn_until.get(grammar_state.tenant, 0) > time.perf_counter()
        )

    def charge_loop_time(
        self, tenant: str, started: tuple[float, float], allowance_s: float = _ACCEPT_ALLOWANCE_S
    ) -> None:
        """Charge `tenant` for the time since `started`, a result of `read_clocks`."""
        cost_s = _measure_cpu_time(started) - allowance_s
        full_bucket_time = started[0] - _LOOP_TIME_BURST_S / _LOOP_TIME_FRACTION
        overdrawn_until = max(self._overdrawn_until.get(tenant, 0), full_bucket_time)
        self._overdrawn_until[tenant] = overdrawn_until + cost_s / _LOOP_TIME_FRACTION

    def count_valid_drafts(self, grammar_state: GrammarState, drafts: list[int]) -> int:
        if grammar_state.next_mask is not None or not self.can_run_inline(grammar_state):
            return 0
        started = read_clocks()
        num_valid_drafts = grammar_state.count_valid_drafts(drafts)
        self.charge_loop_time(grammar_state.tenant, started, _CALL_ALLOWANCE_S)
        return num_valid_drafts

    def defer(self, grammar_state: GrammarState, token: int | None = None, needs_mask: bool = True) -> None:
        """Make `grammar_state` pending until a background job has accepted `token` and computed its mask."""
        assert grammar_state.matcher is not None and not grammar_state.is_pending
        grammar_state.is_pending = True
        task = self._tasks[grammar_state] = _MaskTask(grammar_state, token, needs_mask)
        self._queued_tasks.setdefault(grammar_state.matcher.lock_id, []).append(task)

    def cancel(self, grammar_state: GrammarState) -> None:
        """Skip the background task of a finished sequence's `grammar_state`, unless it has started."""
        if task := self._tasks.get(grammar_state):
            task.is_cancelled = True

    def poll_jobs(self) -> None:
        """Release the grammar states of finished jobs, and start the queued jobs whose lock is free."""
        for future in [future for future in self._jobs if future.done()]:
            future.result()
            for grammar_state in self._jobs.pop(future):
                grammar_state.is_pending = False
                self._tasks.pop(grammar_state, None)
                self._busy_lock_ids.discard(_get_lock_id(grammar_state))
        for lock_id in [lock_id for lock_id in self._queued_tasks if lock_id not in self._busy_lock_ids]:
            tasks = self._queued_tasks.pop(lock_id)
            threads = (
                self._slow_task_threads
                if any(task.grammar_state.is_slow for task in tasks)
                else self._task_threads
            )
            future = threads.submit_for(tasks[0].grammar_state.tenant, partial(self._run_tasks, tasks))
            self._track_job(future, [task.grammar_state for task in tasks])

    @contextmanager
    def fill_masks_in_background(
        self,
        rows: Sequence[tuple[GrammarState, list[int]]],
        out: NDArray[np.int32],
        timeout_s: float | None = None,
    ) -> Iterator[None]:
        """Write `1 + len(drafts)` bitmask rows to `out` for each state in `rows`. The drafts must be valid.

        Other threads compute the masks while the `with` body runs, which must not use these states. The exit
        waits up to `timeout_s`. Rows of a state that is then pending are invalid, and may still be written.
        """
        batches: defaultdict[str, list[tuple[GrammarState, int, list[int]]]] = defaultdict(list)
        start = 0
        for grammar_state, drafts in rows:
            if grammar_state.is_pending:
                pass
            elif grammar_state.matcher is None:
                out[start : start + 1 + len(drafts)] = -1
            elif grammar_state.next_mask is not None and not drafts:
                out[start] = grammar_state.next_mask
            elif grammar_state.is_isolated or grammar_state.matcher.lock_id in self._busy_lock_ids:
                self.defer(grammar_state)
            else:
                batches[grammar_state.tenant].append((grammar_state, start, drafts))
            start += 1 + len(drafts)
        futures = {self._submit_batch(batch, out, timeout_s is not None): batch for batch in batches.values()}
        try:
            yield
        finally:
            done, timed_out = wait(futures, timeout_s)
        for future in done:
            future.result()
        for future in timed_out:
            self._track_job(future, [grammar_state for grammar_state, _, _ in futures[future]])
            for grammar_state, start, _ in futures[future]:
                grammar_state.next_mask = out[start]

    def _track_job(self, future: Future[None], grammar_states: list[GrammarState]) -> None:
        self._jobs[future] = grammar_states
        for grammar_state in grammar_states:
            grammar_state.is_pending = True
            self._busy_lock_ids.add(_get_lock_id(grammar_state))

    def _submit_batch(
        self, batch: list[tuple[GrammarState, int, list[int]]], out: NDArray[np.int32], may_isolate: bool
    ) -> Future[None]:
        """`batch` has one tenant's grammar states, each with its first row in `out` and its drafts."""
        tenant, started, rows = batch[0][0].tenant, read_clocks(), []
        for grammar_state, start, drafts in batch:
            assert grammar_state.matcher is not None
            matcher = (
                grammar_state.matcher.get_draft_matcher()
                if drafts
                else grammar_state.matcher.get_mask_matcher()
            )
            rows.append(_MaskRows(grammar_state, matcher, start, drafts))
        self.charge_loop_time(tenant, started, _CALL_ALLOWANCE_S * len(batch))
        # Each thread takes a contiguous part of the list, so matchers that share a lock must be adjacent.
        rows.sort(key=lambda entry: _get_lock_id(entry.grammar_state))
        slow_threshold_s = max(_SLOW_BATCH_S, self.estimate_batch_time(len(rows))) if may_isolate else np.inf
        return self._batch_threads.submit_for(tenant, partial(self._fill_batch, rows, out, slow_threshold_s))

    def _fill_batch(self, rows: list[_MaskRows], out: NDArray[np.int32], slow_threshold_s: float) -> None:
        executor = self._thread_state.executor = self._thread_state.executor or LLExecutor()
        started_s, word_count = time.perf_counter(), self._count_mask_words()
        # The tokenizer's vocabulary may be larger than the model's.
        masks = out if out.shape[1] == word_count else np.zeros((len(out), word_count), np.int32)
        if draft_rows := [(matcher, start, drafts) for _, matcher, start, drafts in rows if drafts]:
            fill_next_token_bitmask_par_with_draft_tokens(executor, draft_rows, masks)
        # A matcher that was rolled back computes its mask again: see `GrammarMatcher.get_draft_matcher`.
        if single_rows := [
            (matcher, start)
            for grammar_state, matcher, start, drafts in rows
            if not drafts or (grammar_state.matcher and matcher is grammar_state.matcher.state)
        ]:
            fill_next_token_bitmask_par(executor, single_rows, masks)
        is_slow = time.perf_counter() - started_s > slow_threshold_s
        for grammar_state, matcher, start, drafts in rows:
            span = slice(start, start + 1 + len(drafts))
            grammar_state.is_isolated = is_slow
            grammar_state.apply_mask_overrides(matcher, masks[span])
            if masks is not out:
                out[span] = masks[span, : out.shape[1]]

    def _run_tasks(self, tasks: list[_MaskTask]) -> None:
        for task in tasks:
            grammar_state, started = task.grammar_state, read_clocks()
            assert grammar_state.matcher is not None
            if task.is_cancelled:
                continue
            if task.token is not None:
                grammar_state.accept_token(task.token, release_gil=True)
            if task.needs_mask and (task.token is None or not grammar_state.is_finished):
                masks = np.empty((1, self._count_mask_words()), np.int32)
                fill_next_token_bitmask(grammar_state.matcher.state, masks)
                grammar_state.apply_mask_overrides(grammar_state.matcher.state, masks)
                grammar_state.next_mask = masks[0, : ceil_div(self.vocab_size, 32)]
            grammar_state.is_isolated = grammar_state.is_slow = _measure_cpu_time(started) > _SLOW_TOKEN_S

    def _count_mask_words(self) -> int:
        return ceil_div(self._load_compiler().tokenizer.vocab_size, 32)

    def _load_compiler(self) -> GrammarCompiler:
        if self._compiler is None:
            with self._lock:
                self._compiler = self._compiler or GrammarCompiler(self._model_directory, self.vocab_size)
        return self._compiler


def read_clocks() -> tuple[float, float]:
    """Return the wall-clock time and this thread's CPU time, in seconds."""
    return time.perf_counter(), time.thread_time()


def _measure_cpu_time(started: tuple[float, float]) -> float:
    """On some hosts the CPU clock advances in ticks of 10 ms, so the wall-clock time bounds the result."""
    return min(time.perf_counter() - started[0], time.thread_time() - started[1])


def _get_lock_id(grammar_state: GrammarState) -> int:
    assert grammar_state.matcher is not None
    return grammar_state.matcher.lock_id
