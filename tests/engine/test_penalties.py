"""Compares penalties and logit bias with their definitions, and checks what a request's choices share."""

import random
from array import array

import pytest
import torch

from kvferry.core.messages import SamplingParams
from kvferry.core.token_values import TokenValues
from kvferry.device.runtime import get_local_device
from kvferry.executor.penalties import PenaltyProcessor

VOCAB_SIZE = 3000


def compute_expected_logits(logits, params, prompt, output):
    logits, repeated = logits.clone(), sorted({*prompt, *output})
    values, penalty = logits[repeated], params.repetition_penalty
    logits[repeated] = torch.where(values > 0, values / penalty, values * penalty)
    logits[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
    counts = torch.bincount(torch.tensor(output, dtype=torch.int64), minlength=VOCAB_SIZE)
    return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


@pytest.mark.parametrize("seed", range(4))
def test_sparse_and_dense_rows_follow_the_definition(seed):
    rng, processor, cases = random.Random(seed), PenaltyProcessor(), []
    for _ in range(100):
        biased_ids = rng.sample(range(VOCAB_SIZE), rng.choice([0, 5, 1500, 1500, 1500, VOCAB_SIZE]))
        params = SamplingParams(
            max_tokens=1,
            logit_bias={token: rng.uniform(-5, 5) for token in biased_ids},
            repetition_penalty=rng.choice([1, 0.7, 1.3]),
            presence_penalty=rng.choice([0, 0.5]),
            frequency_penalty=rng.choice([0, -0.25]),
        )
        prompt = array("i", rng.choices(range(VOCAB_SIZE), k=rng.choice([10, 4000])))
        cases.append((params, prompt, [], processor.create_penalties(params, prompt)))
    for _ in range(3):
        rng.shuffle(cases)
        logits = torch.randn(len(cases), VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))
        expected = [compute_expected_logits(row, *case[:3]) for row, case in zip(logits, cases, strict=True)]
        logits = logits.to(get_local_device())
        processor.apply_penalties(logits, {row: case[3] for row, case in enumerate(cases) if case[3]})
        torch.testing.assert_close(logits.cpu(), torch.stack(expected))
        for _, prompt, output, penalties in cases:
            output.append(rng.choice([7, prompt[0], rng.randrange(VOCAB_SIZE)]))
            if penalties:
                penalties.copy_with_token(8)
                penalties.add_token(output[-1])


def test_choices_share_their_bias_and_prompt_factors():
    bias = TokenValues.from_mapping(dict.fromkeys(range(VOCAB_SIZE), 1.0))
    processor, prompt = PenaltyProcessor(), array("i", range(VOCAB_SIZE))
    first, second = (
        processor.create_penalties(
            SamplingParams(max_tokens=1, seed=seed, logit_bias=bias, repetition_penalty=2), prompt
        )
        for seed in range(2)
    )
    assert first.logit_bias is second.logit_bias is bias
    assert first.prompt_factors is second.prompt_factors
    assert len(first.token_ids) == 0
