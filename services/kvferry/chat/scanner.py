"""Scanning primitives that let a parser read streamed output sequentially.

A parser is a generator that yields whenever it needs more text. A delimiter that is a control token
appears in the text as one lone surrogate, which decoded text can never contain.
"""

import re
from collections.abc import Callable, Generator, Iterable

from kvferry.chat.stops import find_partial_match
from kvferry.core.constraint import DelimiterTag

type Parse[T] = Generator[None, None, T]
TextCallback = Callable[[str], object]

_JSON_SYNTAX = re.compile(r'[][{}"]')
_STRING_BODY = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)


class EndOfOutput(Exception):
    """Raised in a parser that needs more text after the output has ended."""


class Delimiters:
    """The tags that one request's parser looks for."""

    def __init__(self, tags: Iterable[DelimiterTag] = ()) -> None:
        controls = [tag for tag in tags if tag.is_control]
        self.by_text = {tag.text: chr(0xD800 + i) for i, tag in enumerate(controls)}
        self.by_token = {tag.token_ids[0]: self.by_text[tag.text] for tag in controls}
        self._text_by_symbol = {ord(symbol): text for text, symbol in self.by_text.items()}

    def restore_text(self, text: str) -> str:
        """Replace the delimiter symbols in `text`, which is content, with their tags."""
        return text if text.isascii() else text.translate(self._text_by_symbol)


class OutputScanner:
    def __init__(self, delimiters: Delimiters) -> None:
        self.text = ""  # Unconsumed input.
        self.has_ended = False
        self._delimiters = delimiters

    def wait_for_input(self) -> Parse[None]:
        if self.has_ended:
            raise EndOfOutput
        yield

    def skip_characters(self, characters: str = " \t\r\n") -> Parse[str]:
        """Consume and return a run of `characters`."""
        skipped = ""
        while True:
            rest = self.text.lstrip(characters)
            skipped += self.text[: len(self.text) - len(rest)]
            self.text = rest
            if rest or self.has_ended:
                return skipped
            yield

    def consume_literal(self, literal: str) -> Parse[bool]:
        """Consume `literal` if it comes next."""
        literal = self._delimiters.by_text.get(literal, literal)
        while len(self.text) < len(literal) and literal.startswith(self.text) and not self.has_ended:
            yield
        found = self.text.startswith(literal)
        self.text = self.text.removeprefix(literal)
        return found

    def stream_until(self, delimiter: str, emit: TextCallback) -> Parse[None]:
        """Emit the text before `delimiter` incrementally, and consume the delimiter."""
        delimiter = self._delimiters.by_text.get(delimiter, delimiter)
        while (end := self.text.find(delimiter)) < 0:
            self._emit_prefix(
                len(self.text) if self.has_ended else find_partial_match(self.text, delimiter), emit
            )
            yield from self.wait_for_input()
        self._emit_prefix(end, emit)
        self.text = self.text[len(delimiter) :]

    def read_until(self, *delimiters: str) -> Parse[tuple[str, str]]:
        """Consume a short text and the first of `delimiters` after it; return both."""
        symbols = {self._delimiters.by_text.get(d, d): d for d in delimiters}
        search_start, max_length = 0, max(map(len, symbols))
        while not (
            matches := [(position, s) for s in symbols if (position := self.text.find(s, search_start)) >= 0]
        ):
            search_start = max(len(self.text) - max_length, 0)
            yield from self.wait_for_input()
        end, symbol = min(matches)
        text, self.text = self.text[:end], self.text[end + len(symbol) :]
        return self._delimiters.restore_text(text), symbols[symbol]

    def stream_remaining(self, emit: TextCallback) -> Parse[None]:
        """Emit all remaining text."""
        while True:
            self._emit_prefix(len(self.text), emit)
            yield from self.wait_for_input()

    def stream_json_value(self, emit: TextCallback) -> Parse[None]:
        """Emit the next JSON object, array or string verbatim."""
        depth, in_string, position = 0, False, 0
        while True:
            if in_string:
                position = _STRING_BODY.match(self.text, position).end()  # type: ignore[union-attr]
                found = '"' if self.text.startswith('"', position) else ""
            else:
                syntax = _JSON_SYNTAX.search(self.text, position)
                position, found = (syntax.start(), syntax[0]) if syntax else (len(self.text), "")
            if not found:  # A trailing backslash is buffered until the escaped character arrives.
                self._emit_prefix(len(self.text) if self.has_ended else position, emit)
                position = 0
                yield from self.wait_for_input()
                continue
            position += 1
            in_string ^= found == '"'
            depth += (found in "[{") - (found in "]}")
            if depth <= 0 and not in_string:
                return self._emit_prefix(position, emit)

    def _emit_prefix(self, end: int, emit: TextCallback) -> None:
        if end:
            text, self.text = self.text[:end], self.text[end:]
            emit(self._delimiters.restore_text(text))
