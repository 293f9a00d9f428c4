"""A FIFO cache of byte strings, bounded in total size and in entry count."""

from collections import OrderedDict
from hashlib import sha256


def make_cache_key(*parts: str) -> bytes:
    """Return a fixed-size key for client-supplied strings. The encoding of `parts` is unambiguous."""
    return sha256(ascii(parts).encode()).digest()[:16]


class BoundedFifoCache:
    """Evict the oldest entries first. Values are bytes, which the garbage collector does not traverse."""

    def __init__(self, max_bytes: int, max_count: int) -> None:
        self._max_bytes, self._max_count = max_bytes, max_count
        self._values: OrderedDict[bytes, bytes] = OrderedDict()
        self._num_bytes = 0
        self.get = self._values.get

    def __len__(self) -> int:
        return len(self._values)

    def put(self, key: bytes, value: bytes) -> None:
        self._num_bytes += len(value) - len(self.get(key, b""))
        self._values[key] = value
        while self._num_bytes > self._max_bytes or len(self._values) > self._max_count:
            self._num_bytes -= len(self._values.popitem(last=False)[1])
