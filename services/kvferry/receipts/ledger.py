"""The ledger writer, which appends one checksummed JSON record per line.

After start-up only a background thread writes, so a slow or full disk blocks no request.
"""

import errno
import fcntl
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import msgspec

from kvferry.core.errors import StartupError
from kvferry.core.telemetry import LedgerRecord
from kvferry.core.trace import now_us
from kvferry.receipts.ledger_files import LedgerConfig as LedgerConfig
from kvferry.receipts.ledger_files import LedgerFileWriter, prune_ledger
from kvferry.receipts.records import DroppedRecords

logger = logging.getLogger(__name__)

CHECKSUM_SUFFIX = b',"crc32":"%08x"}\n'  # The CRC covers the bytes of the line before this suffix.
MAX_PENDING_BYTES = 64 << 20
_BATCH_BYTES = 64 << 10
_BATCH_INTERVAL_S = 0.05  # Writes without a waiter are batched: a wake-up costs more than a record.
_SYNC_INTERVAL_S = 1.0
_PRUNE_INTERVAL_S = 60
_MAX_WRITE_RETRIES = 60  # Retries are 1 s apart; after that, records are dropped, which raises an alert.
_CLOSE_TIMEOUT_S = 5.0
_PendingLine = tuple[bytes, Future[None] | None]
_encode = msgspec.json.Encoder().encode


def encode_line(record: LedgerRecord) -> bytes:
    body = _encode(record)[:-1]
    return body + CHECKSUM_SUFFIX % crc32(body)


class LedgerWriter:
    """Append records from one caller thread, and write them on a background thread.

    `get_header_records` returns the records that start each file, so that no file depends on an older
    one. It is called from the background thread.
    """

    def __init__(
        self, config: LedgerConfig, run_id: str, get_header_records: Callable[[], Iterable[LedgerRecord]]
    ) -> None:
        self._config, self._run_id = config, run_id
        self._pending_lines: deque[_PendingLine] = deque()
        self._num_queued_bytes = self._num_dequeued_bytes = 0  # Each has one writer thread, so needs no lock.
        self._dropped_records: DroppedRecords | None = None
        self._num_failures = 0  # Consecutive write failures.
        self._is_closing = False
        # Every gateway receives the worker reports. Only one per ledger directory records them.
        self.is_primary_writer = False
        self._wake_event = threading.Event()
        self._file_writer = LedgerFileWriter(
            config, run_id, lambda: b"".join(map(encode_line, get_header_records()))
        )
        self._lock_fd: int | None = None
        try:
            self._file_writer.open()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise StartupError(f"Cannot write the ledger in {config.directory}: {error}") from error
            logger.error("Cannot write the ledger, so its records are buffered in memory: %s", error)
        self._try_become_primary()
        self._thread = threading.Thread(target=self._run_writer_loop, name="ledger", daemon=True)
        self._thread.start()

    def append(self, record: LedgerRecord, written: Future[None] | None = None) -> bool:
        """Enqueue `record`. Return False if the queue is full or writes keep failing.

        `written` completes once the record is on disk, and cancelling it withdraws the record. A rejected
        record with `written` is not counted as dropped, because the caller reports the failure.
        """
        pending_bytes = self._num_queued_bytes - self._num_dequeued_bytes
        if self._is_closing or pending_bytes > MAX_PENDING_BYTES or self._num_failures > _MAX_WRITE_RETRIES:
            if written is None:
                self._dropped_records = dropped = self._dropped_records or DroppedRecords(
                    run_id=self._run_id, start_us=now_us()
                )
                dropped.end_us, dropped.records = now_us(), dropped.records + 1
            return False
        self._enqueue_dropped_records()
        self._enqueue_record(record, written)
        if written:
            self._wake_event.set()
        return True

    def close(self) -> None:
        if self._is_closing:
            return
        self._enqueue_dropped_records()
        self._is_closing = True
        self._wake_event.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._pending_lines:
            logger.error("%d records are lost, as the ledger could not be written.", len(self._pending_lines))

    def _enqueue_record(self, record: LedgerRecord, written: Future[None] | None = None) -> None:
        line = encode_line(record)
        self._num_queued_bytes += len(line)
        self._pending_lines.append((line, written))

    def _enqueue_dropped_records(self) -> None:
        if self._dropped_records:
            self._enqueue_record(self._dropped_records)
            self._dropped_records = None

    def _run_writer_loop(self) -> None:
        synced_at = pruned_at = -math.inf
        is_closing = False
        while not is_closing:
            self._wake_event.wait(_SYNC_INTERVAL_S if self._num_failures else _BATCH_INTERVAL_S)
            self._wake_event.clear()
            is_closing, now = self._is_closing, time.monotonic()
            self._try_become_primary()
            try:
                self._write_pending_lines()
                if is_closing or now - synced_at >= _SYNC_INTERVAL_S:
                    self._file_writer.sync()
                    synced_at = now
                self._num_failures = 0
            except OSError as error:
                logger.error("Cannot write the ledger: %s", error)
                self._num_failures += 1
            if self._file_writer.has_rotated or now - pruned_at > _PRUNE_INTERVAL_S:
                self._file_writer.has_rotated, pruned_at = False, now
                try:
                    prune_ledger(self._config)
                except OSError as error:
                    logger.error("Cannot prune the ledger: %s", error)
        self._file_writer.close()
        if self._lock_fd is not None:
            os.close(self._lock_fd)

    def _try_become_primary(self) -> None:
        with suppress(OSError):
            if self._lock_fd is None:
                lock_path = Path(self._config.directory, self._run_id, "scribe")
                self._lock_fd = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            if not self.is_primary_writer:
                fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.is_primary_writer = True

    def _write_pending_lines(self) -> None:
        """Write the queue. A failed batch is retried, so readers must deduplicate records."""
        num_remaining = len(self._pending_lines)
        while num_remaining:
            batch, size = list[_PendingLine](), 0
            while len(batch) < num_remaining and size < min(_BATCH_BYTES, self._file_writer.max_file_bytes):
                batch.append(self._pending_lines[len(batch)])
                size += len(batch[-1][0])
            self._file_writer.write(
                b"".join(line for line, future in batch if not (future and future.cancelled()))
            )
            if any(future for _, future in batch):
                self._file_writer.sync()
            self._num_dequeued_bytes, num_remaining = (
                self._num_dequeued_bytes + size,
                num_remaining - len(batch),
            )
            for _, future in batch:
                self._pending_lines.popleft()
                if future and future.set_running_or_notify_cancel():
                    future.set_result(None)
