"""Loads `tokenizer.json`, and applies the settings of `tokenizer_config.json` that change token ids."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from kvferry.core.errors import StartupError
from kvferry.core.tokenizer_utils import merge_added_tokens, read_optional_json, read_special_tokens

_METASPACE = "\u2581"
_DUMMY_PREFIX_NORMALIZERS = [
    {"type": "Prepend", "prepend": _METASPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _METASPACE},
]
_MISTRAL_MODEL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def load_tokenizer(model_directory: Path) -> tokenizers.Tokenizer:
    """Load the tokenizer. Raise `StartupError` for a setting that cannot be applied."""
    path = model_directory / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(f"cannot load {path}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    config = read_optional_json(model_directory, "tokenizer_config.json")
    _check_unsupported_settings(tokenizer, config, model_directory)
    _apply_added_tokens(tokenizer, model_directory)
    _apply_metaspace_settings(tokenizer, config)
    _apply_byte_level_settings(tokenizer, config)
    return tokenizer


def get_affix_ids(tokenizer: tokenizers.Tokenizer, model_directory: Path) -> tuple[list[int], list[int]]:
    """Return the ids before and after a raw prompt. The config overrides the post-processor's."""
    sample = tokenizer.encode("a")
    start = sample.special_tokens_mask.index(0)
    end = start + sample.special_tokens_mask.count(0)
    prefix, suffix = sample.ids[:start], sample.ids[end:]
    config = read_optional_json(model_directory, "tokenizer_config.json")
    tokens = read_special_tokens(model_directory)
    for name, ids, index in (("bos_token", prefix, 0), ("eos_token", suffix, len(suffix))):
        if (is_added := config.get(f"add_{name}")) is not None and name in tokens:
            token_id = tokenizer.token_to_id(tokens[name])
            if token_id is None:
                continue
            if is_added and token_id not in ids:
                ids.insert(index, token_id)
            elif not is_added and token_id in ids:
                ids.remove(token_id)
    return prefix, suffix


def get_steps(stage: Any, key: str) -> list[dict[str, Any]]:
    """Return the settings of each step in a tokenizer `stage`. `key` names the list in a `Sequence`."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return list(settings.get(key, [settings]))


def _check_unsupported_settings(
    tokenizer: tokenizers.Tokenizer, config: dict[str, Any], model_directory: Path
) -> None:
    normalizer = tokenizer.normalizer
    if config.get("split_special_tokens"):
        problem = "split_special_tokens is true, so the chat template could write no control token"
    elif config.get("do_lower_case") and (normalizer is None or "A" in normalizer.normalize_str("A")):
        problem = "do_lower_case is true, but the normalizer in tokenizer.json keeps upper case"
    elif (
        config.get("fix_mistral_regex")
        and read_optional_json(model_directory, "config.json").get("model_type") in _MISTRAL_MODEL_TYPES
        and "p{Lu}" not in json.dumps(get_steps(tokenizer.pre_tokenizer, "pretokenizers"))
    ):
        problem = "fix_mistral_regex is true, but tokenizer.json does not have the corrected pattern"
    else:
        return
    path = model_directory / "tokenizer_config.json"
    raise StartupError(f"cannot apply {path}: {problem}. Remove the setting, or correct tokenizer.json")


def _apply_added_tokens(tokenizer: tokenizers.Tokenizer, model_directory: Path) -> None:
    stored = [{"id": i, **token.__getstate__()} for i, token in tokenizer.get_added_tokens_decoder().items()]
    stored_by_id = {token["id"]: token for token in stored}
    for token in merge_added_tokens(
        model_directory, stored, tokenizer.token_to_id, tokenizer.get_vocab_size()
    ):
        if token != stored_by_id.get(token["id"]):
            tokenizer.add_tokens([tokenizers.AddedToken(**{k: v for k, v in token.items() if k != "id"})])


def _apply_metaspace_settings(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """`add_prefix_space` controls a space before the text, and `legacy` one after each added token."""
    steps = get_steps(tokenizer.pre_tokenizer, "pretokenizers")
    metaspace = next((step for step in steps if step["type"] == "Metaspace"), None)
    has_dummy_prefix = (
        get_steps(tokenizer.normalizer, "normalizers") == _DUMMY_PREFIX_NORMALIZERS and not steps
    )
    if metaspace is None and not has_dummy_prefix:
        return
    stored_scheme = metaspace["prepend_scheme"] if metaspace else "always"
    adds_space, is_legacy = config.get("add_prefix_space"), config.get("legacy")
    adds_space = stored_scheme != "never" if adds_space is None else adds_space
    is_legacy = stored_scheme == "always" if is_legacy is None else is_legacy
    scheme = "never" if not adds_space else "always" if is_legacy else "first"
    if scheme == stored_scheme:
        return
    if metaspace is None:
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        _get_pre_tokenizer(tokenizer, steps.index(metaspace)).prepend_scheme = scheme
    if adds_space != (stored_scheme != "never"):
        decoder_steps = [decoders.Replace(_METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(decoder_steps + [decoders.Strip(" ", 1, 0)] * adds_space)


def _apply_byte_level_settings(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    steps = get_steps(tokenizer.pre_tokenizer, "pretokenizers")
    adds_space = config.get("add_prefix_space")
    # Llama's class means SentencePiece's prefix, and some byte-level checkpoints name that class.
    if adds_space is None or str(config.get("tokenizer_class")).startswith("Llama"):
        return
    for index, step in enumerate(steps):
        if step["type"] == "ByteLevel" and step["add_prefix_space"] != adds_space:
            _get_pre_tokenizer(tokenizer, index).add_prefix_space = bool(adds_space)


def _get_pre_tokenizer(tokenizer: tokenizers.Tokenizer, index: int) -> Any:
    stage = tokenizer.pre_tokenizer
    return stage[index] if isinstance(stage, pre_tokenizers.Sequence) else stage
