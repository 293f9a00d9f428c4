"""A device cache for slices of a context that exceeds device memory.

A slice is one layer's part of one block. Every step reads every slice in the same order, so LRU eviction
would always miss. The slices with the lowest attention scores are evicted instead.
"""

import numpy as np
import numpy.typing as npt

IntArray = npt.NDArray[np.int64]


class StagingCache:
    """Maps each of `num_slices` slices to one of the device slots `slots`, or to none."""

    def __init__(self, slots: IntArray, num_slices: int) -> None:
        self.slots = slots
        self._index_by_slice = np.full(num_slices, -1)
        self._slice_by_index = np.full(len(slots), -1)
        self._scores = np.full(len(slots), -np.inf)
        self._loaded_at = np.zeros(len(slots), np.int64)
        self._clock = 0

    def lookup(self, slices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the slots of the cached ones of `slices`, and the ids of the others."""
        index = self._index_by_slice[slices]
        return self.slots[index[index >= 0]], slices[index < 0]

    def allocate_slots(self, slices: IntArray) -> IntArray:
        """Assign slots to `slices`: free slots first, then by lowest score, then the most recently loaded."""
        index = np.lexsort((-self._loaded_at, self._scores))[: len(slices)]
        evicted = self._slice_by_index[index]
        self._index_by_slice[evicted[evicted >= 0]] = -1
        self._clock += 1
        self._index_by_slice[slices], self._slice_by_index[index], self._loaded_at[index] = (
            index,
            slices,
            self._clock,
        )
        return self.slots[index]

    def set_scores(self, slices: IntArray, scores: list[float]) -> None:
        """Set the scores of the slices of the last `allocate_slots` call, before the next call."""
        self._scores[self._index_by_slice[slices]] = scores
