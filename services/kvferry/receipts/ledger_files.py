"""Creation, rotation and pruning of the ledger files, `DIRECTORY/RUN/TIME-RANDOM.jsonl`.

Each file has one writer and is never reopened, so a crash can truncate only its last line.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from kvferry.core.disk_space import sync_directory
from kvferry.core.trace import now_us

_MAX_FILE_BYTES = 64 << 20
_MAX_FILE_AGE_S = 3600


class LedgerConfig(Struct, frozen=True, kw_only=True):
    directory: str
    days: float = 30
    gb: float = 10  # The size limit over all runs.


class LedgerFileWriter:
    """Write one process's files. A failed write may leave a partial line, so it forces a rotation."""

    def __init__(self, config: LedgerConfig, run_id: str, get_header: Callable[[], bytes]) -> None:
        self.max_file_bytes = min(_MAX_FILE_BYTES, config.gb * 2**30 / 16)
        self.has_rotated = False
        self._directory, self._get_header = Path(config.directory, run_id), get_header
        self._size = self._synced_size = 0
        self._opened_at, self._has_partial_write = 0.0, False
        self._file: int | None = None

    def open(self) -> int:
        """Create the first file, unless it exists."""
        if self._file is None:
            self._file = self._create_file()
        return self._file

    def write(self, data: bytes) -> None:
        file = self.open()
        if (
            self._has_partial_write
            or self._size > self.max_file_bytes
            or time.monotonic() - self._opened_at > _MAX_FILE_AGE_S
        ):
            old_file, file = file, self._create_file()
            self._file, self.has_rotated = file, True
            try:
                os.fsync(old_file)
            finally:
                os.close(old_file)
        self._has_partial_write = True
        _write_all(file, data)
        self._has_partial_write, self._size = False, self._size + len(data)

    def sync(self) -> None:
        if self._file is not None and self._size != self._synced_size:
            os.fsync(self._file)
            if not self._synced_size:  # A new file's directory entry must also be durable.
                for directory in (self._directory, self._directory.parent):
                    sync_directory(directory)
            self._synced_size = self._size

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def _create_file(self) -> int:
        for directory in (self._directory.parent, self._directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._directory / f"{now_us()}-{secrets.token_hex(4)}.jsonl"
        header = self._get_header()
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        with suppress(OSError):  # Not every file system supports locks.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # `prune_ledger` skips locked files.
        try:
            _write_all(file, header)
        except OSError:
            os.close(file)
            path.unlink()  # Otherwise each attempt on a full disk would leave an empty file.
            raise
        self._size, self._synced_size = len(header), 0
        self._opened_at, self._has_partial_write = time.monotonic(), False
        return file


def _write_all(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]


def prune_ledger(config: LedgerConfig) -> None:
    """Delete files beyond `config.days` or `config.gb`, oldest first, except those open for writing."""
    files = []
    for path in Path(config.directory).glob("*/[0-9]*-*.jsonl"):
        with suppress(FileNotFoundError):  # Another gateway may prune concurrently.
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    excess_bytes, min_mtime = (
        sum(size for _, size, _ in files) - config.gb * 2**30,
        time.time() - config.days * 86400,
    )
    for mtime, size, path in sorted(files):
        if mtime >= min_mtime and excess_bytes <= 0:
            break
        with suppress(FileNotFoundError, BlockingIOError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if any(other != path for other in path.parent.glob("*.jsonl")):
                _write_prune_marker(path.parent, mtime)
                path.unlink()
            else:
                for remaining_path in path.parent.iterdir():
                    remaining_path.unlink()
                path.parent.rmdir()
            excess_bytes -= size


def _write_prune_marker(directory: Path, mtime: float) -> None:
    """Record in a marker file's name the time from which the run's records are complete."""
    old_markers = list(directory.glob("pruned-*"))
    until_us = max([int(mtime * 1e6) + 1, *map(parse_prune_marker, old_markers)])
    (directory / f"pruned-{until_us}").touch()
    for marker in old_markers:
        if parse_prune_marker(marker) < until_us:
            marker.unlink(missing_ok=True)


def parse_prune_marker(marker: Path) -> int:
    return int(marker.name.removeprefix("pruned-"))
