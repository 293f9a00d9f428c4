"""Block hashes: a SHA-256 chain over a prompt's tokens, the same in every process."""

from array import array
from hashlib import sha256

HASH_BYTES = 16


def compute_root_hash(identity: bytes, salt: bytes) -> bytes:
    """Return the parent hash of a sequence's first block. Only requests with equal roots share KV."""
    return sha256(sha256(identity).digest() + salt).digest()[:HASH_BYTES]


def compute_block_hashes(parent: bytes, tokens: "array[int]", block_size: int) -> list[bytes]:
    """Hash each full block of `tokens` (32-bit ids), continuing the chain from `parent`."""
    data, stride = tokens.tobytes(), block_size * tokens.itemsize
    hashes = []
    for start in range(0, len(data) - stride + 1, stride):
        parent = sha256(parent + data[start : start + stride]).digest()[:HASH_BYTES]
        hashes.append(parent)
    return hashes


def split_hashes(joined: bytes) -> list[bytes]:
    """Invert `b"".join(hashes)`, the wire format of a list of hashes."""
    return [joined[i : i + HASH_BYTES] for i in range(0, len(joined), HASH_BYTES)]
