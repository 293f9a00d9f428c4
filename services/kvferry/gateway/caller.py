"""Parses the caller's task ID, user agent and trace context from HTTP headers or gRPC metadata."""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from kvferry.core import logs
from kvferry.core.errors import RequestError

_NAME_PATTERN = re.compile(r"[!-~]([ -~]{0,126}[!-~])?")
_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)
_MAX_HARNESS_CHARS = 200

# The headers of the current task's call. They are parsed only if the call starts a generation.
_headers: ContextVar[Mapping[str, Any]] = ContextVar("headers")


class CallerInfo(NamedTuple):
    task_id: str | None
    harness: str | None
    trace_id: str | None
    trace_context: dict[str, str]


def set_call_context(headers: Mapping[str, Any]) -> None:
    _headers.set(headers)
    logs.current_request_id.set(None)  # A pipelined call inherits the previous call's context.


def check_name(value: str, param: str) -> str:
    if not _NAME_PATTERN.fullmatch(value):
        message = f"`{param}` must be 1 to 128 printable ASCII characters, without a space at either end."
        raise RequestError(message, param=param)
    return value


def get_caller_info() -> CallerInfo:
    """Parse the current call's headers. A malformed `traceparent` is ignored, as W3C requires."""
    get_header = _headers.get({}).get
    task_id, parent = get_header("x-task-id"), _TRACEPARENT_PATTERN.fullmatch(get_header("traceparent", ""))
    return CallerInfo(
        task_id=None if task_id is None else check_name(task_id, "X-Task-Id"),
        harness=get_header("user-agent", "")[:_MAX_HARNESS_CHARS] or None,
        trace_id=parent[1] if parent else None,
        trace_context={"traceparent": parent[0], "tracestate": get_header("tracestate", "")}
        if parent
        else {},
    )
