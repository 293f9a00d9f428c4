"""The disk tier: a data file of block slots, and an index file with one record for each slot.

Neither file is synced. A record is written after its block and has its own CRC, and readers verify a block
against the record's checksum, so a crash at any point causes only cache misses.

The pool contains only as many slots as the free disk space allows. The other slots are holes in the file.
"""

import asyncio
import errno
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path
from typing import Any

import torch

from kvferry.core.disk_space import get_cache_headroom_bytes, punch_hole
from kvferry.core.errors import StartupError
from kvferry.core.trace import now_us
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.kv_transfer.nixl_agent import MemoryRegion, NixlAgent, TransferStats

_FORMAT_VERSION = 1  # Part of the directory name, so a new format starts with an empty cache.
_RECORD_STRUCT = struct.Struct(
    "<24pqq"
)  # The key, the checksum, and the last use in Unix ns. A CRC-32 follows.
_RECORD_BYTES = _RECORD_STRUCT.size + 4
_MAX_COPY_BYTES = 1 << 28
_RESIZE_INTERVAL_S = 0.2


class DiskFullError(StartupError):
    """The file system has no space even for the empty files."""


class DiskStore:
    """Copies blocks between the slots of its data file and those of `host_slots`."""

    def __init__(self, root: Path, capacity_bytes: int, host_slots: torch.Tensor) -> None:
        self._root, self._block_bytes = root, host_slots.shape[1]
        num_slots = capacity_bytes // self._block_bytes
        try:
            self._index_fd, self._data_fd = _open_unlocked_directory(root)
            self._header = self._block_bytes.to_bytes(8, "little")
            if (
                os.pread(self._index_fd, 8, 0) != self._header
            ):  # The files were written for another block size.
                os.ftruncate(self._index_fd, 0)
                os.ftruncate(self._data_fd, 0)
            os.ftruncate(self._index_fd, 8 + num_slots * _RECORD_BYTES)
            os.ftruncate(self._data_fd, min(os.fstat(self._data_fd).st_size, num_slots * self._block_bytes))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(f"No disk tier, as {root} is full.") from error
            raise StartupError(f"cannot keep the disk tier in {root}: {error}") from error
        self.checksums: dict[int, int] = {}
        self._retired_slots: list[int] = []  # Removed from the pool for lack of disk space.
        self.pool = self._recover_pool(num_slots)
        self._region = MemoryRegion(
            "disk",
            0,
            file_descriptor=self._data_fd,
            blocks_per_segment=max(_MAX_COPY_BYTES // self._block_bytes, 1),
        )
        self._nixl_agent = NixlAgent(host_slots, None, "POSIX")
        self._nixl_agent.register_memory(self._region, 0, num_slots)
        self._executor = ThreadPoolExecutor(1, "disk")

    async def run_resize_loop(self, on_change: Callable[[], None]) -> None:
        """Call `resize_pool` periodically, and `on_change` whenever the pool's size has changed."""
        while True:
            await asyncio.sleep(_RESIZE_INTERVAL_S)
            slot_count = self.pool.num_total_blocks
            with suppress(OSError):
                await self.resize_pool()
            if self.pool.num_total_blocks != slot_count:
                on_change()

    async def resize_pool(self) -> None:
        """Fit the pool to the usable disk space. Remove free slots first, then others in LRU order."""
        excess_count = self.pool.num_total_blocks - await self._run_on_thread(self._get_max_slot_count)
        if excess_count <= 0:
            self.pool.add_blocks(self._retired_slots[:-excess_count])
            del self._retired_slots[:-excess_count]
            return
        slots = self.pool.remove_blocks(min(excess_count, self.pool.num_available_blocks))
        self._retired_slots = sorted(self._retired_slots + slots)
        try:
            await self._run_on_thread(self._deallocate_slots, slots)
        except OSError:  # The file system cannot punch holes.
            if not self.pool.num_used_blocks:
                self._retired_slots += self.pool.remove_blocks(self.pool.num_available_blocks)
                self._retired_slots.sort()
                await self._run_on_thread(os.ftruncate, self._data_fd, 0)

    async def write(self, keys: list[bytes], sources: list[int], checksums: list[int]) -> TransferStats:
        """Write the host slots `sources` under `keys`. The pool must have enough available slots."""
        slots = self.pool.allocate(len(keys))
        self.checksums.update(zip(slots, checksums, strict=True))
        stats = await self._run_on_thread(self._write, keys, slots, sources)
        if stats.succeeded:
            for slot, key in zip(slots, keys, strict=True):
                self.pool.cache_block(slot, key)
        elif self.pool.num_evictable_blocks and get_cache_headroom_bytes(self._root) > 0:
            # A limit that the free space does not show, such as a quota: keep only the slots that exist.
            self.pool.release(slots)
            self.pool.remove_blocks(self.pool.num_reclaimable_blocks)
            return stats
        self.pool.release(slots)
        return stats

    async def read(self, keys: list[bytes], targets: list[int]) -> tuple[TransferStats, list[int]]:
        """Read `keys` into the host slots `targets`. Also return their expected checksums."""
        slots = self.pool.get_cached_blocks(keys)
        self.pool.acquire(slots)
        stats = await self._run_on_thread(self._read, keys, slots, targets)
        self.pool.release(reversed(slots))
        return stats, [self.checksums[slot] for slot in slots]

    async def read_slices(
        self, slices: list[int], targets: list[int], slices_per_block: int
    ) -> TransferStats:
        """Read `slices` of slots that the caller has acquired. See `NixlAgent.read`."""
        return await self._run_on_thread(
            self._nixl_agent.read, self._region, slices, targets, slices_per_block
        )

    def discard(self, keys: list[bytes]) -> None:
        """Evict the corrupted blocks `keys`, and erase their records so that a restart ignores them."""
        for key in keys:
            for slot in self.pool.get_cached_blocks([key]):
                self._executor.submit(self._write_records, [b""], [slot])
            self.pool.evict(key)

    def _run_on_thread[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._executor.submit(function, *arguments))

    def _get_max_slot_count(self) -> int:
        allocated_bytes = os.fstat(self._data_fd).st_blocks * 512
        return max(0, (allocated_bytes + get_cache_headroom_bytes(self._root)) // self._block_bytes)

    def _deallocate_slots(self, slots: list[int]) -> None:
        """`slots` are in ascending order."""
        file_bytes = os.fstat(self._data_fd).st_size
        slots = [slot for slot in slots if slot * self._block_bytes < file_bytes]
        for _, run in groupby(enumerate(slots), lambda entry: entry[1] - entry[0]):
            run_slots = [slot for _, slot in run]
            with suppress(OSError):
                os.pwrite(
                    self._index_fd, bytes(len(run_slots) * _RECORD_BYTES), 8 + run_slots[0] * _RECORD_BYTES
                )
            punch_hole(self._data_fd, run_slots[0] * self._block_bytes, len(run_slots) * self._block_bytes)

    def _read(self, keys: list[bytes], slots: list[int], targets: list[int]) -> TransferStats:
        self._write_records(keys[::-1], slots[::-1])
        return self._nixl_agent.read(self._region, slots, targets)

    def _write(self, keys: list[bytes], slots: list[int], sources: list[int]) -> TransferStats:
        try:
            os.pwrite(self._index_fd, self._header, 0)
            for slot in slots:
                os.posix_fallocate(self._data_fd, slot * self._block_bytes, self._block_bytes)
        except OSError:
            return TransferStats("none", 0, now_us(), now_us(), False)
        self._write_records([b""] * len(slots), slots)
        stats = self._nixl_agent.write(self._region, slots, sources)
        if stats.succeeded:
            self._write_records(keys, slots)
        return stats

    def _write_records(self, keys: list[bytes], slots: list[int]) -> None:
        try:
            for key, slot in zip(keys, slots, strict=True):
                body = _RECORD_STRUCT.pack(key, self.checksums[slot], time.time_ns())
                os.pwrite(
                    self._index_fd, body + zlib.crc32(body).to_bytes(4, "little"), 8 + slot * _RECORD_BYTES
                )
        except OSError:
            pass  # A missing or stale record causes only a cache miss after a restart.

    def _recover_pool(self, num_slots: int) -> BlockPool:
        data = os.pread(self._index_fd, num_slots * _RECORD_BYTES, 8)
        records = []
        for slot in range(os.fstat(self._data_fd).st_size // self._block_bytes):
            record = data[slot * _RECORD_BYTES : (slot + 1) * _RECORD_BYTES]
            key, checksum, last_used_ns = _RECORD_STRUCT.unpack_from(record)
            if key and zlib.crc32(record[:-4]) == int.from_bytes(record[-4:], "little"):
                self.checksums[slot] = checksum
                records.append((last_used_ns, slot, key))
        pool = BlockPool()
        for _, slot, key in sorted(records):
            pool.add_blocks([slot])
            pool.cache_block(pool.allocate(1)[0], key)
        pool.release(slot for _, slot, _ in sorted(records))
        pool.add_blocks(slot for slot in range(num_slots) if slot not in self.checksums)
        return pool


def _open_unlocked_directory(root: Path) -> tuple[int, int]:
    """Lock and open the index and data files of the first unlocked directory under `root`."""
    for number in count(1):
        directory = root / f"v{_FORMAT_VERSION}-{number}"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        index_fd = os.open(directory / "index", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(index_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(index_fd)
        else:
            break
    return index_fd, os.open(directory / "blocks", os.O_RDWR | os.O_CREAT, 0o600)
