"""A late grammar mask delays only its own sequence, and changes no output."""

import random
import threading
import time

import pytest

from kvferry.core.constraint import OutputConstraint
from kvferry.engine import engine
from kvferry.scheduler.sequence import SequenceStatus
from kvferry.structured_output import manager
from kvferry.structured_output.matcher import GrammarError
from tests.support.engines import EngineHarness, make_random_prompt
from tests.support.hybrid_models import save_hybrid_model
from tests.support.tiny_models import save_tiny_model

LETTERS = OutputConstraint(grammar="start: /[a-z]{40}/")
GROUPS = OutputConstraint(grammar="start: /([xyz]{3}-and-){4}/")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def recurrent_model_directory(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("recurrent"), "qwen3_5_text")


def call_before_masks(monkeypatch, callback):
    """Call `callback(grammar_states)` on the thread that is about to compute their masks."""
    for name in "_fill_batch", "_run_tasks":

        def delayed(self, items, *arguments, original=getattr(manager.StructuredOutputManager, name)):  # noqa: B008
            callback([item.grammar_state for item in items])
            original(self, items, *arguments)

        monkeypatch.setattr(manager.StructuredOutputManager, name, delayed)


async def run_until_done(harness, *sequences):
    deadline = time.monotonic() + 60
    while any(sequence.status is not SequenceStatus.FINISHED for sequence in sequences):
        assert time.monotonic() < deadline
        await harness.step()


@pytest.mark.parametrize("overlap", [False, True])
async def test_blocked_masks_delay_no_other_sequence(model_directory, monkeypatch, overlap):
    harness, unblocked = EngineHarness(model_directory, overlap=overlap), threading.Event()
    (expected,) = await harness.generate([5], constraint=LETTERS)
    call_before_masks(
        monkeypatch, lambda grammar_states: grammar_states[0].tenant == "flood" and unblocked.wait(60)
    )
    try:
        flood = []
        for _ in range(40):  # In separate steps, so that they would take every thread of a shared pool.
            flood.append(harness.add_request([5], tenant="flood", constraint=LETTERS))
            await harness.step()
        victim, unconstrained = (
            harness.add_request([5], "victim", constraint=LETTERS),
            harness.add_request([6], "flood"),
        )
        await run_until_done(harness, victim, unconstrained)
        assert harness.get_output_tokens(victim) == expected
        assert not any(map(harness.get_output_tokens, flood))
        harness.engine.finish_request(flood.pop())
    finally:
        unblocked.set()
    await harness.run_until_idle()
    assert all(harness.get_output_tokens(sequence) == expected for sequence in flood)


async def test_a_slow_grammar_is_isolated_from_its_tenants_other_grammars(model_directory, monkeypatch):
    harness, unblocked = EngineHarness(model_directory), threading.Event()
    slow, ordinary = (
        harness.add_request([5], constraint=GROUPS),
        harness.add_request([5], constraint=LETTERS, max_tokens=40),
    )
    compute_mask, grammar_state = (
        manager.fill_next_token_bitmask,
        harness.states[slow.request_id].grammar_state,
    )

    def compute_slow_mask(state, masks):
        if state is grammar_state.matcher.state:
            if grammar_state.is_slow:
                unblocked.wait(60)
            deadline = time.thread_time() + 0.03
            while time.thread_time() < deadline:
                pass
        compute_mask(state, masks)

    monkeypatch.setattr(manager, "fill_next_token_bitmask", compute_slow_mask)
    grammar_state.is_isolated = True
    try:
        while not grammar_state.is_slow:
            await harness.step()
        await run_until_done(harness, ordinary)
        assert len(harness.get_output_tokens(slow)) <= 1
    finally:
        unblocked.set()
    await harness.run_until_idle()
    assert len(harness.get_output_tokens(slow)) == 12


@pytest.mark.parametrize("seed", range(6))
async def test_random_delays_change_no_output(model_directory, recurrent_model_directory, monkeypatch, seed):
    rng = random.Random(seed)
    requests = [
        {
            "prompt": make_random_prompt(rng, rng.randint(1, 20)),
            "tenant": rng.choice("ab"),
            "constraint": rng.choice([None, LETTERS, GROUPS, GROUPS]),
            "max_tokens": rng.choice([1, 9, 40]),
            "temperature": rng.choice([0, 1]),
            "seed": index,
            "logprobs": rng.choice([None, 1]),
            "logit_bias": rng.choice([{}, dict.fromkeys(range(0, 320, 2), 2.0)]),
            "frequency_penalty": rng.choice([0, 0.5]),
        }
        for index in range(10)
    ]

    async def generate(**settings):
        harness = EngineHarness(recurrent_model_directory if seed % 3 == 2 else model_directory, **settings)
        if "max_num_seqs" in settings:  # Make the larger tenant's sequences skip steps as well.
            vars(harness.engine.scheduler.config)["max_decode_blocks"] = 4
        sequences = []
        for request in requests:
            sequences.append(harness.add_request(**request))
            await harness.step()
        await harness.run_until_idle()
        outputs = [harness.outputs[sequence.request_id] for sequence in sequences]
        logprobs = [row.logprob for each in outputs for output in each for row in output.logprobs or ()]
        return (
            list(map(harness.get_output_tokens, sequences)),
            [each[-1].finish for each in outputs],
            logprobs,
        )

    monkeypatch.setattr(engine, "_MASK_TIMEOUT_S", 60)
    *expected, expected_logprobs = await generate(overlap=False, num_speculative_tokens=0)
    fill_masks = manager.StructuredOutputManager.fill_masks_in_background

    def fill_with_random_timeout(self, rows, out, timeout_s):
        return fill_masks(self, rows, out, rng.choice([0, 0, 60]))

    monkeypatch.setattr(manager.StructuredOutputManager, "fill_masks_in_background", fill_with_random_timeout)
    monkeypatch.setattr(manager, "_SLOW_BATCH_S", rng.choice([0, 60]))
    monkeypatch.setattr(manager, "_ORDINARY_MASK_S", 0)
    monkeypatch.setattr(manager, "_SLOW_TOKEN_S", 0 if seed < 2 else 60)
    monkeypatch.setattr(manager, "_LOOP_TIME_BURST_S", -0.001)
    call_before_masks(monkeypatch, lambda grammar_states: time.sleep(rng.choice([0, 0.005])))
    *actual, logprobs = await generate(overlap=seed % 2 == 0, max_num_seqs=4)
    assert actual == expected
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


@pytest.mark.parametrize("is_isolated", [False, True])
async def test_a_grammar_past_llguidances_limits_fails_as_a_grammar_error(model_directory, is_isolated):
    harness = EngineHarness(model_directory)
    with pytest.raises(GrammarError):
        harness.add_request([5], constraint=OutputConstraint(grammar="start: missing"))
    constraint = OutputConstraint(grammar="start: /[ab]c{400000}/")
    sequence = harness.add_request([5], constraint=constraint, max_tokens=2000, stop_token_ids=(2,))
    harness.states[sequence.request_id].grammar_state.is_isolated = is_isolated
    await harness.run_until_idle()
    last_output = harness.outputs[sequence.request_id][-1]
    assert (last_output.finish, last_output.is_grammar_error) == ("error", True)
