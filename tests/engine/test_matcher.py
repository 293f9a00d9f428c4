"""Optimized masks must equal those of a new llguidance matcher without slices."""

import json
import random

import numpy as np
import pytest
from llguidance import LLMatcher

from kvferry.chat.request import OutputFormat
from kvferry.core.tokenizer_utils import load_grammar_tokenizer
from tests.support.chat_models import (
    EOS_TOKEN_ID,
    FORMATS,
    TOOLS,
    VARIED_TOOLS,
    VOCAB_SIZE,
    make_cached_model_factory,
    write_call,
)

NOTES = {"type": "array", "items": {"type": "string", "maxLength": 18}, "minItems": 9}
OUTPUT_FORMATS = [
    OutputFormat("json_schema", json.dumps(NOTES)),
    OutputFormat("regex", r"( [A-Za-z]{1,22}[,.]?){30,}"),
    OutputFormat("regex", r"Why: [\w ,.]{5,45}\n(- [^\n]{3,35}\n){3}"),
    OutputFormat("choice", ("the first", "the second", "third")),
    OutputFormat("lark", 'start: (WORD (" " WORD)* ". ")+\nWORD: /[a-zA-Z]+/'),
    OutputFormat("lark", 'start: (word ".")+\nword[max_tokens=3]: /[a-z]+/'),
    OutputFormat("gbnf", 'root ::= ("- " [^\\r\\n]+ "\\n")+'),
]


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    return make_cached_model_factory(tmp_path_factory)


def create_reference(model, **fields):
    grammar = model.prepare(**fields).choices[0].params.constraint.grammar
    initial_state = LLMatcher(load_grammar_tokenizer(model.directory, VOCAB_SIZE), grammar)

    def get_allowed_tokens(output):
        matcher = initial_state.deep_copy()
        assert all(map(matcher.consume_token, output))
        return np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()

    return get_allowed_tokens


def check_random_generation(model, rng, **fields):
    """Generate random tokens, with drafts that are mostly rejected, and check every mask."""
    grammar_state, expected, output = (
        model.create_grammar_state(**fields),
        create_reference(model, **fields),
        [],
    )
    while len(output) < 60 and not grammar_state.is_finished:
        drafts = []
        for _ in range(rng.choice([0, 0, 1, 4])):
            drafts.append(rng.choice(expected(output + drafts)))
            if drafts[-1] == EOS_TOKEN_ID:
                break
        drafts = drafts[: grammar_state.count_valid_drafts(drafts)]
        masks = model.get_allowed_tokens(grammar_state, drafts)
        assert masks == [expected(output + drafts[:i]) for i in range(len(drafts) + 1)]
        output.append(rng.choice(masks[0]))
        grammar_state.accept_token(output[-1])
    assert grammar_state.error is None


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS, ids=lambda f: f.kind)
def test_masks_of_output_formats(make_model, output_format):
    for seed in range(3):
        check_random_generation(
            make_model(), random.Random(seed), output_format=output_format, thinking=False
        )


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("tool_format", FORMATS)
def test_masks_of_tool_calls(make_model, tool_format, tags):
    model = make_model(tool_format, tags=tags)
    check_random_generation(
        model, random.Random(tool_format), tools=VARIED_TOOLS, tool_choice="required", thinking=False
    )
    grammar_state, expected = model.create_grammar_state(tools=TOOLS), create_reference(model, tools=TOOLS)
    call = write_call(tool_format, "label", {"text": "if a < b:\n  c\n\n<p>\n</param\nd\n"})
    output = model.encode("<think>\na\nb\n</think>\n\n" + call)
    for index, token in enumerate(output):
        assert model.get_allowed_tokens(grammar_state) == [expected(output[:index])]
        grammar_state.accept_token(token)


@pytest.mark.parametrize("prefix", ["", "=="])
def test_rejected_draft_leaves_no_stale_mask(make_model, prefix):
    model = make_model()
    grammar = f'start: "{prefix}" ("a" N "x" | "b" N "y")\nN: /[0-9]+/'
    grammar_state = model.create_grammar_state(output_format=OutputFormat("lark", grammar), thinking=False)
    model.get_allowed_tokens(grammar_state, model.encode(f"{prefix}a1"))
    for token in model.encode(f"{prefix}b1"):
        grammar_state.accept_token(token)
    assert model.codec.detokenize(model.get_allowed_tokens(grammar_state)[0]) == "0123456789y"


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("tool_format", FORMATS)
def test_grammar_state_is_rebuilt_from_any_prefix_of_its_output(make_model, tool_format, tags):
    model, rng = make_model(tool_format, tags=tags), random.Random(tool_format)
    fields = {"tools": VARIED_TOOLS, "tool_choice": "required", "thinking_budget": 6, "loop_watchdog": True}
    params = model.prepare(**fields, chat_template_kwargs={"open_thinking": True}).choices[0].params
    arguments = params.constraint, params.stop_token_ids, b""
    grammar_state, output = model.structured_output.create_state(*arguments), []
    while len(output) < 70 and not grammar_state.is_finished:
        rebuilt, mask = (
            model.structured_output.create_state(*arguments, output),
            model.get_allowed_tokens(grammar_state),
        )
        assert (model.get_allowed_tokens(rebuilt), rebuilt.get_forced_tokens()) == (
            mask,
            grammar_state.get_forced_tokens(),
        )
        assert rebuilt.take_interventions() == []
        output.append(rng.choice(mask[0]))
        grammar_state.accept_token(output[-1])
    assert model.structured_output.create_state(*arguments, output).is_finished == grammar_state.is_finished
