"""Assigns LoRA adapters to device slots. A sequence holds its adapter's slot until it finishes."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import torch

from kvferry.core.lora import LoraAdapterError, LoraAdapterFiles, LoraRequest
from kvferry.core.messages import DEFAULT_TENANT
from kvferry.device.runtime import create_background_executor
from kvferry.executor.executor import Executor
from kvferry.models.lora import LoraWeightPool
from kvferry.scheduler.sequence import Sequence, SequenceStatus

_POLL_INTERVAL_S = 0.005  # Used only while every slot is held.
_LOAD_EXECUTOR = create_background_executor("adapters")


@dataclass(eq=False)
class _LoraSlot:
    index: int
    digest: bytes = b""
    sequences: list[Sequence] = field(default_factory=list)
    last_used_at: float = 0.0

    def count_active_sequences(self) -> int:
        self.sequences = [
            sequence for sequence in self.sequences if sequence.status is not SequenceStatus.FINISHED
        ]
        return len(self.sequences)


class LoraSlotManager:
    def __init__(self, executor: Executor, weight_pool: LoraWeightPool | None, device: torch.device) -> None:
        self._executor = executor
        self._weight_pool = weight_pool
        self._device = device
        config = weight_pool.config if weight_pool else None
        self._slots = [_LoraSlot(index) for index in range(config.max_loras if config else 0)]
        self._load_cached = lru_cache(config.max_cpu_loras if config else 0)(_load_packed_adapter)
        self._load_lock = asyncio.Lock()
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._draining: _LoraSlot | None = (
            None  # It accepts no new sequences, so that a waiting load cannot starve.
        )

    async def acquire_slot(self, sequence: Sequence, adapter: LoraRequest) -> None:
        """Wait for a slot with `adapter`. With multiple tenants, no tenant may hold every slot."""
        if sequence.tenant == DEFAULT_TENANT or len(self._slots) < 2:
            return await self._hold_slot(sequence, adapter)
        async with self._tenant_locks[sequence.tenant]:
            while self._count_other_slots(sequence.tenant, adapter) >= len(self._slots) - 1:
                await asyncio.sleep(_POLL_INTERVAL_S)
            await self._hold_slot(sequence, adapter)

    def _count_other_slots(self, tenant: str, adapter: LoraRequest) -> int:
        """Count the slots that `tenant` holds for adapters other than `adapter`."""
        return sum(
            any(
                sequence.tenant == tenant and sequence.status is not SequenceStatus.FINISHED
                for sequence in slot.sequences
            )
            for slot in self._slots
            if slot.digest != adapter.digest
        )

    async def _hold_slot(self, sequence: Sequence, adapter: LoraRequest) -> None:
        slot = self._find_slot(adapter)
        if slot is None or slot is self._draining:
            async with self._load_lock:
                slot = self._find_slot(adapter) or await self._load_adapter(adapter)
        slot.count_active_sequences()
        slot.sequences.append(sequence)
        slot.last_used_at = time.monotonic()
        sequence.lora_slot = slot.index

    def _find_slot(self, adapter: LoraRequest) -> _LoraSlot | None:
        return next((slot for slot in self._slots if slot.digest == adapter.digest), None)

    async def _load_adapter(self, adapter: LoraRequest) -> _LoraSlot:
        if self._weight_pool is None:
            raise LoraAdapterError("This worker was started without LoRA slots.")
        packed_weights = await asyncio.wrap_future(
            _LOAD_EXECUTOR.submit(self._load_cached, self._weight_pool, adapter)
        )
        try:
            while (
                slot := min(self._slots, key=lambda s: (s.count_active_sequences(), s.last_used_at))
            ).sequences:
                self._draining = self._draining or slot
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            self._draining = None
        if len(packed_weights) > 1:  # It has a shard for each rank, which a collective operation distributes.
            packed_weights = packed_weights.to(self._device, non_blocking=True)
        self._executor.load_lora(slot.index, packed_weights)
        slot.digest = adapter.digest
        return slot


def _load_packed_adapter(weight_pool: LoraWeightPool, adapter: LoraRequest) -> torch.Tensor:
    for directory in adapter.directories:
        try:
            files = LoraAdapterFiles.from_directory(Path(directory))
        except LoraAdapterError:
            continue
        if files.compute_digest() == adapter.digest:
            return weight_pool.pack_adapter(files)
    raise LoraAdapterError(
        "A worker cannot find the adapter as it was loaded. Its directory must be on every node, unchanged."
    )
