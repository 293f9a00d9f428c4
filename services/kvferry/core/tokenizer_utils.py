"""Reads the tokenizer files of a model directory, for gateways and workers."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvferry.core.errors import StartupError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_OF_TURN = "<end_of_turn>"  # Some Gemma checkpoints do not list this as an EOS token.
# Gemma's vocabulary has these as added tokens, but they are text.
_HTML_TAG_PATTERN = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong"
    "|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"cannot read {path}: it is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return settings


def read_optional_json(directory: Path, name: str) -> dict[str, Any]:
    """Read a JSON file of a checkpoint. Return an empty dict if it does not exist."""
    return read_json(directory / name) if (directory / name).exists() else {}


def read_special_tokens(directory: Path) -> dict[str, str]:
    """Return the text of the named special tokens, such as `bos_token` and `eos_token`."""
    settings = _read_token_settings(directory)
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        tokens |= settings[key] if isinstance(settings.get(key), dict) else {}
    return {key: _get_content(value) for key, value in tokens.items() if isinstance(value, str | dict)}


def merge_added_tokens(
    directory: Path, stored: Sequence[dict[str, Any]], get_id: Callable[[str], int | None], vocab_size: int
) -> list[dict[str, Any]]:
    """Merge `stored`, the added tokens of tokenizer.json, with those of the other tokenizer files.

    `get_id` and `vocab_size` describe tokenizer.json. As in transformers, a new token gets the next free id.
    """
    settings = _read_token_settings(directory)
    tokens = {token["content"]: token for token in stored}
    free_ids = count(vocab_size)

    def add_token(content: str, flags: Mapping[str, Any]) -> int:
        if content not in tokens:
            token_id = get_id(content)
            tokens[content] = {"id": next(free_ids) if token_id is None else token_id, "content": content}
            tokens[content] |= dict.fromkeys(_TOKEN_FLAGS, False) | {"normalized": not flags.get("special")}
        overrides = {flag: flags[flag] for flag in _TOKEN_FLAGS if flag in flags}
        overrides["special"] = bool(tokens[content]["special"] or flags.get("special"))  # never becomes text
        tokens[content] = tokens[content] | overrides
        return int(tokens[content]["id"])

    declared = settings.get("added_tokens_decoder") or {}
    for declared_id in sorted(declared, key=int):
        content = declared[declared_id]["content"]
        if (token_id := add_token(content, declared[declared_id])) != int(declared_id):
            raise StartupError(
                f"cannot follow {directory / 'tokenizer_config.json'}: added_tokens_decoder gives "
                f"{content!r} the id {declared_id}, but by tokenizer.json it has the id {token_id}"
            )
    special_tokens = list(read_special_tokens(directory).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        special_tokens += map(_get_content, settings[key]) if isinstance(settings.get(key), list) else ()
    for content in special_tokens:
        if content and content not in tokens:
            add_token(content, {"special": True})
    return sorted(tokens.values(), key=lambda token: token["id"])


def _read_token_settings(directory: Path) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json has precedence in a config without added tokens."""
    config = read_optional_json(directory, "tokenizer_config.json")
    token_map = read_optional_json(directory, "special_tokens_map.json")
    return token_map | config if "added_tokens_decoder" in config else config | token_map


def _get_content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def read_eos_token_ids(directory: Path, added_tokens: dict[str, int]) -> tuple[int, ...]:
    """Return the ids of all EOS tokens that the checkpoint declares."""
    ids = [
        added_tokens.get(name) for name in (read_special_tokens(directory).get("eos_token", ""), _END_OF_TURN)
    ]
    for name in ("generation_config.json", "config.json"):
        settings = read_optional_json(directory, name)
        value = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
        ids += value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(i for i in ids if i is not None))


def find_control_tokens(is_special: Mapping[str, bool]) -> set[str]:
    """Return the added tokens that are control tokens, including unmarked ones like Qwen's `<tool_call>`."""
    tags = {text for text in is_special if text.startswith("<") and text.endswith(">")}
    if _END_OF_TURN in is_special:
        tags = {text for text in tags if not _HTML_TAG_PATTERN.fullmatch(text)}
    return tags | {text for text, special in is_special.items() if special}


def load_grammar_tokenizer(directory: Path, vocab_size: int, slices: Sequence[str] = ()) -> "LLTokenizer":
    """Build the llguidance tokenizer. This takes about 0.6 s for 150,000 tokens."""
    from llguidance import LLTokenizer

    spec = read_optional_json(directory, "tokenizer.json")
    vocab, stored = spec["model"]["vocab"], spec["added_tokens"]
    ids = vocab if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    stored_size = len(ids) + sum(token["content"] not in ids for token in stored)
    added = merge_added_tokens(directory, stored, ids.get, stored_size)
    eos = read_eos_token_ids(directory, {token["content"]: token["id"] for token in added})
    # llguidance tokenises the text that a grammar forces. Control tokens get names that no text has,
    # or a schema constant such as "<|im_end|>" would be forced as the control token.
    secret = secrets.token_hex(16)
    controls = find_control_tokens({token["content"]: token["special"] for token in added})
    for token in added:
        if token["content"] in controls:
            name = f"<{secret}{token['id']}>"
            if token["content"] in vocab:
                vocab[name] = vocab.pop(token["content"])
            if token["content"] == spec["model"].get("unk_token"):
                spec["model"]["unk_token"] = name
            token["content"] = name
    # llguidance would treat any other added token in angle brackets as a control token.
    spec["added_tokens"] = [
        token
        for token in added
        if not (_HTML_TAG_PATTERN.fullmatch(token["content"]) and token["content"] in vocab)
    ]
    size = max(vocab_size, len(vocab), *(token["id"] + 1 for token in added))
    return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=list(eos) or None, slices=list(slices))
