"""The stream of one sequence's outputs from a worker to a consumer."""

import asyncio
from collections.abc import Callable

from kvferry.core.messages import SequenceOutput
from kvferry.core.trace import RequestTrace


class TokenStream:
    """Yield `SequenceOutput`s up to the one with `finish` set. A failure has `finish="error"`.

    Unread outputs are merged, so a slow consumer blocks no other request and uses little memory.
    """

    def __init__(
        self, trace: RequestTrace, abort: Callable[[], None], send_retention_hint: Callable[[], None]
    ) -> None:
        self.trace = trace
        self._abort = abort
        self._send_retention_hint = send_retention_hint
        self._pending_output: SequenceOutput | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._is_finished = False

    def __aiter__(self) -> "TokenStream":
        return self

    async def __anext__(self) -> SequenceOutput:
        while self._pending_output is None:
            if self._is_finished:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        output, self._pending_output = self._pending_output, None
        return output

    def close(self) -> None:
        """End the stream, and abort the sequence if it is still running."""
        self._pending_output = None
        if not self._is_finished:
            self._is_finished = True
            self._abort()
            self._wake_reader()

    def request_kv_retention(self) -> None:
        """Raise the retention priority of the prompt's KV for a follow-up turn. Valid at any time."""
        self._send_retention_hint()

    def push_output(self, output: SequenceOutput) -> None:
        """Enqueue `output`, or merge it into the unread one. Only the router calls this."""
        self._is_finished = output.finish is not None
        if (unread := self._pending_output) is None:
            self._pending_output = output
            self._wake_reader()
            return
        unread.token_ids += output.token_ids
        unread.finish, unread.error = output.finish, output.error
        unread.is_grammar_error = output.is_grammar_error
        unread.prefill = unread.prefill or output.prefill
        unread.readings = unread.readings or output.readings
        unread.logprobs = _concat_optional(unread.logprobs, output.logprobs)
        unread.interventions = _concat_optional(unread.interventions, output.interventions)

    def _wake_reader(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _concat_optional[T](first: list[T] | None, second: list[T] | None) -> list[T] | None:
    if first is None or second is None:
        return first or second
    first += second
    return first
