"""Logging as text or as JSON lines, the same in every process of a cluster."""

import json
import logging
import os
from contextvars import Context, ContextVar, copy_context
from datetime import UTC, datetime
from functools import cache
from typing import Literal, NoReturn

from kvferry.core.log_writer import LogWriter

LogFormat = Literal["text", "json"]
LOG_FORMAT_ENV_VAR = "KVFERRY_LOG_FORMAT"  # Child processes inherit the format through this variable.
_STDOUT, _STDERR = 1, 2
_TEXT_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

# The id of the current task's response. On a worker it is the sequence's id, which has that id as its prefix.
current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def create_request_context(request_id: str) -> Context:
    """Return a context for a task whose log lines belong to the request `request_id`."""
    context = copy_context()
    context.run(current_request_id.set, request_id)
    return context


class JsonFormatter(logging.Formatter):
    """Formats records as JSON lines. `extra={"fields": {...}}` adds keys."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "request_id": current_request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def is_json_logging() -> bool:
    return os.environ.get(LOG_FORMAT_ENV_VAR) == "json"


class NonBlockingHandler(logging.Handler):
    """Formats in the caller's thread and context, and leaves the write to a `LogWriter`."""

    def __init__(self, descriptor: int, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self.writer = LogWriter(descriptor, self._describe_loss)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.writer.write_line(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self.writer.flush()

    def _describe_loss(self, line_count: int) -> str:
        message = f"Dropped {line_count} log lines, because the log was not being read."
        return self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None))


@cache
def _get_handler(descriptor: int) -> NonBlockingHandler:
    return NonBlockingHandler(
        descriptor, JsonFormatter() if is_json_logging() else logging.Formatter(_TEXT_FORMAT)
    )


def print_status(message: str, prefix: str = "", level: int = logging.INFO, to_stdout: bool = False) -> None:
    """Print a status message to the terminal, or log it if JSON logging is enabled."""
    if is_json_logging():
        logging.getLogger("kvferry").log(level, "%s", message.strip())
    else:
        writer = _get_handler(_STDOUT if to_stdout else _STDERR).writer
        writer.write_line(prefix + message)
        writer.flush()


def configure_logging() -> None:
    """Install the log handler. JSON logging also enables level INFO, which has a line per response."""
    logging.basicConfig(handlers=[_get_handler(_STDERR)], force=is_json_logging())
    logging.captureWarnings(True)
    if is_json_logging():
        # Ray forwards the workers' log lines, and must not alter them.
        os.environ.update(RAY_DISABLE_WORKER_LOG_PREFIX="1", RAY_DEDUP_LOGS="0")
        logging.getLogger("kvferry").setLevel(logging.INFO)


def flush_and_exit(status: int) -> NoReturn:
    """Call `os._exit` after the buffered log lines are written, or after the flush times out."""
    _get_handler(_STDERR).flush()
    os._exit(status)
