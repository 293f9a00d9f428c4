"""A worker's mapping of its node's host tier."""

import threading
from collections.abc import Callable, Iterable

import torch

from kvferry.device.shared_memory import SharedMemoryHandle, attach_shared_memory
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent

_SEGMENT_BYTES = 1 << 27
_PAGE_BYTES = 4096
_NUM_PREFAULT_THREADS = 4


class HostBuffer:
    """Maps the host tier's slots, and pins them on demand: GPU copies are fast only with pinned memory.

    Pinning is slow and blocks other CUDA calls, so it proceeds in small segments in ascending order, which is
    the order in which the store allocates slots. A slot holds the `num_shards` shards of one block, and
    `region` is indexed by shard. `on_pin` receives the new number of pinned slots before each segment.
    """

    def __init__(
        self,
        handle: SharedMemoryHandle,
        kv_cache_buffer: torch.Tensor,
        num_shards: int = 1,
        on_pin: Callable[[int], object] | None = None,
    ) -> None:
        self.handle = handle
        self.slots = attach_shared_memory(handle).view(-1, num_shards * kv_cache_buffer.shape[1])
        self._on_pin = on_pin
        self._num_unique_shards = num_shards
        self._slots_per_segment = max(_SEGMENT_BYTES // self.slots.shape[1], 1)
        self.nixl_agent = NixlAgent(kv_cache_buffer, None)
        self.region = MemoryRegion(
            "host", self.slots.data_ptr(), blocks_per_segment=self._slots_per_segment * num_shards
        )
        self.num_pinned_slots = 0 if kv_cache_buffer.is_cuda else len(self.slots)
        self.num_registered_slots = 0
        self._pin_lock = threading.Lock()
        if kv_cache_buffer.is_cuda:
            segments = iter(self.slots.split(self._slots_per_segment))
            for _ in range(_NUM_PREFAULT_THREADS):
                threading.Thread(
                    target=_prefault_pages, args=(segments,), name="prefault", daemon=True
                ).start()

    def pin_slots(self, num_slots: int) -> None:
        """Block until the first `num_slots` slots are pinned."""
        while self.num_pinned_slots < min(num_slots, len(self.slots)):
            with self._pin_lock:
                start = self.num_pinned_slots
                if len(segment := self.slots[start : start + self._slots_per_segment]):
                    if self._on_pin:
                        self._on_pin(start + len(segment))
                    _prefault_pages([segment])
                    torch.cuda.check_error(
                        torch.cuda.cudart().cudaHostRegister(segment.data_ptr(), segment.nbytes, 0)
                    )
                    self.num_pinned_slots += len(segment)

    def register_slots(self, slots: list[int]) -> None:
        """Block until `nixl_agent` can copy to and from `slots`. Call from the thread that uses it."""
        while self.num_registered_slots <= max(slots):
            num_slots = min(self._slots_per_segment, len(self.slots) - self.num_registered_slots)
            self.pin_slots(self.num_registered_slots + num_slots)
            self.nixl_agent.register_memory(
                self.region,
                self.num_registered_slots * self._num_unique_shards,
                num_slots * self._num_unique_shards,
            )
            self.num_registered_slots += num_slots


def _prefault_pages(segments: Iterable[torch.Tensor]) -> None:
    """Take the page faults, which are most of the cost of pinning, without holding a CUDA driver lock."""
    for segment in segments:
        segment.numpy()[:, ::_PAGE_BYTES].max()
