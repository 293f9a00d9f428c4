"""Token offsets, against the offsets that the tokenizers library reports."""

import random

import pytest

from kvferry.chat.offsets import align_tokens

PIECES = ["a", " seal", "🦭", "鱻", "港口", "\n", "  ", "é", "\ufffd", "<|im_start|>", "17"]


@pytest.mark.parametrize("kind", ["qwen", "sentencepiece"])
def test_prompt_offsets_match_the_tokenizer(make_model, kind):
    """Both tokenizers add BOS, one adds a space, and the other composes characters."""
    model, rng = make_model("hermes", kind=kind), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*PIECES, "e\u0301", "\u1100\u1161"], k=8))
        encoding = model.tokenizer.encode(text)
        offsets = align_tokens(map(model.codec.token_bytes, encoding.ids), text)
        assert offsets == [start for start, _ in encoding.offsets], text


@pytest.mark.parametrize(
    ("tokens", "expected_offsets"),
    [
        ([b"a", b"\xf0\x9f", b"b"], [0, 1, 2]),
        ([b"\xf0", b"\xe6\xb8", b"\xaf!", b"c"], [0, 1, 1, 3]),
        ([b"\x80", b"", b"\x80", b"d"], [0, 1, 1, 2]),
    ],
)
def test_invalid_utf8_counts_as_replacement_characters(tokens, expected_offsets):
    assert align_tokens(tokens, b"".join(tokens).decode(errors="replace")) == expected_offsets
