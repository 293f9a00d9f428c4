"""Starts quarantined requests one at a time, so that a worker crash can be attributed to one request."""

import asyncio

from kvferry.core.messages import QUARANTINE_TOKENS, IsolationStarted
from kvferry.core.rpc import RpcChannel
from kvferry.scheduler.sequence import Sequence, SequenceStatus

_FLUSH_DELAY_S = 0.01  # Lets `IsolationStarted` leave the socket before a possible crash.


class CrashIsolation:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._num_quarantined = 0  # Includes the isolated sequence.
        self._isolated_sequence: Sequence | None = None

    async def wait_for_quarantined(self) -> None:
        """Wait until the quarantined requests that arrived earlier have been cleared."""
        if self._num_quarantined:
            async with self._lock:
                pass

    async def start_isolation(self, sequence: Sequence, router: RpcChannel) -> None:
        self._num_quarantined += 1
        try:
            await self._lock.acquire()
        except asyncio.CancelledError:
            self._num_quarantined -= 1
            raise
        self._isolated_sequence = sequence
        router.send(IsolationStarted(sequence.request_id))
        await asyncio.sleep(_FLUSH_DELAY_S)

    def maybe_end_isolation(self) -> None:
        """End the isolation if the sequence has finished or has generated `QUARANTINE_TOKENS` tokens."""
        if (sequence := self._isolated_sequence) and (
            sequence.status is SequenceStatus.FINISHED
            or len(sequence.token_ids) - sequence.num_prompt_tokens >= QUARANTINE_TOKENS
        ):
            self._isolated_sequence = None
            self._num_quarantined -= 1
            self._lock.release()
