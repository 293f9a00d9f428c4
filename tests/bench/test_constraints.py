import json

import llguidance
import numpy as np
import pytest

from kvferry.bench.constraints import make_unbounded_regex, make_unbounded_schema
from tests.support.gateway import get_model_directory

NUM_TOKENS = 64


@pytest.mark.parametrize(
    "grammar",
    [
        llguidance.LLMatcher.grammar_from_json_schema(json.dumps(make_unbounded_schema(NUM_TOKENS))),
        llguidance.LLMatcher.grammar_from_regex(make_unbounded_regex(NUM_TOKENS)),
    ],
    ids=["json", "regex"],
)
def test_random_sampling_never_completes_a_constraint_and_is_rarely_forced(grammar):
    tokenizer = llguidance.LLTokenizer(f"{get_model_directory().name}/tokenizer.json", eos_token=2)
    matcher, rng, num_forced = llguidance.LLMatcher(tokenizer, grammar), np.random.default_rng(0), 0
    for _ in range(NUM_TOKENS):
        assert not matcher.is_accepting() and not matcher.is_stopped(), matcher.get_error()
        num_forced += bool(matcher.compute_ff_tokens())
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        assert matcher.consume_token(int(rng.choice(allowed)))
    assert num_forced <= 4
