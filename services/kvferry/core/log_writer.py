"""Writing log lines from a background thread, so that a full pipe blocks no caller."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_MAX_BUFFERED_BYTES = 8 << 20
_FLUSH_TIMEOUT_S = 1.0


class LogWriter:
    """Buffers lines for a file descriptor, and drops new ones while `max_bytes` are waiting.

    `describe_loss` formats a count of dropped lines as the line that is written instead of them.
    """

    def __init__(
        self, descriptor: int, describe_loss: Callable[[int], str], max_bytes: int = _MAX_BUFFERED_BYTES
    ) -> None:
        self._descriptor = descriptor
        self._describe_loss = describe_loss
        self._max_bytes = max_bytes
        self._lines: deque[bytes] = deque()
        self._buffered_bytes = 0  # Includes the line that is being written.
        self._dropped_count = 0
        self._condition = threading.Condition()
        threading.Thread(target=self._write_forever, name="log-writer", daemon=True).start()

    def write_line(self, text: str) -> None:
        with self._condition:
            if self._buffered_bytes >= self._max_bytes:
                self._dropped_count += 1
            else:
                self._enqueue(text)

    def flush(self) -> None:
        """Wait until every line is written, or until none has been for `_FLUSH_TIMEOUT_S`."""
        with self._condition:
            while self._buffered_bytes and self._condition.wait(_FLUSH_TIMEOUT_S):
                pass

    def _enqueue(self, text: str) -> None:
        line = f"{text}\n".encode(errors="backslashreplace")
        self._lines.append(line)
        self._buffered_bytes += len(line)
        self._condition.notify_all()

    def _write_forever(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._lines)
                chunk = self._take_chunk()
            with suppress(OSError):  # the reader has closed the pipe, or the disk is full
                self._write_fully(chunk)
            with self._condition:
                self._buffered_bytes -= len(chunk)
                if self._dropped_count and self._buffered_bytes < self._max_bytes:
                    self._enqueue(self._describe_loss(self._dropped_count))
                    self._dropped_count = 0
                self._condition.notify_all()

    def _take_chunk(self) -> bytes:
        """Remove whole lines of up to PIPE_BUF bytes in total, which a pipe writes atomically."""
        chunk = self._lines.popleft()
        while self._lines and len(chunk) + len(self._lines[0]) <= select.PIPE_BUF:
            chunk += self._lines.popleft()
        return chunk

    def _write_fully(self, chunk: bytes) -> None:
        while chunk:
            try:
                chunk = chunk[os.write(self._descriptor, chunk) :]
            except BlockingIOError:  # another process has set O_NONBLOCK on the pipe
                select.select([], [self._descriptor], [])
