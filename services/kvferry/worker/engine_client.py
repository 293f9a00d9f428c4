"""The interface through which request coroutines queue sequences and wait for the engine's steps."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from kvferry.device.runtime import DeviceEvent
from kvferry.engine.engine import Engine
from kvferry.engine.sampling_state import SamplingState
from kvferry.kv_cache.manager import BlockLease
from kvferry.scheduler.sequence import Sequence, SequenceStatus


class EngineClient:
    """Each method that may create work for the engine sets `wakeup_event`, on which the step loop waits."""

    def __init__(self, engine: Engine) -> None:
        self.scheduler = engine.scheduler
        self.stats = engine.stats
        self.wakeup_event = asyncio.Event()
        self._engine = engine
        self._waiters: dict[str, set[asyncio.Event]] = {}  # By request id.

    def notify_waiters(self, request_ids: Iterable[str]) -> None:
        """Make the `wait_until` calls for `request_ids` evaluate their conditions."""
        for request_id in request_ids:
            for event in self._waiters.get(request_id, ()):
                event.set()

    async def wait_until(self, request_id: str, condition: Callable[[], bool]) -> None:
        """Wait for an admission or a prefill-only step of `request_id` after which `condition` holds.

        The engine reports a step just before it queues it on the device, so this returns just after that.
        """
        event = asyncio.Event()
        waiters = self._waiters.setdefault(request_id, set())
        waiters.add(event)
        try:
            while not condition():
                await event.wait()
                event.clear()
        finally:
            waiters.remove(event)
            if not waiters:
                del self._waiters[request_id]

    async def wait_for_allocation(
        self,
        sequence: Sequence,
        sampling_state: SamplingState | None = None,
        *,
        needs_remote_kv: bool,
        stall_timeout_s: float | None = None,
    ) -> None:
        """Queue `sequence`, and wait until the scheduler has allocated its blocks.

        Raises `TimeoutError` if the engine runs no step for `stall_timeout_s`.
        """
        sequence.needs_remote_kv = needs_remote_kv
        self._engine.add_request(sequence, sampling_state)
        self.wakeup_event.set()
        while sequence.status is SequenceStatus.WAITING:
            num_steps = self.stats.steps
            try:
                async with asyncio.timeout(stall_timeout_s):
                    await self.wait_until(
                        sequence.request_id, lambda: sequence.status is not SequenceStatus.WAITING
                    )
            except TimeoutError:
                if sequence.status is SequenceStatus.WAITING and self.stats.steps == num_steps:
                    raise TimeoutError(
                        f"KV block allocation on the prefill worker stalled for {stall_timeout_s:g} s: "
                        f"num_tokens={len(sequence.token_ids)}, "
                        f"num_available_blocks={self.scheduler.block_pool.num_available_blocks}"
                    ) from None

    @asynccontextmanager
    async def lease_blocks(self, owner: Sequence, num_blocks: int) -> AsyncIterator[BlockLease]:
        """Wait for `num_blocks` scratch blocks with the tenant and priority of `owner`, and hold them."""
        lease = self.scheduler.kv_cache_manager.create_lease(f"{owner.request_id}/scratch")
        self.scheduler.add_lease(lease, num_blocks, owner.tenant, owner.priority)
        self.wakeup_event.set()
        try:
            await self.wait_until(lease.request_id, lambda: lease.num_tokens > 0)
            yield lease
        finally:
            self.release_lease(lease)

    def release_lease(self, lease: BlockLease) -> None:
        self.scheduler.release_lease(lease)
        self.wakeup_event.set()

    def record_device_event(self) -> DeviceEvent:
        """Return an event after the steps queued so far, which may still write to reallocated blocks."""
        return DeviceEvent(self._engine.model_runner.device)

    def advance_to(self, sequence: Sequence, num_tokens: int) -> None:
        """Record that the first `num_tokens` have been loaded. Other sequences may be waiting for them."""
        self.scheduler.advance_to(sequence, num_tokens)
        self.wakeup_event.set()

    def resume_request(self, sequence: Sequence) -> None:
        self.scheduler.resume_request(sequence)
        self.wakeup_event.set()

    def finish_request(self, sequence: Sequence) -> None:
        self._engine.finish_request(sequence)
        self.wakeup_event.set()
