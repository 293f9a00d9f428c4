"""A cache of block hashes, so that only the new tokens of a conversation are hashed."""

from array import array
from collections import OrderedDict

from kvferry.core.hashing import compute_block_hashes

_RUN_BLOCKS = 32
MAX_CACHED_TOKENS = 4_000_000  # about 40 MB


class BlockHashCache:
    """An LRU cache of the hashes of `_RUN_BLOCKS` consecutive blocks, keyed by parent hash and tokens.

    The parent hash derives from the root hash, which includes the salt, so tenants never share an entry.
    """

    def __init__(self, block_size: int, max_tokens: int = MAX_CACHED_TOKENS) -> None:
        self._block_size = block_size
        self._run_tokens = _RUN_BLOCKS * block_size
        self._max_runs = max_tokens // self._run_tokens
        self._runs: OrderedDict[tuple[bytes, bytes], list[bytes]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._runs)

    def get_block_hashes(self, root: bytes, tokens: "array[int]") -> list[bytes]:
        """Return the same hashes as `compute_block_hashes(root, tokens, block_size)`."""
        hashes: list[bytes] = []
        parent, runs = root, self._runs
        aligned_len = len(tokens) - len(tokens) % self._run_tokens
        for start in range(0, aligned_len, self._run_tokens):
            run_tokens = tokens[start : start + self._run_tokens]
            key = parent, run_tokens.tobytes()
            if (run := runs.get(key)) is None:
                run = runs[key] = compute_block_hashes(parent, run_tokens, self._block_size)
                if len(runs) > self._max_runs:
                    runs.popitem(last=False)
            else:
                runs.move_to_end(key)
            hashes += run
            parent = run[-1]
        return hashes + compute_block_hashes(parent, tokens[aligned_len:], self._block_size)
