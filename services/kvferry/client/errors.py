"""The exception that a failed call raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc


class CallError(Exception):
    """A failed call. `code` is the server's stable error code, and `param` the invalid field, if known.

    `retry_after_s` is set if the same call may succeed after that many seconds.
    """

    def __init__(
        self,
        status: grpc.StatusCode,
        message: str,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(status, message, code, param, retry_after_s)
        self.retry_after_s = retry_after_s
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    def __str__(self) -> str:
        return f"{self.status.name}: {self.message}"


@contextmanager
def call_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        pairs: Any = error.trailing_metadata() or ()
        trailers = {name: str(value) for name, value in pairs}
        code, param = trailers.get("kvferry-code"), trailers.get("kvferry-param")
        wait_ms = trailers.get("retry-after-ms", "")
        wait_s = int(wait_ms) / 1000 if wait_ms.isdecimal() else None
        raise CallError(error.code(), error.details() or "", code, param, wait_s) from None
