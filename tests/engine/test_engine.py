"""Compares the engine with transformers, on a GPU if one is available."""

import random

import pytest
import torch

from tests.support.engines import EngineHarness, generate_reference_tokens, make_random_prompt
from tests.support.tiny_models import load_reference_model, save_tiny_model


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="module")
def reference(directory):
    return load_reference_model(directory)


@pytest.fixture(params=[False, True], ids=["synchronous", "overlapped"])
def overlap(request):
    return request.param


async def test_nested_prefixes_are_computed_once_and_match(directory, reference, overlap):
    rng = random.Random(0)
    system, tools, other = (
        make_random_prompt(rng, 320),
        make_random_prompt(rng, 288),
        make_random_prompt(rng, 300),
    )
    prompts = [
        base + make_random_prompt(rng, n) for base in (system, system + tools, other, []) for n in (1, 17, 40)
    ]
    harness = EngineHarness(directory, overlap=overlap)
    sequences = [harness.add_request(prompt) for prompt in prompts]
    await harness.run_until_idle()
    assert [harness.get_output_tokens(s) for s in sequences] == [
        generate_reference_tokens(reference, prompt) for prompt in prompts
    ]
    cached = [harness.get_prefill_report(s).cached_tokens for s in sequences]
    assert cached == [0, 320, 320, 320, 608, 608, 0, 288, 288, 0, 0, 0]


async def test_output_is_cached_for_the_next_turn(directory, reference, overlap):
    harness, prompt = EngineHarness(directory, overlap=overlap), make_random_prompt(random.Random(1), 30)
    (reply,) = await harness.generate(prompt, max_tokens=40)
    second = harness.add_request([*prompt, *reply, 5, 6])
    await harness.run_until_idle()
    assert harness.get_prefill_report(second).cached_tokens == 64
    assert harness.get_output_tokens(second) == generate_reference_tokens(reference, [*prompt, *reply, 5, 6])


async def test_preemption_preserves_outputs(directory, reference, overlap):
    rng = random.Random(2)
    prompts = [make_random_prompt(rng, 20) for _ in range(4)]
    harness = EngineHarness(directory, num_blocks=16, overlap=overlap)
    assert await harness.generate(*prompts, max_tokens=90) == [
        generate_reference_tokens(reference, p, 90) for p in prompts
    ]
    assert harness.engine.scheduler.num_preemptions > 0


async def test_abort_at_any_step_frees_blocks_and_preserves_other_outputs(directory, reference, overlap):
    rng = random.Random(3)
    harness = EngineHarness(directory, overlap=overlap)
    for steps in range(6):
        shared = make_random_prompt(rng, 300)
        aborted, kept = harness.add_request([*shared, 7]), harness.add_request([*shared, 8])
        for _ in range(steps):
            await harness.step()
        harness.engine.finish_request(aborted)
        await harness.run_until_idle()
        assert harness.get_output_tokens(kept) == generate_reference_tokens(reference, [*shared, 8])


async def test_seeded_sampling_is_independent_of_the_batch(directory, overlap):
    rng = random.Random(4)
    prompt, settings = make_random_prompt(rng, 50), {"temperature": 0.9, "top_p": 0.95, "max_tokens": 30}
    (unbatched,) = await EngineHarness(directory, num_speculative_tokens=0).generate(
        prompt, seed=7, **settings
    )
    harness = EngineHarness(directory, overlap=overlap, max_num_batched_tokens=24)
    harness.add_request(make_random_prompt(rng, 70), temperature=1.0, top_k=3)
    same, other = (
        harness.add_request(prompt, seed=7, **settings),
        harness.add_request(prompt, seed=8, **settings),
    )
    await harness.run_until_idle()
    assert harness.get_output_tokens(same) == unbatched != harness.get_output_tokens(other)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.3, "seed": 1}, {"frequency_penalty": 0.05}])
async def test_drafts_save_steps_and_preserve_the_output(directory, overlap, settings):
    settings = {"max_tokens": 80, "logit_bias": {10: 7.0, 11: 6.0}, "logprobs": 1} | settings
    baseline, speculative = (
        EngineHarness(directory, num_speculative_tokens=0),
        EngineHarness(directory, overlap=overlap),
    )
    assert await speculative.generate([5, 6, 7], **settings) == await baseline.generate([5, 6, 7], **settings)
    actual, expected = (
        [p.logprob for o in b.outputs["1"] for p in o.logprobs] for b in (speculative, baseline)
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    assert speculative.engine.stats.steps < baseline.engine.stats.steps


async def test_overlapped_step_yields_the_previous_tokens_before_it_samples(directory):
    harness = EngineHarness(directory, overlap=True, num_speculative_tokens=0)
    sequence = harness.add_request([5, 6, 7])
    assert [result.updated_ids async for result in harness.engine.step() if result.updated_ids] == [["1"]]
    progress = [
        (sequence.num_computed_tokens, sequence.pending_sample_index)
        async for result in harness.engine.step()
        if result.outputs
    ]
    assert progress == [(4, None)]  # The second forward pass is queued, and its sampling is not.
    assert sequence.pending_sample_index == 0


async def test_repetition_penalty_matches(directory, reference, overlap):
    prompt = make_random_prompt(random.Random(5), 150)
    (tokens,) = await EngineHarness(directory, overlap=overlap).generate(
        prompt, max_tokens=30, repetition_penalty=1.7
    )
    assert (
        tokens
        == generate_reference_tokens(reference, prompt, 30, repetition_penalty=1.7)
        != generate_reference_tokens(reference, prompt, 30)
    )


async def test_presence_frequency_bias_and_logprobs(directory, reference, overlap):
    harness, prompt = EngineHarness(directory, overlap=overlap), [9, 8, 7]
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {40: 9.0}}
    (tokens,) = await harness.generate(prompt, max_tokens=25, logprobs=3, **settings)
    reported = [entry for output in harness.outputs["1"] for entry in output.logprobs]
    for i, logits in enumerate(reference(torch.tensor([prompt + tokens])).logits[0, 2:-1]):
        counts = torch.bincount(torch.tensor(tokens[:i], dtype=torch.long), minlength=len(logits))
        adjusted = logits - 0.7 * counts - 0.5 * (counts > 0)
        adjusted[40] += 9
        assert tokens[i] == adjusted.argmax()
        assert reported[i].logprob == pytest.approx(logits.log_softmax(0)[tokens[i]].item(), abs=1e-3)
        assert [token for token, _ in reported[i].top] == logits.topk(3).indices.tolist()


async def test_a_stop_token_ends_the_output(directory, reference, overlap):
    expected = generate_reference_tokens(reference, [4, 5, 6])
    harness = EngineHarness(directory, overlap=overlap)
    assert await harness.generate([4, 5, 6], stop_token_ids=(expected[3],)) == [
        expected[: expected.index(expected[3]) + 1]
    ]
    assert harness.outputs["1"][-1].finish == "stop"


@pytest.mark.parametrize(
    ("settings", "mean_tolerance", "max_tolerance"),
    [({}, 0.06, 0.15), ({"kv_cache_dtype": "fp8"}, 0.2, 0.45), ({"quantization": "fp8"}, 0.3, 0.9)],
    ids=str,
)
async def test_low_precision_logprob_error_is_bounded(
    directory, reference, settings, mean_tolerance, max_tolerance
):
    rng = random.Random(6)
    shared = make_random_prompt(rng, 400)
    prompts = [shared + make_random_prompt(rng, 3 * i + 1) for i in range(20)]
    harness = EngineHarness(directory, dtype="bfloat16", **settings)
    errors = []
    for i, tokens in enumerate(await harness.generate(*prompts, logprobs=0)):
        logits = reference(torch.tensor([prompts[i] + tokens])).logits[0, len(prompts[i]) - 1 : -1]
        actual = torch.tensor([p.logprob for output in harness.outputs[str(i + 1)] for p in output.logprobs])
        errors.append((actual - logits.log_softmax(1)[range(len(tokens)), tokens]).abs())
    assert max(error.mean() for error in errors) < mean_tolerance
    assert torch.cat(errors).max() < max_tolerance
