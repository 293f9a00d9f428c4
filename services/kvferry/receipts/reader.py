"""The ledger reader, which is safe to use concurrently with writers."""

from collections.abc import Iterable, Iterator
from heapq import merge
from pathlib import Path
from typing import get_args
from zlib import crc32

import msgspec

from kvferry.core.telemetry import IntervalRecord
from kvferry.receipts.ledger import CHECKSUM_SUFFIX
from kvferry.receipts.ledger_files import parse_prune_marker
from kvferry.receipts.records import (
    LEDGER_VERSION,
    AnyRecord,
    DroppedRecords,
    OffloadRecord,
    ResponseRecord,
    TaskOutcome,
)

_CHECKSUM_BYTES = len(CHECKSUM_SUFFIX % 0)
_RECORD_TAGS = {record_type.__struct_config__.tag for record_type in get_args(AnyRecord)}
_decode = msgspec.json.Decoder(AnyRecord).decode


class LedgerError(Exception):
    """The ledger cannot be read at all."""


class _RecordHeader(msgspec.Struct):
    type: str
    version: int = LEDGER_VERSION


def list_run_directories(ledger: Path) -> list[Path]:
    """Return the run directories in `ledger`, oldest first."""
    return list(dict.fromkeys(path.parent for path in sorted(ledger.glob("*/*.jsonl"), key=lambda p: p.name)))


class LedgerReader:
    """Yield the records of the files or directories in `paths` in time order, without loading them all."""

    def __init__(self, paths: Iterable[Path]) -> None:
        files = {
            file.resolve() for path in paths for file in (path.rglob("*.jsonl") if path.is_dir() else [path])
        }
        self._files = sorted(files, key=lambda file: file.name)
        markers = (
            marker for directory in {file.parent for file in files} for marker in directory.glob("pruned-*")
        )
        self.complete_since_us = max(map(parse_prune_marker, markers), default=0)
        self.damaged_lines: list[str] = []  # FILE:LINE of each line with an invalid checksum.

    def __iter__(self) -> Iterator[AnyRecord]:
        return (
            record
            for _, record in merge(*map(self._read_timed_records, self._files), key=lambda pair: pair[0])
        )

    def _read_timed_records(self, file: Path) -> Iterator[tuple[int, AnyRecord]]:
        last_us = 0
        for line_number, line in enumerate(_read_complete_lines(file), 1):
            body = line[:-_CHECKSUM_BYTES]
            try:
                if line[-_CHECKSUM_BYTES:] != CHECKSUM_SUFFIX % crc32(body):
                    self.damaged_lines.append(f"{file}:{line_number}")
                elif record := _parse_record(line, is_first_line=line_number == 1):
                    last_us = get_record_time_us(record) or last_us
                    yield last_us, record
            except msgspec.MsgspecError as error:
                raise LedgerError(f"Cannot read {file}:{line_number}: {error}") from error


def get_record_time_us(record: AnyRecord) -> int:
    """Return the timestamp of `record`, or 0 if it describes the whole run."""
    match record:
        case ResponseRecord():
            return record.ended_us
        case IntervalRecord() | DroppedRecords():
            return record.end_us
        case TaskOutcome():
            return record.reported_us
        case OffloadRecord():
            return record.transfers[0].completion_us
    return 0


def _read_complete_lines(file: Path) -> Iterator[bytes]:
    """Yield the lines of `file`, except an unterminated last line, which was never acknowledged.

    The file is closed between reads, as a run may have thousands of files.
    """
    position, size = 0, 1  # A file that the merge has not reached buffers only one line.
    while True:
        try:
            with file.open("rb") as stream:
                stream.seek(position)
                lines = [line for line in stream.readlines(size) if line.endswith(b"\n")]
        except OSError as error:
            raise LedgerError(f"Cannot read {file}: {error.strerror}") from error
        if not lines:
            return
        position, size = position + sum(map(len, lines)), min(size * 16, 1 << 18)
        yield from lines


def _parse_record(line: bytes, is_first_line: bool) -> AnyRecord | None:
    """Decode `line`. Return None for a record type that a later release added."""
    if is_first_line and (version := msgspec.json.decode(line, type=_RecordHeader).version) != LEDGER_VERSION:
        raise msgspec.ValidationError(
            f"it has ledger version {version}, but this release reads version {LEDGER_VERSION}"
        )
    try:
        record: AnyRecord = _decode(line)
    except msgspec.ValidationError:
        if msgspec.json.decode(line, type=_RecordHeader).type in _RECORD_TAGS:
            raise
        return None
    return record
