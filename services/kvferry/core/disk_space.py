"""How the free space under `--data-dir` is divided between durable data and the disk tier."""

import ctypes
import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

STORAGE_DIRECTORY_NAME = "redis"
_MAX_MIN_FREE_BYTES = 256 << 20
_CACHE_RESERVE_FACTOR = 4
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_libc = ctypes.CDLL(None, use_errno=True)


def get_min_free_bytes(directory: Path) -> int:
    """Return the free space that the storage Redis leaves for the ledger and for its own deletions."""
    return min(_MAX_MIN_FREE_BYTES, shutil.disk_usage(directory).total // 8)


def get_cache_headroom_bytes(cache_directory: Path) -> int:
    """Return how much the cache in `DATA_DIR/kv` may grow. If negative, it must shrink by that much.

    The reserve exceeds what the storage Redis needs, which includes room to rewrite its files.
    """
    reserve_bytes = _CACHE_RESERVE_FACTOR * get_min_free_bytes(cache_directory)
    for path in (cache_directory.parent / STORAGE_DIRECTORY_NAME).rglob("*"):
        with suppress(FileNotFoundError):
            reserve_bytes += path.stat().st_size
    return shutil.disk_usage(cache_directory).free - reserve_bytes


def clear_unused_caches(data_dir: Path) -> None:
    """Empty the disk tiers that no running server has locked."""
    for blocks_path in data_dir.glob("kv/v*/blocks"):
        with suppress(OSError):
            if blocks_path.stat().st_size:
                with blocks_path.with_name("index").open("r+b") as index_file:
                    fcntl.flock(index_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    index_file.truncate(0)
                    os.truncate(blocks_path, 0)


def preallocate_range(descriptor: int, offset: int, length: int) -> None:
    """Allocate disk blocks without changing the file's size."""
    _fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, offset, length)


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    _fallocate(descriptor, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, offset, length)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _fallocate(descriptor: int, mode: int, offset: int, length: int) -> None:
    if _libc.fallocate(descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length)):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
