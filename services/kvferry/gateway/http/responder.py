"""Sends one HTTP response and detects client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvferry.core.errors import RequestError
from kvferry.gateway.admission import RateLimitError
from kvferry.gateway.http.call import EventStream, JsonObject, encode_json

HEARTBEAT_INTERVAL_S = 10.0  # Keeps proxies from closing a stream that is queued or in prefill.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def make_json_response(value: Any, status: int = 200) -> Response:
    return Response(encode_json(value), status, media_type="application/json")


class HttpResponder:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._stream: EventStream | None = None
        self._has_started = False
        self._is_disconnected = False

    async def run(self, handler_result: Awaitable[Any]) -> None:
        """Send what `handler_result` returns. Cancel it if the client disconnects first."""
        task = asyncio.current_task()
        assert task is not None
        watcher = asyncio.create_task(self._cancel_on_disconnect(task))
        try:
            await self._send_response(await handler_result)
        except asyncio.CancelledError:
            if self._is_disconnected:
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()

    async def send_error(
        self, error: RequestError, format_error: Callable[[RequestError], JsonObject]
    ) -> None:
        if self._stream and self._has_started:
            await self._send({"type": "http.response.body", "body": self._stream.error_event(error)})
            return
        response = make_json_response(format_error(error), error.status)
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        if isinstance(error, RateLimitError):
            response.headers.update(
                {"retry-after": str(error.retry_after_s), "retry-after-ms": str(error.retry_after_ms)}
            )
        await response(self._scope, self._receive, self._send)

    async def _send_response(self, reply: Any) -> None:
        if not isinstance(reply, EventStream):
            response = reply if isinstance(reply, Response) else make_json_response(reply)
            await response(self._scope, self._receive, self._send)
            return
        self._stream, send = reply, self._send
        async with aclosing(reply.events) as events:
            async for data in events:
                if not self._has_started:
                    await self._start_stream()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    async def _start_stream(self) -> None:
        self._has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def _cancel_on_disconnect(self, task: asyncio.Task[Any]) -> None:
        while not self._is_disconnected:
            try:
                async with asyncio.timeout(HEARTBEAT_INTERVAL_S):
                    self._is_disconnected = (await self._receive())["type"] == "http.disconnect"
            except TimeoutError:
                if self._stream:
                    if not self._has_started:
                        await self._start_stream()
                    await self._send({"type": "http.response.body", "body": b":\n\n", "more_body": True})
        while task.cancel():  # redis-py can swallow a cancellation.
            await asyncio.sleep(0.1)
