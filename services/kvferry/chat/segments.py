"""Substitution of a request's shared segments for the `{{name}}` placeholders in its messages."""

import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

from kvferry.chat.encoder import CacheScope, PromptEncoder, make_context_overflow_error
from kvferry.chat.tokenizer import ChatTokenizer, TextChunk, TokenizerInput
from kvferry.core.errors import RequestError
from kvferry.core.segments import DecodedSegmentSource, Reuse, SegmentPlan, SegmentSpan

MAX_SEGMENTS = 64
MAX_SEGMENT_TOKENS = 8192  # Per reused segment; matching needs quadratic time and memory.
MAX_PLACEHOLDER_OPENERS = 100_000  # Each "{{" is matched against every name, without interruption.
LEAD_IN_PLACEHOLDER = "{{lead}}"
_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Segment(Struct, frozen=True, forbid_unknown_fields=True):
    """Text that several agents' prompts hold. Set one field."""

    text: str | None = None
    response_id: Annotated[str | None, Meta(description="Stands for that response's answer.")] = None


class SegmentContent(Struct, frozen=True):
    """The text of a response's first choice, with its output tokens if they decode to exactly that text."""

    text: str
    tokens: bytes = b""
    decoded: DecodedSegmentSource | None = None


def check_segment_count(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise RequestError(f"segments has {count} entries; the limit is {MAX_SEGMENTS}", param="segments")


def check_segments(segments: dict[str, Segment], reuse: Reuse | None) -> None:
    check_segment_count(len(segments))
    for name, segment in segments.items():
        if not _NAME_PATTERN.fullmatch(name):
            raise RequestError("a segment's name takes 1 to 64 of A-Z, a-z, 0-9 and _.-", param="segments")
        if (segment.text is None) == (segment.response_id is None):
            raise RequestError(f"segment {name} needs either text or a response_id", param="segments")
    for name, maximum in (("max_distance", 2), ("max_entropy", 1)):
        if reuse and not 0 <= getattr(reuse, name) <= maximum:
            raise RequestError(f"segment_reuse.{name} must be between 0 and {maximum}", param="segment_reuse")


class SegmentSplicer:
    """Tokenize prompts with segments. `parts` alternates: text, control token, text, ..., text."""

    def __init__(self, tokenizer: ChatTokenizer, encoder: PromptEncoder) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder

    async def encode(
        self, parts: list[str], contents: dict[str, SegmentContent], scope: CacheScope, limit: int | None
    ) -> tuple["array[int]", list[SegmentSpan]]:
        """Return the prompt's tokens and the spans of its segments.

        Each segment is tokenized separately, so that it has the same tokens in every prompt. It is never
        searched for placeholders or control tokens.
        """
        split_prompt, encode = self._tokenizer.split_prompt, self._encoder.encode
        literals, names = _split_at_placeholders(parts, contents) if contents else ([parts], [])
        tokens, spans = await encode(split_prompt(literals[0]), scope, limit), []
        for name, following in zip(names, literals[1:], strict=True):
            if limit is not None and len(tokens) > limit:
                raise make_context_overflow_error(f"at least {len(tokens)}", limit)
            content, start = contents[name], len(tokens)
            tokens += array("i", content.tokens) or await encode(
                _mark_not_first(split_prompt([content.text])), scope, limit
            )
            spans.append(SegmentSpan(name, start, len(tokens), content.decoded))
            tokens += await encode(_mark_not_first(split_prompt(following)), scope, limit)
        return tokens, [span for span in spans if 0 < span.start < span.end < len(tokens)]

    async def build_plan(self, reuse: Reuse, spans: list[SegmentSpan], lead_in: list[str]) -> SegmentPlan:
        """Return the plan. `lead_in` is the prompt for one message containing `LEAD_IN_PLACEHOLDER`."""
        for span in spans:
            if (length := span.end - span.start) > MAX_SEGMENT_TOKENS:
                message = (
                    f"segment {span.name} has {length} tokens; "
                    f"split it into segments of at most {MAX_SEGMENT_TOKENS}"
                )
                raise RequestError(message, param="segments")
        (before, _), _ = _split_at_placeholders(lead_in, {"lead"})
        tokens = await self._encoder.encode(self._tokenizer.split_prompt(before), ("", ""))
        return SegmentPlan(reuse=reuse, spans=spans, lead=tokens.tobytes())

    def extract_content(self, text: str, output: list[int], request_id: str, worker: str) -> SegmentContent:
        """Locate `text` in the `output` tokens, which may also have reasoning, calls and stop strings."""
        pieces, text_bytes = [self._tokenizer.token_bytes(token) for token in output], text.encode()
        index_by_offset = {
            offset: index for index, offset in enumerate(accumulate(map(len, pieces), initial=0))
        }
        offset = b"".join(pieces).rfind(text_bytes)
        if offset not in index_by_offset or offset + len(text_bytes) not in index_by_offset:
            return SegmentContent(text)
        tokens = array("i", output[index_by_offset[offset] : index_by_offset[offset + len(text_bytes)]])
        if not set(tokens).isdisjoint(self._tokenizer.control_ids.values()):
            return SegmentContent(text)
        return SegmentContent(
            text, tokens.tobytes(), DecodedSegmentSource(request_id, index_by_offset[offset], worker)
        )


def _split_at_placeholders(parts: list[str], contents: Collection[str]) -> tuple[list[list[str]], list[str]]:
    """Return the text between placeholders, each in the form of `parts`, and the placeholder names."""
    if sum(part.count("{{") for part in parts) > MAX_PLACEHOLDER_OPENERS:
        message = f"with segments, the messages may contain {{{{ at most {MAX_PLACEHOLDER_OPENERS} times"
        raise RequestError(message, code="too_many", param="messages")
    placeholder = re.compile(r"\{\{(" + "|".join(map(re.escape, contents)) + r")\}\}")
    literals: list[list[str]] = [[]]
    names: list[str] = []
    for part in parts:
        first, *rest = placeholder.split(part, len(contents) + 1)
        literals[-1].append(first)
        names += rest[::2]
        literals += ([text] for text in rest[1::2])
    counts = Counter(names)
    for name in contents:
        if counts[name] != 1:
            frequency = "more than once" if name in names else "nowhere"
            message = f"{{{{{name}}}}} must occur once in the messages, but it occurs {frequency}"
            raise RequestError(message, param="segments")
    return literals, names


def _mark_not_first(pieces: Iterable[TokenizerInput]) -> Iterable[TokenizerInput]:
    """Clear `is_first` on `pieces`, which do not begin the prompt."""
    return (piece if isinstance(piece, int) else TextChunk(piece.text) for piece in pieces)
