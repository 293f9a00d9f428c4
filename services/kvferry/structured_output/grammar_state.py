"""Enforces one sequence's grammar, thinking budget and loop watchdog. This module does not import torch."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from kvferry.core.constraint import (
    CONTENT_LOOP,
    THINKING_BUDGET,
    THINKING_LOOP,
    DelimiterTag,
    OutputConstraint,
    ReasoningConstraint,
)
from kvferry.structured_output.matcher import GrammarMatcher
from kvferry.structured_output.repetition import CONTENT_RULE, THINKING_RULE, RepetitionDetector

_MAX_FORCED_TOKENS = 256  # Per step.
_LOOP_GRACE_TOKENS = 64  # The number of tokens that looping reasoning may use to finish its sentence.
_SENTENCE_ENDS = tuple(end.encode() for end in ".!?\n\u3002\uff01\uff1f")


class _ReasoningTracker:
    """Tracks whether the output is inside its reasoning section, and the remaining budget."""

    def __init__(self, thinking: ReasoningConstraint) -> None:
        self.end = thinking.end
        self.is_open = thinking.start is None
        self.is_finished = False
        self.num_remaining_tokens = thinking.budget
        self.is_looping = False
        self._start = thinking.start
        self._tail = b""
        self._backticks = 0  # The number of consecutive backticks at the end of the text.
        self._in_code_fence = False

    def request_stop(self) -> None:
        """End the reasoning at the next sentence end outside a code fence, or after `_LOOP_GRACE_TOKENS`."""
        self.is_looping = True
        self.num_remaining_tokens = (
            _LOOP_GRACE_TOKENS
            if self.num_remaining_tokens is None
            else min(self.num_remaining_tokens, _LOOP_GRACE_TOKENS)
        )

    def advance(self, token: int, text: bytes) -> None:
        self._tail = self._tail[-32:] + text
        for byte in text:
            self._backticks = self._backticks + 1 if byte == ord("`") else 0
            self._in_code_fence ^= self._backticks == 3
        if self.is_open:
            self.is_finished = self._matches_tag(self.end, token)
            self.is_open = not self.is_finished
            if self.num_remaining_tokens:
                self.num_remaining_tokens -= 1
            if self.is_looping and not self._in_code_fence and self._tail.endswith(_SENTENCE_ENDS):
                self.num_remaining_tokens = 0
        elif self._start:
            self.is_open = self._matches_tag(self._start, token)
            self.is_finished = not (self.is_open or self._start.text.encode().startswith(self._tail.lstrip()))

    def _matches_tag(self, tag: DelimiterTag, token: int) -> bool:
        return token == tag.token_ids[0] if tag.is_control else tag.text.encode() in self._tail


class GrammarState:
    """The state of one sequence's constraint. It depends only on the accepted tokens."""

    def __init__(
        self,
        constraint: OutputConstraint,
        matcher: GrammarMatcher | None,
        tokenizer: LLTokenizer,
        stop_token_ids: Sequence[int],
        tenant: str,
    ) -> None:
        self.tenant = tenant
        self.is_finished = False  # No further token is allowed.
        self.error: str | None = None
        self.matcher = matcher
        self._tokenizer = tokenizer
        self._stop_token_ids = frozenset(stop_token_ids)
        self._extra_stop_token_ids = self._stop_token_ids.difference(tokenizer.eos_tokens)
        self._terminal_token_ids = self._stop_token_ids.union(tokenizer.eos_tokens)
        self._reasoning = _ReasoningTracker(constraint.thinking) if constraint.thinking else None
        self._forced_end_tokens: list[int] = []  # The remaining tokens of a forced end of reasoning.
        self._interventions: list[str] = []
        self._reasoning_loop_detector = (
            RepetitionDetector(THINKING_RULE) if constraint.loop_watchdog else None
        )
        self._content_loop_detector = RepetitionDetector(CONTENT_RULE) if constraint.loop_watchdog else None
        # `StructuredOutputManager` manages the next four fields.
        self.is_pending = False  # A background job for this state is queued or running.
        self.is_isolated = False  # Its matcher or its batch was slow, so it runs in background jobs.
        self.is_slow = False  # Its last background job was slow.
        self.next_mask: NDArray[np.int32] | None = None  # Computed in the background; valid unless pending.
        self._maybe_force_reasoning_end()

    def accept_token(self, token: int, release_gil: bool = False) -> None:
        """Advance the state by the next output token."""
        self.next_mask = None
        if token in self._terminal_token_ids:  # With `ignore_eos`, an EOS token does not change the state.
            self.is_finished |= token in self._stop_token_ids
            return
        if self.matcher is not None:
            self.matcher.accept_token(token, release_gil)
            if self.matcher.state.is_stopped():
                self.is_finished = True
                self._record_error(self.matcher.state)
        if self._reasoning or self._content_loop_detector:
            self._update_guardrails(token, self._tokenizer.decode_bytes([token]))

    def get_forced_tokens(self) -> list[int]:
        """Return the tokens that must come next. Masks would force them too, but at one step per token."""
        if self.is_finished or self.matcher is None:
            return []
        return list(self._forced_end_tokens) or self.matcher.state.compute_ff_tokens()[:_MAX_FORCED_TOKENS]

    def count_valid_drafts(self, drafts: Sequence[int]) -> int:
        """Return the number of leading `drafts` that may be verified."""
        if (
            self.is_finished
            or self._forced_end_tokens
            or not drafts
            or (self.matcher and not self.matcher.supports_rollback)
        ):
            return 0
        num_valid_drafts = next(
            (i for i, token in enumerate(drafts) if token in self._terminal_token_ids), len(drafts)
        )
        if reasoning := self._reasoning:  # A draft must not pass a position where reasoning could be ended.
            if reasoning.num_remaining_tokens is not None:
                num_valid_drafts = min(num_valid_drafts, max(reasoning.num_remaining_tokens - 1, 0))
            if detector := self._reasoning_loop_detector:
                num_valid_drafts = (
                    0 if reasoning.is_looping else min(num_valid_drafts, detector.num_tokens_until_check - 1)
                )
        return (
            num_valid_drafts
            if self.matcher is None
            else self.matcher.state.validate_tokens(list(drafts[:num_valid_drafts]))
        )

    def take_interventions(self) -> list[str]:
        interventions, self._interventions = self._interventions, []
        return interventions

    def _update_guardrails(self, token: int, text: bytes) -> None:
        reasoning = self._reasoning
        if reasoning and reasoning.is_open:
            if self._reasoning_loop_detector and self._reasoning_loop_detector.add_token(
                token, text.strip().isdigit()
            ):
                reasoning.request_stop()
        elif (
            self._content_loop_detector
            and self._content_loop_detector.add_token(token, text.strip().isdigit())
            and not self.is_finished
        ):
            self.is_finished = True
            self._interventions.append(CONTENT_LOOP)
        if reasoning:
            self._forced_end_tokens = (
                self._forced_end_tokens[1:] if self._forced_end_tokens[:1] == [token] else []
            )
            reasoning.advance(token, text)
            if reasoning.is_finished:
                self._reasoning, self._forced_end_tokens = None, []
            self._maybe_force_reasoning_end()

    def _maybe_force_reasoning_end(self) -> None:
        reasoning = self._reasoning
        if (
            reasoning
            and reasoning.is_open
            and reasoning.num_remaining_tokens == 0
            and self.matcher
            and not self._forced_end_tokens
        ):
            tokens = list(reasoning.end.token_ids)
            if self.matcher.state.validate_tokens(tokens) == len(
                tokens
            ):  # False inside a multi-byte character.
                self._forced_end_tokens = tokens
                self._interventions.append(THINKING_LOOP if reasoning.is_looping else THINKING_BUDGET)

    def _record_error(self, ll_matcher: LLMatcher) -> None:
        if ll_matcher.is_error():
            self.is_finished = True
            self.error = f"the grammar failed: {ll_matcher.get_error().partition(chr(10))[0][:200]}"

    def apply_mask_overrides(self, ll_matcher: LLMatcher, signed_masks: NDArray[np.int32]) -> None:
        """Add errors, the end of reasoning and extra stop tokens to the masks that `state` computed."""
        self._record_error(ll_matcher)
        if not (self._forced_end_tokens or self.error or self._extra_stop_token_ids):
            return
        eos, masks = self._tokenizer.eos_token, signed_masks.view(np.uint32)
        # Every row must allow a token, even if the sampled token will be discarded.
        if self._forced_end_tokens or self.error:
            allowed_token = eos if self.error else self._forced_end_tokens[0]
            masks[:] = 0
            masks[:, allowed_token // 32] = 1 << allowed_token % 32
            return
        for token in self._extra_stop_token_ids:
            masks[:, token // 32] |= (masks[:, eos // 32] >> eos % 32 & 1) << token % 32
