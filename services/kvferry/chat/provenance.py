"""Strings that record the source of each character through a template's string operations.

A `TrackedText` has the same characters and behaviour as the equal `str`. A plain `str` counts as client
text, so an operation that loses the spans can never turn client text into a control token.
"""

import re
import secrets
import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any, SupportsIndex

from markupsafe import Markup

TEMPLATE_SOURCE = 0  # the template or the server: the only source of control tokens
CLIENT_SOURCE = 1  # client text without an id of its own; higher ids identify a message, call or tool

_SPAN = struct.Struct("II")  # length, source
_SPAN_BYTES, _pack_span = _SPAN.size, _SPAN.pack
_to_plain = str.__str__
_PLACEHOLDER = f"{secrets.randbits(64):020}"  # digits survive case mapping and escaping


class TrackedText(str):
    """A `str` with provenance. It adds no public attribute, so a template cannot distinguish the two."""

    __slots__ = ("_spans",)
    _spans: bytes  # packed (length, source) pairs whose lengths sum to len(self)

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concatenate((self, other)) if type(other) in _TEXT_TYPES else NotImplemented

    def __radd__(self, other: str) -> str:
        return concatenate((other, self)) if type(other) in _TEXT_TYPES else NotImplemented

    def __mul__(self, count: SupportsIndex) -> str:
        return _create_text(str.__mul__(self, count), self._spans * count)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> Any:
        if isinstance(values, tuple):
            return call_tracked(lambda text, *items: text % items, self, *values)
        return call_tracked(str.__mod__, self, values)

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = str.__getitem__(self, key)
        if not isinstance(key, slice):
            return _extract(self, text, key.__index__() % len(self))
        start, _, step = key.indices(len(self))
        return _extract(self, text, start) if step == 1 else call_tracked(lambda whole: whole[key], self)

    def strip(self, characters: str | None = None, /) -> str:
        text = str.strip(self, characters)
        if len(text) == len(self):
            return self
        return _extract(self, text, len(self) - len(str.lstrip(self, characters)))

    def lstrip(self, characters: str | None = None, /) -> str:
        text = str.lstrip(self, characters)
        return _extract(self, text, len(self) - len(text))

    def rstrip(self, characters: str | None = None, /) -> str:
        return _extract(self, str.rstrip(self, characters), 0)

    def removeprefix(self, prefix: str, /) -> str:
        text = str.removeprefix(self, prefix)
        return _extract(self, text, len(self) - len(text))

    def removesuffix(self, suffix: str, /) -> str:
        return _extract(self, str.removesuffix(self, suffix), 0)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _locate_pieces(self, str.split(self, sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _locate_pieces(self, str.rsplit(self, sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> list[str]:
        return _locate_pieces(self, str.splitlines(self, keepends), 0)

    def partition(self, separator: str, /) -> Any:
        return tuple(_locate_pieces(self, str.partition(self, separator), 0))

    def rpartition(self, separator: str, /) -> Any:
        return tuple(_locate_pieces(self, str.rpartition(self, separator), 0))

    def join(self, items: Iterable[str], /) -> str:
        return concatenate([piece for item in items for piece in (self, item)][1:])

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        if not old:
            return call_tracked(str.replace, self, old, new, count)  # type: ignore[no-any-return]
        return track_value(new).join(self.split(old, count)) if old in self else self


def _track_method(name: str) -> None:
    method = getattr(str, name)
    setattr(TrackedText, name, lambda *args, **kwargs: call_tracked(method, *args, **kwargs))


for _name in ("capitalize", "casefold", "lower", "swapcase", "title", "upper"):
    _track_method(_name)
for _name in ("center", "expandtabs", "ljust", "rjust", "zfill"):
    _track_method(_name)

_TEXT_TYPES = frozenset((str, TrackedText))


class _TrackedMarkup(Markup):
    """The result of the `safe` filter, which must remain `Markup` to behave as in transformers."""

    _spans: bytes


def track_text(text: str, source: int) -> TrackedText:
    """Attribute all of `text` to `source`."""
    tracked = TrackedText(text if type(text) is str else _to_plain(text))
    tracked._spans = _pack_span(len(text), source)
    return tracked


def trust_text(text: str) -> TrackedText:
    """Attribute the server's own `text` to the template, so that it may yield control tokens."""
    return track_text(text, TEMPLATE_SOURCE)


def track_value(value: Any) -> TrackedText:
    """Return `str(value)`. Integers are trusted, for tokens such as `'<extra_' ~ loop.index ~ '>'`."""
    if type(value) is TrackedText:
        return value
    if type(value) is _TrackedMarkup and hasattr(value, "_spans"):
        return _create_text(_to_plain(value), value._spans)
    return track_text(str(value), TEMPLATE_SOURCE if type(value) is int else CLIENT_SOURCE)


def mark_safe(value: Any) -> Markup:
    text = track_value(value)
    markup = _TrackedMarkup(_to_plain(text))
    markup._spans = text._spans
    return markup


def concatenate(pieces: Iterable[str]) -> TrackedText:
    """Return `"".join(pieces)` with provenance."""
    pieces = pieces if type(pieces) is tuple else tuple(pieces)
    text = TrackedText("".join(pieces))
    text._spans = b"".join(
        [piece._spans if type(piece) is TrackedText else track_value(piece)._spans for piece in pieces]
    )
    return text


def add_operands(operands: tuple[Any, ...]) -> Any:
    """Return the sum of `operands`, without creating intermediate strings."""
    return concatenate(operands) if _TEXT_TYPES.issuperset(map(type, operands)) else reduce(add, operands)


def get_spans(text: TrackedText) -> tuple["array[int]", "array[int]"]:
    """Return the length and the source of each span of `text`."""
    numbers = array("I", text._spans)
    return numbers[::2], numbers[1::2]


def find_template_ranges(text: TrackedText) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each maximal range of `text` that has no client character."""
    start = end = 0
    for length, source in zip(*get_spans(text), strict=True):
        if source != TEMPLATE_SOURCE and length:
            if start < end:
                yield start, end
            start = end + length
        end += length
    if start < end:
        yield start, end


def track_derived_text(text: str, inputs: Iterable[TrackedText]) -> TrackedText:
    """Attribute `text` to the client, and record the sources of `inputs` as empty spans."""
    sources = dict.fromkeys(array("I", b"".join([value._spans for value in inputs]))[1::2])
    spans = b"".join([_pack_span(0, source) for source in sources])
    return _create_text(text, spans + _pack_span(len(text), CLIENT_SOURCE))


def call_tracked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call any string function, and attribute its result.

    `function` is called a second time with placeholders instead of all client text. Only characters of
    that second result are attributed to the template, so no client text can have produced them.
    """

    def call_with(convert: Callable[[Any], Any]) -> Any:
        return function(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    result = call_with(lambda value: _to_plain(value) if type(value) is TrackedText else value)
    if type(result) is not str:
        return result
    client_pieces: list[TrackedText] = []

    def mask_client_text(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float):
            return value
        text, masked, offset = track_value(value), [], 0
        extract = _create_extractor(text)
        for start, end in [*find_template_ranges(text), (len(text), len(text))]:
            if offset < start:
                masked.append(f"{_PLACEHOLDER}{len(client_pieces):08}")
                client_pieces.append(extract(str.__getitem__(text, slice(offset, start)), offset))
            masked.append(str.__getitem__(text, slice(start, end)))
            offset = end
        return "".join(masked)

    literals, inputs = ["", ""], client_pieces
    with suppress(Exception):  # a placeholder may be invalid where the client's value was not
        parts = re.split(rf"{_PLACEHOLDER}(\d{{8}})", call_with(mask_client_text))
        literals, inputs = parts[::2], [client_pieces[int(index)] for index in parts[1::2]]
        pieces = [
            piece for pair in zip(map(trust_text, literals), [*inputs, ""], strict=True) for piece in pair
        ]
        if (candidate := concatenate(pieces)) == result:
            return candidate
    return _align_literals(result, literals, inputs or client_pieces)


def _align_literals(result: str, literals: list[str], inputs: list[TrackedText]) -> TrackedText:
    """Attribute `result`, which is `literals` with transformed `inputs` between them.

    A literal is attributed to the template only if exactly one offset is possible for it.
    """
    if len(literals) != len(inputs) + 1 or not inputs:
        return track_derived_text(result, inputs)
    first, *inner, last = literals
    low, high = len(first), len(result) - len(last)
    if not (low <= high and result.startswith(first) and result.endswith(last)):
        return track_derived_text(result, inputs)
    rightmost, end = [], high
    for literal in reversed(inner):
        if (end := result.rfind(literal, low, end)) < 0:
            return track_derived_text(result, inputs)
        rightmost.append(end)
    pieces, pending, consumed, search_start = [trust_text(first)], inputs[:1], low, low
    for literal, latest, following in zip(inner, reversed(rightmost), inputs[1:], strict=True):
        earliest = result.find(literal, search_start)
        search_start = earliest + len(literal)
        if earliest == latest:
            pieces += track_derived_text(result[consumed:earliest], pending), trust_text(literal)
            pending, consumed = [], search_start
        pending.append(following)
    return concatenate([*pieces, track_derived_text(result[consumed:high], pending), trust_text(last)])


def _create_text(text: str, spans: bytes) -> TrackedText:
    tracked = TrackedText(text)
    tracked._spans = spans
    return tracked


def _extract(whole: TrackedText, text: str, start: int) -> TrackedText:
    """Attribute `text`, which is the substring of `whole` at `start`."""
    if len(text) == len(whole):
        return whole
    if text and len(whole._spans) == _SPAN_BYTES:
        return track_text(text, _SPAN.unpack(whole._spans)[1])
    return _create_extractor(whole)(text, start)


def _create_extractor(whole: TrackedText) -> Callable[[str, int], TrackedText]:
    """Return a function like `_extract` for many substrings of `whole`, each at logarithmic cost."""
    lengths, sources = get_spans(whole)
    ends = list(accumulate(lengths))

    def extract(text: str, start: int) -> TrackedText:
        if not text:
            return _create_text("", b"")
        end = start + len(text)
        first, last = bisect_right(ends, start), bisect_right(ends, end - 1)
        if first == last:
            return track_text(text, sources[first])
        head = _pack_span(ends[first] - start, sources[first])
        middle = whole._spans[(first + 1) * _SPAN_BYTES : last * _SPAN_BYTES]
        return _create_text(text, head + middle + _pack_span(end - ends[last - 1], sources[last]))

    return extract


def _locate_pieces(whole: TrackedText, pieces: Sequence[str], separator_length: int) -> list[str]:
    """Attribute `pieces`, which are in order in `whole` with separators or whitespace between them."""
    extract, offset = _create_extractor(whole), 0
    located: list[str] = []
    for piece in pieces:
        offset = str.find(whole, piece, offset)
        located.append(extract(_to_plain(piece), offset))
        offset += len(piece) + separator_length
    return located
