"""Grammar states and their masks, without a model."""

import random

import numpy as np
import pytest

from kvferry.chat.request import OutputFormat
from kvferry.core.constraint import OutputConstraint
from kvferry.structured_output.manager import StructuredOutputManager
from kvferry.structured_output.repetition import CONTENT_RULE, RepetitionDetector
from tests.support.chat_models import EOS_TOKEN_ID, TOOLS, VOCAB_SIZE, make_cached_model_factory, write_call

OPEN_THINKING = {"chat_template_kwargs": {"open_thinking": True}}
DIGITS = OutputFormat("regex", "[0-9]+")


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    return make_cached_model_factory(tmp_path_factory)


@pytest.fixture(params=[True, False], ids=["tag tokens", "spelled tags"])
def model(request, make_model):
    return make_model(tags=request.param)


def accept_tokens(grammar_state, tokens):
    for token in tokens:
        grammar_state.accept_token(token)


def test_draft_masks_equal_stepwise_masks_and_do_not_change_the_state(model):
    ids = model.encode("<think>a</think>So\n" + write_call("hermes", "label", {"text": "é 1"}))
    stepped, drafted, expected = (
        model.create_grammar_state(tools=TOOLS),
        model.create_grammar_state(tools=TOOLS),
        [],
    )
    for token in ids:
        expected += model.get_allowed_tokens(stepped)
        stepped.accept_token(token)
    expected += model.get_allowed_tokens(stepped)
    for index, token in enumerate(ids):
        drafts = ids[index : index + 5]
        assert drafted.count_valid_drafts([*drafts, EOS_TOKEN_ID, 1]) == len(drafts)
        assert model.get_allowed_tokens(drafted, drafts) == expected[index : index + len(drafts) + 1]
        drafted.accept_token(token)


def test_drafts_that_reach_the_end_of_the_grammar(model):
    grammar_state, ids = (
        model.create_grammar_state(output_format=OutputFormat("choice", ("yes",)), thinking=False),
        model.encode("yes"),
    )
    assert grammar_state.count_valid_drafts(ids + ids) == len(ids)
    assert model.get_allowed_tokens(grammar_state, ids)[-1] == [EOS_TOKEN_ID]
    assert not grammar_state.is_finished
    accept_tokens(grammar_state, ids)
    assert (grammar_state.is_finished, grammar_state.error) == (True, None)


def test_batch_masks_use_consecutive_rows(model):
    (one,) = model.encode("1")
    rows = [
        (model.create_grammar_state(output_format=DIGITS), [one, one]),
        (
            model.structured_output.create_state(OutputConstraint(loop_watchdog=True), (EOS_TOKEN_ID,), b""),
            [one],
        ),
        (model.create_grammar_state(tools=TOOLS, tool_choice="required"), []),
    ]
    out = np.zeros((8, (VOCAB_SIZE + 31) // 32), np.int32)
    with model.structured_output.fill_masks_in_background(rows, out):
        pass
    allowed = [np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() for row in out]
    assert allowed == [
        row for grammar_state, drafts in rows for row in model.get_allowed_tokens(grammar_state, drafts)
    ] + [
        [],
        [],
    ]


def test_tokenizer_vocabulary_larger_than_the_models(model):
    out = np.zeros((1, 10), np.int32)
    manager = StructuredOutputManager(model.directory, 320)
    grammar_state = manager.create_state(
        model.prepare(output_format=DIGITS, thinking=False).choices[0].params.constraint, (), b""
    )
    with manager.fill_masks_in_background([(grammar_state, [])], out):
        pass
    assert np.unpackbits(out.view(np.uint8)).sum() == 10


def test_stop_tokens_are_allowed_only_where_the_grammar_may_end(model):
    grammar_state = model.create_grammar_state(output_format=DIGITS, stop_token_ids=(5,))
    assert not {EOS_TOKEN_ID, 5} & set(model.get_allowed_tokens(grammar_state)[0])
    accept_tokens(grammar_state, model.encode("1"))
    assert {EOS_TOKEN_ID, 5} <= set(model.get_allowed_tokens(grammar_state)[0])


def test_ignored_eos_does_not_advance_the_grammar(model):
    grammar_state = model.create_grammar_state(tools=TOOLS, ignore_eos=True)
    accept_tokens(grammar_state, [*model.encode("So"), EOS_TOKEN_ID, *model.encode(" then")])
    assert (grammar_state.is_finished, grammar_state.error) == (False, None)


def test_forced_text_is_never_a_control_token(model):
    grammar_state, ids = (
        model.create_grammar_state(output_format=OutputFormat("choice", ("a<|im_end|>b",)), thinking=False),
        [],
    )
    while not grammar_state.is_finished:
        step = grammar_state.get_forced_tokens() or model.get_allowed_tokens(grammar_state)[0][:1]
        accept_tokens(grammar_state, step)
        ids += step
    assert EOS_TOKEN_ID not in ids
    assert model.codec.detokenize(ids) == "a<|im_end|>b"


def test_compile_error_and_invalid_token_are_reported(model):
    with pytest.raises(ValueError, match="does not compile"):
        model.structured_output.create_state(OutputConstraint(grammar="start: missing"), (), b"")
    grammar_state = model.create_grammar_state(output_format=DIGITS)
    accept_tokens(grammar_state, model.encode("x"))
    assert grammar_state.is_finished and grammar_state.error
    assert model.get_allowed_tokens(grammar_state) == [[EOS_TOKEN_ID]]


@pytest.mark.parametrize("starts_in_reasoning", [True, False])
@pytest.mark.parametrize("budget", [0, 5])
def test_thinking_budget_forces_the_end_of_reasoning(model, starts_in_reasoning, budget):
    grammar_state = model.create_grammar_state(
        thinking_budget=budget, output_format=DIGITS, **(OPEN_THINKING if starts_in_reasoning else {})
    )
    accept_tokens(grammar_state, [] if starts_in_reasoning else model.encode("<think>"))
    assert grammar_state.count_valid_drafts(model.encode_as_text("abcdefgh")) <= budget
    for token in model.encode_as_text("abcde"[:budget]):
        assert grammar_state.get_forced_tokens() == []
        grammar_state.accept_token(token)
    end_token_ids = grammar_state.get_forced_tokens()
    assert model.codec.detokenize(end_token_ids) == "</think>"
    for token in end_token_ids:
        assert model.get_allowed_tokens(grammar_state) == [[token]]
        grammar_state.accept_token(token)
    assert grammar_state.take_interventions() == ["thinking_budget"]
    accept_tokens(grammar_state, model.encode("\n\n"))
    assert (
        grammar_state.count_valid_drafts(model.encode("1")),
        grammar_state.count_valid_drafts(model.encode("x")),
    ) == (
        1,
        0,
    )


def test_thinking_budget_waits_for_the_end_of_a_multibyte_character(model):
    grammar_state, emoji_token_ids = (
        model.create_grammar_state(thinking_budget=1, **OPEN_THINKING),
        model.encode("🦭"),
    )
    accept_tokens(grammar_state, emoji_token_ids[:-1])
    assert grammar_state.get_forced_tokens() == []
    grammar_state.accept_token(emoji_token_ids[-1])
    assert model.codec.detokenize(grammar_state.get_forced_tokens()) == "</think>"


@pytest.mark.parametrize("output", ["<think>a</think>", "No need"])
def test_thinking_budget_does_not_limit_the_answer(model, output):
    grammar_state = model.create_grammar_state(thinking_budget=8)
    accept_tokens(grammar_state, model.encode(output + " and a long answer" * 5))
    assert (grammar_state.get_forced_tokens(), grammar_state.take_interventions(), grammar_state.error) == (
        [],
        [],
        None,
    )


def test_watchdog_ends_looping_reasoning_and_then_a_looping_answer(model):
    grammar_state, loop = (
        model.create_grammar_state(loop_watchdog=True, **OPEN_THINKING),
        model.encode(" Wait, no.") * 40,
    )
    for token in loop:
        if end_token_ids := grammar_state.get_forced_tokens():
            break
        grammar_state.accept_token(token)
    assert model.codec.detokenize(end_token_ids) == "</think>"
    accept_tokens(grammar_state, end_token_ids)
    assert not grammar_state.is_finished
    for token in loop:
        if not grammar_state.is_finished:
            grammar_state.accept_token(token)
    assert grammar_state.is_finished
    assert grammar_state.take_interventions() == ["thinking_loop", "content_loop"]


@pytest.mark.parametrize(
    ("before", "line", "ending"),
    [("", " Wait a bit, no.", "no."), ("```\n", " Wait a bit, no.", None), ("", " wait and see", None)],
)
def test_looping_reasoning_may_finish_its_sentence_regardless_of_drafts(model, before, line, ending):
    loop = model.encode(before + line * 80)

    def count_reasoning_tokens(drafts):
        grammar_state, index = model.create_grammar_state(loop_watchdog=True, **OPEN_THINKING), 0
        while not grammar_state.get_forced_tokens():
            count = grammar_state.count_valid_drafts(loop[index : index + drafts]) + 1
            accept_tokens(grammar_state, loop[index : index + count])
            index += count
        assert grammar_state.take_interventions() == ["thinking_loop"]
        return index

    assert count_reasoning_tokens(0) == count_reasoning_tokens(5) == count_reasoning_tokens(20)
    if ending:
        assert count_reasoning_tokens(0) < 48 + 24 and model.codec.detokenize(
            loop[: count_reasoning_tokens(0)]
        ).endswith(ending)
    else:
        assert 48 + 60 < count_reasoning_tokens(0) < 48 + 64 + 24


def test_loop_continues_without_the_watchdog(model):
    grammar_state = model.create_grammar_state(tools=TOOLS)
    accept_tokens(grammar_state, model.encode(" Wait, no.") * 40)
    assert not grammar_state.is_finished


def detects_loop(tokens):
    detector = RepetitionDetector(CONTENT_RULE)
    return any(detector.add_token(token, is_number=token >= 1000) for token in tokens)


def test_repetition_detector():
    rng = random.Random(0)
    line = list(range(30))
    assert detects_loop(line * 4)
    assert detects_loop([t for i in range(4) for t in [*line, 100 + i]])  # One token differs.
    assert detects_loop([t for i in range(20) for t in [1, 2, 3, 4, *range(1000, 1001 + i % 3), 2000 + i]])
    assert not detects_loop(line * 2)
    assert not detects_loop([7] * 20)
    assert not detects_loop([t for i in range(200) for t in [1, 2, 1000 + i]])  # A list of numbers.
    assert not detects_loop([rng.randrange(50) for _ in range(5000)])
