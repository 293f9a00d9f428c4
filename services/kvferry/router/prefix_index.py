"""The in-process radix index that maps prompt prefixes to the workers that cache them."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress
from operator import or_
from typing import NamedTuple

MAX_INDEXED_BLOCKS = 4_000_000
_NUM_PROBES = 32


class PrefixMatch(NamedTuple):
    """The number of a prompt's leading blocks that each worker has cached, by worker index."""

    num_device_blocks: list[int]  # In its device memory.
    num_reachable_blocks: list[int]  # In its device memory, followed by its offload store.


class PrefixIndex:
    """A radix tree without pointers: a block's hash identifies its path, so traversal is a series of lookups.

    Each node has a bit mask of worker indices. A bit means that the worker has reported the block, or
    that the block is reserved there for an in-flight request.
    """

    def __init__(self, num_workers: int, max_blocks: int = MAX_INDEXED_BLOCKS) -> None:
        self._worker_masks: dict[bytes, int] = {}
        self._blocks_by_worker: list[set[bytes]] = [set() for _ in range(num_workers)]
        # Single-worker masks share these objects, which saves memory and speeds up comparison.
        self._bits = [1 << worker for worker in range(num_workers)]
        self._remaining_capacity = max_blocks
        self._store_mask = 0
        self._store_client_masks: dict[int, int] = {}  # By the store's index.

    def __len__(self) -> int:
        return len(self._worker_masks)

    def count_worker_blocks(self, worker: int) -> int:
        return len(self._blocks_by_worker[worker])

    def add_worker(self) -> None:
        self._bits.append(1 << len(self._blocks_by_worker))
        self._blocks_by_worker.append(set())

    def attach_store(self, worker: int, store: int) -> None:
        """Record that `worker` can restore blocks from `store`, and from no other store."""
        self._store_mask |= self._bits[store]
        self._store_client_masks = {
            other: mask & ~self._bits[worker] for other, mask in self._store_client_masks.items()
        }
        self._store_client_masks[store] = self._store_client_masks.get(store, 0) | self._bits[worker]

    def match_prefix(self, hashes: Sequence[bytes]) -> PrefixMatch:
        runs = []
        device_mask, reachable_mask = ~self._store_mask, -1
        for end, worker_mask in self._iter_matching_runs(hashes):
            device_mask &= worker_mask
            reachable_mask &= device_mask | self._get_store_clients(worker_mask & self._store_mask)
            if not reachable_mask:
                break
            runs.append((end, device_mask, reachable_mask))
        return PrefixMatch(
            self._compute_match_lengths([(end, device_mask) for end, device_mask, _ in runs]),
            self._compute_match_lengths([(end, reachable_mask) for end, _, reachable_mask in runs]),
        )

    def count_reported_blocks(self, worker: int, hashes: Sequence[bytes], depth: int) -> int:
        """Count the reported, not merely reserved, blocks among the first `depth` of `hashes`."""
        stored = self._blocks_by_worker[worker]
        return bisect_left(hashes, True, hi=depth, key=lambda block: block not in stored)

    def update_blocks(self, worker: int, stored: Collection[bytes], removed: Collection[bytes]) -> None:
        """Apply a worker's block events. Blocks beyond `max_blocks` are dropped, which only loses hits."""
        blocks = self._blocks_by_worker[worker]
        self._remaining_capacity += len(blocks)
        blocks.difference_update(removed)
        self._remove_blocks(worker, removed)
        if len(stored) > self._remaining_capacity - len(blocks):
            stored = list(stored)[: self._remaining_capacity - len(blocks)]
        blocks.update(stored)
        self.reserve_blocks(worker, stored)
        self._remaining_capacity -= len(blocks)

    def replace_blocks(self, worker: int, blocks: set[bytes]) -> None:
        old_blocks = self._blocks_by_worker[worker]
        self.update_blocks(worker, blocks - old_blocks, old_blocks - blocks)

    def reserve_blocks(self, worker: int, hashes: Iterable[bytes]) -> None:
        """Treat `hashes` as cached on `worker` until `release_blocks`."""
        masks, bit = self._worker_masks, self._bits[worker]
        for block in hashes:
            if (mask := masks.setdefault(block, bit)) is not bit:
                masks[block] = mask | bit

    def release_blocks(self, worker: int, hashes: Iterable[bytes]) -> None:
        """Release a reservation. Blocks that `worker` has reported in the meantime remain."""
        self._remove_blocks(worker, set(hashes) - self._blocks_by_worker[worker])

    def _iter_matching_runs(self, hashes: Sequence[bytes]) -> Iterator[tuple[int, int]]:
        """Yield the end index and the worker mask of each run of blocks with equal masks.

        Long runs are probed in strides. Caches evict from the leaves, so a gap within a stride is rare,
        and the worker's own lookup detects it.
        """
        get_mask, count = self._worker_masks.get, len(hashes)
        end, strides = 0, (count // _NUM_PROBES + 1, 1)
        while end < count and (worker_mask := get_mask(hashes[end])):
            end += 1
            for stride in strides:
                while end + stride <= count and get_mask(hashes[end + stride - 1]) == worker_mask:
                    end += stride
            yield end, worker_mask

    def _get_store_clients(self, stores: int) -> int:
        return reduce(or_, map(self._store_client_masks.__getitem__, _list_set_bits(stores)), 0)

    def _compute_match_lengths(self, runs: list[tuple[int, int]]) -> list[int]:
        """Return each worker's match length, given each run's end and the mask of workers that reach it."""
        count = len(self._blocks_by_worker)
        ends, masks = zip((0, (1 << count) - 1), *runs, strict=True)
        ending_masks = [mask & ~next_mask for mask, next_mask in zip(masks, (*masks[1:], 0), strict=True)]
        most_common = max(range(len(ending_masks)), key=lambda i: ending_masks[i].bit_count())
        depths = [ends[most_common]] * count
        ending_masks[most_common] = 0
        for end, mask in zip(ends, ending_masks, strict=True):
            for worker in _list_set_bits(mask):
                depths[worker] = end
        return depths

    def _remove_blocks(self, worker: int, hashes: Iterable[bytes]) -> None:
        masks, bit = self._worker_masks, self._bits[worker]
        for block in hashes:
            if (mask := masks.pop(block, bit)) != bit:
                masks[block] = mask & ~bit


def _list_set_bits(mask: int) -> Iterable[int]:
    if mask.bit_count() > 16:
        return compress(range(mask.bit_length()), bin(mask)[:1:-1].encode().replace(b"0", b"\0"))
    indices = []
    while mask:
        indices.append(mask.bit_length() - 1)
        mask ^= 1 << indices[-1]
    return indices
