"""Adds the header size limit and the timeouts that uvicorn's HTTP connections lack."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvferry.gateway import limits

MAX_HEADER_BYTES = 64 << 10


class BoundedHttpProtocol(HttpToolsProtocol):
    """Closes the connection if its headers are too large, or if receiving or sending times out."""

    _receive_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None
    _num_unparsed_bytes = 0  # Bytes received since the last complete headers or body chunk.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_receive_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timers(self._receive_timer, self._send_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self.cycle and self.cycle.response_complete:  # Any byte cancels uvicorn's keep-alive timer.
            self._start_receive_timer()
        self._num_unparsed_bytes += len(data)
        super().data_received(data)
        if self._num_unparsed_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._start_receive_timer()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._num_unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        _cancel_timers(self._receive_timer)
        self._receive_timer = None
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete:  # After an early rejection, no keep-alive timer runs.
            self._start_receive_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timer = self.loop.call_later(limits.CLIENT_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel_timers(self._send_timer)
        super().resume_writing()

    def _start_receive_timer(self) -> None:
        if self._receive_timer is None:
            self._receive_timer = self.loop.call_later(limits.CLIENT_TIMEOUT_S, self.transport.abort)


def _cancel_timers(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
