"""N-gram draft tokens: those that followed the longest earlier matches of a sequence's suffix."""

from array import array

import numpy as np

from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.scheduler import ScheduledBatch
from kvferry.scheduler.sequence import Sequence
from kvferry.spec_decode.proposer import ProposerState

_MAX_NGRAM_LENGTH = 24
_MAX_MATCHES = 8  # The most recent matches are used.
_MATCH_LENGTH_PRIOR = 2.0  # A single match of this many tokens continues with probability 0.5.
_ACCEPTANCE_DECAY = 0.9
_MAX_ACCEPTANCE_RATIO = 1.3


class NgramProposer:
    """Proposes on the host, so it never interrupts the overlap of steps to prepare."""

    def begin_step(self) -> bool:
        return False

    async def prepare_drafts(self) -> None:
        pass

    def propose(
        self, sequence: Sequence, state: ProposerState, max_draft_tokens: int, min_probability: float
    ) -> list[int]:
        token_ids = sequence.token_ids
        num_pending = sequence.num_tokens - len(token_ids)  # Pending tokens are predicted, then dropped.
        match_ends, match_length = _find_longest_matches(token_ids)
        acceptance_ratio = min(state.num_accepted / state.num_expected, _MAX_ACCEPTANCE_RATIO)
        drafts, priors, probability = [], [], 1.0
        for index in range(max_draft_tokens + num_pending if match_ends else 0):
            # A match that reaches the end of the sequence repeats with its own period.
            candidates = [token_ids[end + index % (len(token_ids) - end)] for end in match_ends]
            draft = max(candidates, key=candidates.count)
            match_ends = [end for end, token in zip(match_ends, candidates, strict=True) if token == draft]
            prior = len(match_ends) / (len(candidates) + _MATCH_LENGTH_PRIOR / (match_length + index))
            probability *= prior ** (1 / acceptance_ratio**2)
            if probability < min_probability:
                break
            drafts.append(draft)
            priors.append(prior)
        state.draft_probabilities = priors[num_pending:]
        return drafts[num_pending:]

    def record_step(self, batch: ScheduledBatch, output: ModelOutput) -> None:
        pass

    def update(self, state: ProposerState, num_accepted: int) -> None:
        if state.draft_probabilities:
            num_expected = sum(state.draft_probabilities[: num_accepted + 1])
            state.num_accepted = _ACCEPTANCE_DECAY * state.num_accepted + num_accepted + 0.1
            state.num_expected = _ACCEPTANCE_DECAY * state.num_expected + num_expected + 0.1


def _find_longest_matches(token_ids: array[int]) -> tuple[list[int], int]:
    """Return the end indices of the suffix's longest earlier matches, most recent first, and their length."""
    ids = np.frombuffer(token_ids, np.int32)
    ends = np.flatnonzero(ids[:-1] == ids[-1])
    if not len(ends):
        return [], 0
    length = 1
    while length < _MAX_NGRAM_LENGTH and len(ends) > 1:
        longer = ends[(ends >= length) & (ids[ends - length] == ids[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    end = int(ends[-1])
    while length < min(_MAX_NGRAM_LENGTH, end + 1) and token_ids[end - length] == token_ids[-1 - length]:
        length += 1
    return (ends[::-1][:_MAX_MATCHES] + 1).tolist(), length
