"""Detects repetition loops at the end of an output."""

from collections import deque
from typing import NamedTuple

_MIN_REPEATS = 3
_MIN_SPAN_TOKENS = 48  # Shorter repetitions, such as a row of zeros, are usually intentional.
_TOKENS_PER_MISMATCH = 12
_NUMBER_PLACEHOLDER = -1  # Replaces any run of number tokens.


class RepetitionRule(NamedTuple):
    check_interval: int
    max_period: int


THINKING_RULE = RepetitionRule(check_interval=8, max_period=32)
CONTENT_RULE = RepetitionRule(check_interval=16, max_period=64)


class RepetitionDetector:
    """A loop is three nearly exact repeats of a token span, or four that differ only in numbers."""

    def __init__(self, rule: RepetitionRule) -> None:
        self._rule = rule
        self._num_tokens = 0
        self._tokens: deque[int] = deque(maxlen=4 * rule.max_period)
        self._normalized_tokens: deque[int] = deque(maxlen=4 * rule.max_period)

    @property
    def num_tokens_until_check(self) -> int:
        """The number of `add_token` calls until the next one that can detect a loop."""
        return self._rule.check_interval - self._num_tokens % self._rule.check_interval

    def add_token(self, token: int, is_number: bool) -> bool:
        """Append `token`, and return whether a loop is detected at the end of the output."""
        self._num_tokens += 1
        self._tokens.append(token)
        if not (is_number and self._normalized_tokens and self._normalized_tokens[-1] == _NUMBER_PLACEHOLDER):
            self._normalized_tokens.append(_NUMBER_PLACEHOLDER if is_number else token)
        if self._num_tokens % self._rule.check_interval:
            return False
        tokens, normalized = list(self._tokens), list(self._normalized_tokens)
        return any(
            _ends_with_repetition(tokens, period, _MIN_REPEATS, fuzzy=True)
            # Numbers with only a few separators between them are a list, not a loop.
            or (
                _ends_with_repetition(normalized, period, _MIN_REPEATS + 1, fuzzy=False)
                and len(set(normalized[-period:])) > 4
            )
            for period in range(1, self._rule.max_period + 1)
        )


def _ends_with_repetition(tokens: list[int], period: int, num_repeats: int, fuzzy: bool) -> bool:
    span = max(num_repeats * period, _MIN_SPAN_TOKENS)
    if span > len(tokens):
        return False
    mismatches_left = (span - period) // _TOKENS_PER_MISMATCH if fuzzy else 0
    for offset in range(1, span - period + 1):
        if tokens[-offset] != tokens[-offset - period]:
            mismatches_left -= 1
            if mismatches_left < 0:
                return False
    return True
