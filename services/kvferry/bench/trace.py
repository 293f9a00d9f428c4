"""Request traces in Mooncake's format, with one JSON object per line and request."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kvferry.bench.workload import MAX_TOKENS, BenchConversation, BenchError, ConversationTurn, PromptPiece

MAX_LINE_CHARS = 1 << 24


class TraceRecord(Struct, frozen=True):
    timestamp: Annotated[float, Meta(ge=0, le=1e18)]  # The arrival time in milliseconds.
    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int]  # One per prompt block; equal ids denote equal prefixes.


def read_trace(path: Path, block_tokens: int, limit: int | None = None) -> list[TraceRecord]:
    """Return the first `limit` records of `path`, sorted by arrival time. A .gz file is decompressed."""
    try:
        records = list(islice(_parse_records(path, block_tokens), limit))
    except UnicodeError as error:
        raise BenchError(
            f"{path} is not UTF-8 text. If it is compressed, its name must end in .gz."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not records:
        raise BenchError(f"{path} contains no requests.")
    return sorted(records, key=lambda record: record.timestamp)


def _parse_records(path: Path, block_tokens: int) -> Iterator[TraceRecord]:
    decode = msgspec.json.Decoder(TraceRecord, strict=False).decode
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
            location = f"{path}, line {line_number}"
            if len(line) == MAX_LINE_CHARS:
                raise BenchError(f"{location}: the line has {MAX_LINE_CHARS:,} characters or more.")
            if line.isspace():
                continue
            try:
                record = decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise BenchError(f"{location}: {error}. A trace has one JSON object on each line.") from error
            num_blocks = math.ceil(record.input_length / block_tokens)
            if len(record.hash_ids) != num_blocks:
                raise BenchError(
                    f"{location}: {record.input_length} tokens make {num_blocks} blocks of "
                    f"{block_tokens}, but there are {len(record.hash_ids)} hash_ids. "
                    "Set the trace's block size with --trace-block."
                )
            yield record


def trace_to_conversations(
    records: Sequence[TraceRecord], block_tokens: int, speed: float
) -> list[BenchConversation]:
    """Convert each record to one request, sent at its arrival time regardless of earlier requests."""
    conversations = []
    for record in records:
        pieces = tuple(
            PromptPiece(f"block {block}", min(block_tokens, record.input_length - index * block_tokens))
            for index, block in enumerate(record.hash_ids)
        )
        arrival_s = (record.timestamp - records[0].timestamp) / 1000 / speed
        conversations.append(
            BenchConversation((), (ConversationTurn(arrival_s, pieces, max(1, record.output_length)),))
        )
    return conversations
