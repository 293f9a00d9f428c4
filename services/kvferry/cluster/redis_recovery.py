"""Recovering stored data at start-up: from a torn append-only file (AOF), and from `redis-N` directories."""

import logging
import mmap
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvferry.cluster.redis_process import RedisProcess
from kvferry.core.disk_space import sync_directory
from kvferry.core.errors import StartupError

if TYPE_CHECKING:
    from redis import Redis

logger = logging.getLogger(__name__)

_TRANSACTION_START = b"*1\r\n$5\r\nMULTI\r\n"
_RECORD_KEY = re.compile(rb"(kvferry:(conv|resp):.+):\2_[0-9a-f]{32}")

# Copies one record with its quota entries, whose layout `kvferry.gateway.storage.quota` describes.
_IMPORT_RECORD = """
local record, sizes, due = unpack(KEYS)
local ttl, bytes, payload = tonumber(ARGV[1]), ARGV[2], ARGV[3]
if redis.call('EXISTS', record) == 1 then return 0 end
redis.call('RESTORE', record, ttl * 1000, payload)
redis.call('HINCRBY', sizes, record, bytes)
redis.call('HINCRBY', sizes, 'total', bytes)
redis.call('ZADD', due, redis.call('TIME')[1] + ttl, record)
for _, key in ipairs({sizes, due}) do
  if redis.call('TTL', key) < ttl then redis.call('EXPIRE', key, ttl) end
end
return 1
"""


def find_active_aof(directory: Path) -> Path | None:
    """Return the file to which the Redis of `directory` appends."""
    manifest_path = directory / "appendonlydir/appendonly.aof.manifest"
    if manifest_path.exists():
        names = re.findall(
            r"^file (\S+) .*\btype i\b", manifest_path.read_text(errors="replace"), re.MULTILINE
        )
        return manifest_path.with_name(names[-1]) if names else None
    single_file_path = directory / "appendonly.aof"  # before Redis 7
    return single_file_path if single_file_path.exists() else None


def truncate_torn_aof(program: str, directory: Path) -> None:
    """Remove a damaged last transaction, which was never acknowledged. Refuse any earlier damage."""
    if (aof_path := find_active_aof(directory)) is None:
        return
    # The server's executable is the AOF checker when it runs under this name.
    checker_name = Path(program).name.replace("-server", "-check-aof")
    check = subprocess.run(
        [checker_name, aof_path], executable=program, stdin=subprocess.DEVNULL, capture_output=True
    )
    if not (check.returncode and (match := re.search(rb"ok_up_to=(\d+)", check.stdout))):
        return
    valid_bytes = int(match[1])
    with aof_path.open("r+b") as aof:
        with mmap.mmap(aof.fileno(), 0, access=mmap.ACCESS_READ) as content:
            damaged_bytes = len(content) - valid_bytes
            if content.find(_TRANSACTION_START, valid_bytes + 1) >= 0:
                raise StartupError(
                    f"{aof_path} is damaged at byte {valid_bytes}, and later writes follow the damage. "
                    "Restore a backup, or copy the file and run `redis-check-aof --fix` to discard them."
                )
        aof.truncate(valid_bytes)
        os.fsync(aof.fileno())
    logger.warning("Removed an incomplete write of %d bytes from the end of %s.", damaged_bytes, aof_path)


def find_numbered_directories(data_dir: Path) -> list[Path]:
    """Return the `redis-N` directories that release 0.1.0 used while another server had `redis`."""
    return sorted(
        path for path in data_dir.iterdir() if re.fullmatch(r"redis-\d+", path.name) and path.is_dir()
    )


def merge_directory(program: str, directory: Path, socket_path: Path, target: "Redis") -> None:
    """Move the records of `directory`, which the caller has locked, into `target`. Safe to repeat."""
    truncate_torn_aof(program, directory)
    process = RedisProcess(program, directory, socket_path, {"appendonly": "yes"})
    try:
        process.wait_until_loaded()
        with process.connect() as source:
            matches = filter(None, map(_RECORD_KEY.fullmatch, set(source.scan_iter("kvferry:*", count=1000))))
            duplicate_count = sum(not _import_record(source, target, match[0], match[1]) for match in matches)
    finally:
        process.stop()
    merged_directory = directory.rename(directory.with_name(f"{directory.name}.merged-{os.getpid()}"))
    sync_directory(directory.parent)
    if duplicate_count:
        logger.warning(
            "Kept %s, as %d of its records were already stored.", merged_directory, duplicate_count
        )
    else:
        shutil.rmtree(merged_directory)


def _import_record(source: Any, target: Any, key: bytes, tenant_prefix: bytes) -> bool:
    """Return False if `target` already has `key`."""
    sizes_key, due_key = tenant_prefix + b":sizes", tenant_prefix + b":due"
    payload, ttl_s, byte_count = source.pipeline().dump(key).ttl(key).hget(sizes_key, key).execute()
    if payload is None or ttl_s == 0:  # it has expired
        return True
    arguments = max(ttl_s, 0), byte_count or len(payload), payload
    return bool(target.eval(_IMPORT_RECORD, 3, key, sizes_key, due_key, *arguments))
