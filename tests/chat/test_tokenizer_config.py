"""Each setting of tokenizer_config.json that changes ids is applied, or rejected at start-up."""

import asyncio
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from kvferry.chat.codec import ChatCodec
from kvferry.chat.request import GenerationRequest
from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import load_grammar_tokenizer

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
PROMPTS = ["a b", "a</s>b a</s> b", "</s>a"]


def save_tokenizer(directory, kind, **config):
    """`kind` is "byte_level", "normalizer" for an old SentencePiece file, or a Metaspace prepend scheme."""
    if kind == "byte_level":
        pieces, merges = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"], [("Ġ", "a")]
    else:
        pieces, merges = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"], [("▁", "a")]
    vocab = {piece: i for i, piece in enumerate(SPECIAL_TOKENS + pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=kind != "byte_level"))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (kind != "never"))
    if kind == "byte_level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    elif kind == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    tokenizer.save(str(directory / "tokenizer.json"))
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    defaults["tokenizer_class"] = "GPT2Tokenizer" if kind == "byte_level" else "LlamaTokenizer"
    (directory / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return tokenizer


def encode_prompts(directory, prompts=PROMPTS):
    codec = ChatCodec(directory)
    return [list(asyncio.run(codec.tokenize(GenerationRequest(prompt=prompt)))) for prompt in prompts]


@pytest.mark.parametrize("kind", ["normalizer", "always", "first", "never"])
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_sentencepiece_settings_equal_transformers(tmp_path, kind, legacy, add_prefix_space):
    save_tokenizer(tmp_path, kind, legacy=legacy, add_prefix_space=add_prefix_space)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    prompts = ["a b", "a</s>b a", "</s>a"]
    assert encode_prompts(tmp_path, prompts) == [reference.encode(prompt) for prompt in prompts]
    ids = reference.encode(" a b", add_special_tokens=False)
    assert ChatCodec(tmp_path).detokenize(ids) == reference.decode(ids)


def test_legacy_false_alone_removes_the_space_after_a_control_token(tmp_path):
    tokenizer = save_tokenizer(tmp_path, "normalizer", legacy=False)
    (ids,) = encode_prompts(tmp_path, ["a</s>b"])
    assert list(map(tokenizer.id_to_token, ids)) == ["<s>", "▁a", "</s>", "b"]


@pytest.mark.parametrize("kind", ["normalizer", "always", "first", "never", "byte_level"])
def test_without_settings_tokenizer_json_is_followed(tmp_path, kind):
    tokenizer = save_tokenizer(tmp_path, kind, add_prefix_space=None)
    assert encode_prompts(tmp_path) == [tokenizer.encode(prompt).ids for prompt in PROMPTS]


@pytest.mark.parametrize(
    "config",
    [
        {"add_prefix_space": True},
        {"added_tokens_decoder": {"2": {"content": "</s>", "rstrip": True, "special": True}}},
        {"added_tokens_decoder": {"260": {"content": "<|new|>", "special": True}}},
        {"added_tokens_decoder": {"260": {"content": "b a", "special": False}}},
        {"additional_special_tokens": ["<|new|>"]},
        {"extra_special_tokens": {"image_token": "<|new|>"}},
        {"pad_token": "<|new|>"},
    ],
    ids=str,
)
def test_byte_level_and_added_token_settings_equal_transformers(tmp_path, config):
    tokenizer, prompts = save_tokenizer(tmp_path, "byte_level", **config), [*PROMPTS, "a<|new|>b"]
    expected = [AutoTokenizer.from_pretrained(tmp_path).encode(prompt) for prompt in prompts]
    assert expected != [tokenizer.encode(prompt).ids for prompt in prompts]
    assert encode_prompts(tmp_path, prompts) == expected


def test_grammars_know_a_token_that_only_the_config_declares(tmp_path):
    declared = {"260": {"content": "<|stop|>", "special": True}}
    save_tokenizer(tmp_path, "byte_level", added_tokens_decoder=declared, eos_token="<|stop|>")
    tokenizer = load_grammar_tokenizer(tmp_path, 0)
    assert tokenizer.eos_token == 260 and tokenizer.is_special_token(260)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"add_bos_token": False}, ["▁a"]),
        ({"add_bos_token": True, "add_eos_token": False}, ["<s>", "▁a"]),
        ({"add_eos_token": True}, ["<s>", "▁a", "</s>"]),
    ],
)
def test_add_bos_token_and_add_eos_token_apply_to_raw_prompts(tmp_path, config, expected):
    tokenizer = save_tokenizer(tmp_path, "first", **config)
    assert list(map(tokenizer.id_to_token, encode_prompts(tmp_path, ["a"])[0])) == expected


@pytest.mark.parametrize(
    "config",
    [
        {"split_special_tokens": True},
        {"do_lower_case": True},
        {"fix_mistral_regex": True},
        {"added_tokens_decoder": {"2": {"content": "<|other|>", "special": True}}},
    ],
    ids=str,
)
def test_unsupported_setting_is_rejected_with_its_key(tmp_path, config):
    save_tokenizer(tmp_path, "byte_level", **config)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    with pytest.raises(StartupError, match=next(iter(config))):
        ChatCodec(tmp_path)
