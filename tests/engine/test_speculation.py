"""N-gram draft tokens."""

from array import array

from kvferry.scheduler.sequence import Sequence
from kvferry.spec_decode.ngram import NgramProposer
from kvferry.spec_decode.proposer import ProposerState


def propose_drafts(
    token_ids, max_draft_tokens=4, min_probability=0.01, pending_sample_index=None, state=None
):
    sequence = Sequence(
        request_id="",
        token_ids=array("i", token_ids),
        root_hash=b"",
        block_hashes=[],
        block_tables=None,
        block_size=16,
        sampling_params=None,
        pending_sample_index=pending_sample_index,
    )
    return NgramProposer().propose(sequence, state or ProposerState(), max_draft_tokens, min_probability)


def test_longest_match_is_preferred_to_a_later_one():
    assert propose_drafts([1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 1, 2, 3]) == [4, 5, 6, 7]


def test_periodic_suffix_is_continued():
    assert propose_drafts([7, 1, 2, 1, 2], max_draft_tokens=5) == [1, 2, 1, 2, 1]


def test_unseen_token_has_no_drafts():
    assert propose_drafts([1, 2, 3]) == []


def test_pending_token_replaces_the_first_draft():
    assert propose_drafts([1, 2, 3, 4, 5, 6, 1, 2], max_draft_tokens=2, pending_sample_index=0) == [4, 5]


def test_rejections_shorten_drafts():
    state, token_ids = ProposerState(), [*range(30), 0, 1, 2]
    initial_length = len(propose_drafts(token_ids, 12, 0.2, state=state))
    for _ in range(10):
        propose_drafts(token_ids, 12, 0.2, state=state)
        NgramProposer().update(state, 0)
    assert len(propose_drafts(token_ids, 12, 0.2, state=state)) < initial_length


def test_majority_of_equal_length_matches_is_used_and_the_latest_breaks_a_tie():
    assert propose_drafts([1, 2, 7, 1, 2, 8, 1, 3, 9, 1], max_draft_tokens=2) == [2, 8]


def test_conflicting_matches_give_no_draft():
    assert propose_drafts([1, 2, 1, 2, 5, 1, 2, 9, 1], max_draft_tokens=1, min_probability=0.5) == [2]
    assert propose_drafts([1, 2, 1, 3, 5, 1, 4, 9, 1], max_draft_tokens=1, min_probability=0.5) == []
