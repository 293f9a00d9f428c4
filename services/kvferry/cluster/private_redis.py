"""The cluster's own Redis processes: one for caches, and one for the durable data under `--data-dir`.

They are separate so that neither an fsync nor a full disk holds up the prefix index.
"""

import shutil
from pathlib import Path

from kvferry.cluster.redis_process import RedisProcess, make_socket_url
from kvferry.cluster.storage_redis import StorageRedis
from kvferry.core.errors import StartupError

REDIS_MISSING_MESSAGE = (
    "No redis-server on PATH: serving without a shared index, stored conversations or further gateways. "
    "Install it with `apt install redis-server` or `conda install -c conda-forge redis-server`."
)


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class PrivateRedis:
    """`url`, `is_running` and `start` refer to the cache Redis. The storage Redis restarts by itself."""

    def __init__(self, program: str, data_dir: Path, run_directory: Path) -> None:
        self._program, self._run_directory = program, run_directory
        self._socket_path = run_directory / "redis.sock"
        self.url = make_socket_url(self._socket_path)
        self._storage = StorageRedis(program, data_dir, run_directory)
        self.storage_url, self.directory = self._storage.url, self._storage.directory
        self.start()

    @property
    def is_running(self) -> bool:
        return self._cache.is_running

    def start(self) -> None:
        self._cache = RedisProcess(self._program, self._run_directory, self._socket_path, {})

    def wait_until_loaded(self) -> None:
        self._cache.wait_until_loaded()
        self._storage.wait_until_loaded()

    def stop(self) -> None:
        self._storage.stop()
        self._cache.stop()


def check_redis(url: str, storage_url: str | None = None) -> None:
    """Make sure that each Redis which the user named answers. Errors leave out the URL and its password."""
    from redis import Redis, RedisError

    for flag, flag_url in ("--redis-url", url), ("--storage-url", storage_url):
        if flag_url is None:
            continue
        try:
            with Redis.from_url(flag_url, socket_timeout=5, socket_connect_timeout=5, protocol=2) as client:
                client.time()  # PING fails while Redis's disk is full
        except (RedisError, OSError, ValueError, TypeError) as error:
            raise StartupError(f"Cannot use {flag}: {error}") from error
