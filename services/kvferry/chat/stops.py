"""Incremental matching of stop strings."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from kvferry.chat.tokenizer import ChatTokenizer

_SPECIAL_SYMBOL = re.compile("\udffe[0-9]+\udfff")


def find_partial_match(text: str, needle: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `needle`, or `len(text)`."""
    start = text.find(needle[0], max(len(text) - len(needle) + 1, 0))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return start if start >= 0 else len(text)


class StopFilter:
    """Forward text, buffering any suffix that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.pending_text = ""
        self.matched_stop: str | None = None

    def feed(self, text: str) -> str:
        if self.matched_stop:
            return ""
        text = self.pending_text + text
        # The stop string that ends first is chosen, so the result does not depend on chunking.
        if matches := [
            (start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0
        ]:
            _, end, self.matched_stop = min(matches)
            self.pending_text = ""
        else:
            end = min(find_partial_match(text, stop) for stop in self._stops)
            self.pending_text = text[end:]
        return text[:end]


class TokenStops:
    """The stop strings that contain a special token or a parser's delimiter.

    Such tokens never reach the answer's text, so these strings are matched before the parser. There, each
    token is a symbol made of lone surrogates, which decoded text cannot contain.
    """

    def __init__(self, stops: Sequence[str], tokenizer: ChatTokenizer, delimiters: Mapping[int, str]) -> None:
        """`delimiters` maps a token id to its symbol in the parser's input."""
        self.symbols = dict(delimiters)
        symbols_by_text = {}
        joined_stops = "\0".join(stops)
        for token_id in tokenizer.special_ids | delimiters.keys():
            text = tokenizer.token_bytes(token_id).decode(errors="replace")
            if text and text in joined_stops:
                symbols_by_text[text] = self.symbols.setdefault(token_id, f"\udffe{token_id}\udfff")
        pattern = re.compile("|".join(map(re.escape, sorted(symbols_by_text, key=len)[::-1])) or "(?!)")
        encoded = {pattern.sub(lambda match: symbols_by_text[match[0]], stop): stop for stop in stops}
        self.by_encoding = {encoding: stop for encoding, stop in encoded.items() if encoding != stop}


@lru_cache(maxsize=16)
def compile_token_stops(
    stops: tuple[str, ...], tokenizer: ChatTokenizer, delimiters: tuple[tuple[int, str], ...]
) -> TokenStops:
    """Cached, so that the choices of a request share the result."""
    return TokenStops(stops, tokenizer, dict(delimiters))


def remove_special_symbols(text: str) -> str:
    """Remove the symbols that `TokenStops` added for special tokens. Delimiters' symbols stay."""
    return _SPECIAL_SYMBOL.sub("", text)
