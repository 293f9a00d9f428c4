"""A checkpoint's tokenizer, which never produces control tokens from ordinary text."""

import re
import secrets
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import tokenizers
from msgspec import Struct

from kvferry.chat.tokenizer_config import get_affix_ids, get_steps, load_tokenizer
from kvferry.core.constraint import DelimiterTag
from kvferry.core.errors import RequestError
from kvferry.core.tokenizer_utils import find_control_tokens, read_eos_token_ids

CHUNK_CHARS = 2048
_MIN_PARALLEL_CHARS = 4096  # Below this, waking the library's threads costs more CPU time than it saves.
MAX_UNBROKEN_CHARS = 1 << 20  # The tokenizer needs a few hundred bytes of memory per input byte.

# In each pattern below, a run of letters ends before these characters, and there is no lookbehind.
# The text on either side of a boundary is therefore tokenized independently.
_CHUNK_BOUNDARY = re.compile(r'[A-Za-z\u4e00-\u9fa5](?=[ \n",\u3002\uff0c])')
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PATTERNS = {
    rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?{word}+|{number}"
    rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for word, letter in [(r"\p{L}", r"\p{L}"), (r"[\p{L}\p{M}]", r"\p{L}\p{M}")]
    for number in (r"\p{N}", r"\p{N}{1,3}")
}


class TextChunk(Struct, frozen=True, cache_hash=True, gc=False):
    """Ordinary text whose tokens do not depend on the surrounding text."""

    text: str
    is_first: bool = False  # SentencePiece prepends a space to the start of a prompt.


TokenizerInput = TextChunk | int  # An int is the id of a control token.


class ChatTokenizer:
    """A thread-safe wrapper around the `tokenizers` library."""

    def __init__(self, directory: Path) -> None:
        self._backend = backend = load_tokenizer(directory)
        added = backend.get_added_tokens_decoder()
        self.vocab_size: int = backend.get_vocab_size()
        self.eos_token_ids = read_eos_token_ids(directory, {token.content: i for i, token in added.items()})
        controls = find_control_tokens({token.content: token.special for token in added.values()})
        self.control_ids = {t.content: i for i, t in added.items() if t.content in controls}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        names = sorted(self.control_ids, key=len, reverse=True)
        self.control_pattern = "|".join(map(re.escape, names)) or "(?!)"
        self._added_tokens = {i: (t.content, t.lstrip, t.rstrip) for i, t in added.items()}

        self._decoders = {step["type"]: step for step in get_steps(backend.decoder, "decoders")}
        scheme = self._decoders.get("Metaspace", {}).get("prepend_scheme", "never")
        self.adds_space = "Strip" in self._decoders or scheme != "never"
        self._can_split = _splits_at_words(backend) and not any(
            _CHUNK_BOUNDARY.search(t.content) or t.content not in self.control_ids and (t.lstrip or t.rstrip)
            for t in added.values()
        )
        self.token_bytes = cache(self._compute_token_bytes)

        self._prefix_ids, self._suffix_ids = (array("i", ids) for ids in get_affix_ids(backend, directory))

        backend.add_special_tokens(
            [t for t in added.values() if not t.special and t.content in self.control_ids]
        )
        backend.encode_special_tokens = True
        # Text after a control token is encoded after this sentinel token, whose id is then dropped.
        self._sentinel = "" if self._can_split else secrets.token_hex(16)
        if self._sentinel:
            backend.add_tokens([tokenizers.AddedToken(self._sentinel, normalized=False)])

    def split_prompt(self, parts: Sequence[str]) -> Iterator[TokenizerInput]:
        """Yield the chunks and control token ids of `parts`: text, control token, text, ..., text."""
        for i in range(0, len(parts), 2):
            text = parts[i]
            if i:
                token = self.control_ids[parts[i - 1]]
                yield token
                if self._added_tokens[token][2]:
                    text = text.lstrip()
            if i + 1 < len(parts) and self._added_tokens[self.control_ids[parts[i + 1]]][1]:
                text = text.rstrip()
            start = 0
            while self._can_split and (
                boundary := _CHUNK_BOUNDARY.search(text, start + CHUNK_CHARS, start + MAX_UNBROKEN_CHARS)
            ):
                yield TextChunk(text[start : (start := boundary.end())])
            if start < len(text):
                yield TextChunk(text[start:], i == 0 and not self._can_split)

    def encode(self, chunks: Sequence[TextChunk]) -> list[bytes]:
        """Return each chunk's ids as `array("i")` bytes. This may use every core, and releases the GIL."""
        texts = [chunk.text if chunk.is_first else self._sentinel + chunk.text for chunk in chunks]
        batches = [texts] if sum(map(len, texts)) > _MIN_PARALLEL_CHARS else [[text] for text in texts]
        try:
            encodings = [
                e for b in batches for e in self._backend.encode_batch_fast(b, add_special_tokens=False)
            ]
        except (TypeError, UnicodeError) as error:
            raise RequestError("the prompt is not valid Unicode: it contains a lone surrogate") from error
        return [
            array("i", encoding.ids[bool(self._sentinel) and not chunk.is_first :]).tobytes()
            for chunk, encoding in zip(chunks, encodings, strict=True)
        ]

    def add_special_tokens(self, tokens: "array[int]") -> "array[int]":
        """Add the prefix ids (such as BOS), unless `tokens` starts with them, and the suffix ids."""
        has_prefix = tokens[: len(self._prefix_ids)] == self._prefix_ids
        return (tokens if has_prefix else self._prefix_ids + tokens) + self._suffix_ids

    def get_tag(self, text: str) -> DelimiterTag:
        if text in self.control_ids:
            return DelimiterTag(text, (self.control_ids[text],), True)
        ids = array("i", self.encode([TextChunk(text)])[0])
        # Some SentencePiece models put a space even before text that follows a control token.
        if b"".join(map(self.token_bytes, ids)) != text.encode():
            ids = array("i", filter(None, map(self._backend.token_to_id, text)))
        return DelimiterTag(text, tuple(ids), False)

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def _compute_token_bytes(self, token: int) -> bytes:
        if token in self._added_tokens:
            text = self._added_tokens[token][0]  # Gemma's runs of spaces are added tokens made of U+2581.
            return (text if text.strip("\u2581") else " " * len(text)).encode()
        if token >= self.vocab_size:  # the output head is often padded beyond the vocabulary
            return b""
        piece: str = self._backend.id_to_token(token) or ""
        if "ByteLevel" in self._decoders:
            return piece.translate(_BYTE_DECODER).encode("latin-1", errors="replace")
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()


# Byte-level BPE writes the bytes that are not printable as the characters from U+0100 on.
_BYTE_DECODER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def _splits_at_words(backend: tokenizers.Tokenizer) -> bool:
    """Return whether the tokenizer is known to split at `_CHUNK_BOUNDARY`."""
    if any(step["type"] != "NFC" for step in get_steps(backend.normalizer, "normalizers")):
        return False
    splits = False
    for step in get_steps(backend.pre_tokenizer, "pretokenizers"):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits |= step["use_regex"]
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}} if (
                pattern in _WORD_PATTERNS
            ):
                splits = True
            case {"type": "Digits"}:
                pass
            case _:
                return False
    return splits
