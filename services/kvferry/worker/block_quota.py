"""Keeps a worker's block pool at the quota that the device's memory server grants it."""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter

import torch

from kvferry.core.config import WorkerRole
from kvferry.core.math_utils import ceil_div
from kvferry.core.rpc import RpcChannel
from kvferry.device.runtime import DeviceEvent
from kvferry.kv_cache.quota import QuotaGrant, QuotaRequest, ReleaseBlocks
from kvferry.scheduler.scheduler import Scheduler

_NUM_QUOTA_INCREMENTS = 128  # Demand is rounded up to 1/128 of the device, so that it rarely changes.
_PEAK_HOLD_S = 20.0  # How long a peak in demand continues to be requested.


class BlockQuotaClient:
    def __init__(
        self,
        channel: RpcChannel,
        role: WorkerRole,
        scheduler: Scheduler,
        num_blocks: int,
        device: torch.device,
    ) -> None:
        self.role = role
        self._channel = channel
        self._grants = channel.iter_messages(QuotaGrant)
        self._scheduler = scheduler
        self._device = device
        self._increment_blocks = ceil_div(num_blocks, _NUM_QUOTA_INCREMENTS)
        self._target_num_blocks = 0
        self._request = QuotaRequest(role)
        self._peak_at = 0.0
        self._release_tasks: set[asyncio.Task[None]] = set()

    async def wait_for_initial_blocks(self, min_blocks: int) -> None:
        """Request `min_blocks` blocks, and wait until the pool has them."""
        self._request = QuotaRequest(self.role, min_blocks, self._increment_blocks)
        self._channel.send(self._request)
        while self._scheduler.block_pool.num_total_blocks < min_blocks:
            await self._receive_grant()

    async def receive_grants(self, on_change: Callable[[], None]) -> None:
        while True:
            await self._receive_grant()
            on_change()

    def rebalance(self) -> None:
        """Release the blocks over the quota that are not about to be used, and send the current demand."""
        scheduler, pool = self._scheduler, self._scheduler.block_pool
        num_reserved_blocks = scheduler.num_reserved_blocks
        if (
            surplus := min(
                pool.num_total_blocks - self._target_num_blocks,
                pool.num_available_blocks - num_reserved_blocks,
            )
        ) > 0:
            task = asyncio.create_task(
                self._release_blocks(pool.remove_blocks(surplus), DeviceEvent(self._device))
            )
            self._release_tasks.add(task)
            task.add_done_callback(self._release_tasks.discard)

        desired_blocks = (
            pool.num_total_blocks + scheduler.num_missing_blocks
            if scheduler.num_missing_blocks
            else pool.num_used_blocks + num_reserved_blocks
        )
        desired_blocks = (desired_blocks // self._increment_blocks + 1) * self._increment_blocks
        now = time.monotonic()
        if desired_blocks >= self._request.desired_blocks or now > self._peak_at + _PEAK_HOLD_S:
            self._peak_at = now
        else:
            desired_blocks = self._request.desired_blocks
        min_blocks = 0
        if scheduler.num_missing_blocks or self._request.min_blocks:
            longest = max(scheduler.unfinished_sequences, key=attrgetter("num_tokens"), default=None)
            min_blocks = scheduler.kv_cache_manager.get_min_num_blocks(longest.num_tokens) if longest else 0
        if (request := QuotaRequest(self.role, min_blocks, desired_blocks)) != self._request:
            self._request = request
            self._channel.send(request)

    async def _receive_grant(self) -> None:
        if (grant := await anext(self._grants, None)) is None:
            raise ConnectionError("the memory server of this device has exited")
        self._target_num_blocks = grant.target_num_blocks
        self._scheduler.block_pool.add_blocks(grant.granted_blocks)

    async def _release_blocks(self, blocks: list[int], event: DeviceEvent) -> None:
        await event.wait()  # A step in flight may still use the blocks.
        self._channel.send(ReleaseBlocks(blocks))
