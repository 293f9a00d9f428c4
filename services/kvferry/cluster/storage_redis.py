"""The Redis that holds a data directory's conversations and stored responses.

All servers on one data directory share it. The server that holds `DATA_DIR/redis/lock` runs it, and writes
its socket's path into that file. The others link to that socket, and take over when the lock is released.
"""

import fcntl
import logging
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from kvferry.cluster.disk_guard import DiskGuard
from kvferry.cluster.liveness import RestartBackoff
from kvferry.cluster.redis_process import LOG_NAME, RedisProcess, is_loaded, make_socket_url, ping_socket
from kvferry.cluster.redis_recovery import find_numbered_directories, merge_directory, truncate_torn_aof
from kvferry.core.disk_space import STORAGE_DIRECTORY_NAME, sync_directory
from kvferry.core.errors import StartupError

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_S = 60.0  # longer than another server's default drain
_POLL_INTERVAL_S = 0.1
_SOCKET_PATH_BYTES = 128  # fixed, so that the lock file can be overwritten on a full disk


class StorageRedis:
    """A thread starts, shares and restarts it until `stop`."""

    def __init__(self, program: str, data_dir: Path, run_directory: Path) -> None:
        self.directory = data_dir / STORAGE_DIRECTORY_NAME
        self._program, self._socket_path = program, run_directory / "storage.sock"
        self.url = make_socket_url(self._socket_path)
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_file = _open_lock_file(self.directory)
        except OSError as error:
            raise StartupError(f"Cannot use --data-dir {data_dir}: {error}") from error
        self._process: RedisProcess | None = None
        self._loaded: Future[None] = Future()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="storage-redis", daemon=True)
        self._thread.start()

    def wait_until_loaded(self) -> None:
        self._loaded.result()

    def stop(self) -> None:
        self._stopping.set()
        if self._process:
            self._process.stop()
        self._thread.join()

    def _supervise(self) -> None:
        with self._lock_file:
            try:
                if self._share_until_lock_is_free():
                    self._run_and_restart()
            except Exception as error:
                if self._loaded.done():
                    raise
                if not isinstance(error, StartupError):
                    error = StartupError(f"Cannot open the stored data in {self.directory.parent}: {error}")
                self._loaded.set_exception(error)
        if not self._loaded.done():
            self._loaded.set_exception(StartupError("Redis was stopped before it had loaded."))

    def _share_until_lock_is_free(self) -> bool:
        """Return False if `stop` was called first."""
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while not _try_lock(self._lock_file):
            self._link_to_owner()
            if not self._loaded.done():
                if is_loaded(ping_socket(self._socket_path)):
                    self._loaded.set_result(None)
                elif time.monotonic() > deadline:
                    raise _make_in_use_error(self.directory)
            if self._stopping.wait(_POLL_INTERVAL_S):
                return False
        return True

    def _link_to_owner(self) -> None:
        with suppress(OSError):
            content = os.pread(self._lock_file.fileno(), _SOCKET_PATH_BYTES, 0).partition(b"\0")[0]
            owner_socket_path = Path(os.fsdecode(content))
            if content and owner_socket_path.lstat().st_uid == os.geteuid():
                (link_path := self._socket_path.with_suffix(".link")).symlink_to(owner_socket_path)
                link_path.replace(self._socket_path)

    def _publish_socket_path(self, socket_path: bytes) -> None:
        with suppress(OSError):  # other servers then wait for the lock
            os.pwrite(self._lock_file.fileno(), socket_path.ljust(_SOCKET_PATH_BYTES, b"\0"), 0)

    def _run_and_restart(self) -> None:
        self._publish_socket_path(b"")
        (self.directory / LOG_NAME).write_text("")
        guard, backoff = DiskGuard(self.directory), RestartBackoff()
        while True:
            try:
                self._run_until_exit(guard, backoff)
            except (StartupError, OSError) as error:
                if not self._loaded.done():
                    raise
                logger.error("%s", error)
            if self._stopping.is_set():
                return
            logger.error("The storage Redis has ended; starting it again. See %s.", self.directory / LOG_NAME)
            if self._stopping.wait(backoff.record_failure()):
                return

    def _run_until_exit(self, guard: DiskGuard, backoff: RestartBackoff) -> None:
        truncate_torn_aof(self._program, self.directory)
        settings = guard.get_initial_settings()
        process = RedisProcess(self._program, self.directory, self._socket_path, settings, self._lock_file)
        self._process = process
        try:
            process.wait_until_loaded()
            for directory in self.directory, self.directory.parent, self.directory.parent.parent:
                with suppress(PermissionError):
                    sync_directory(directory)  # Redis syncs only the directory that holds the AOF
            with process.connect() as client:
                _update_guard(guard, client)
                if not self._loaded.done():
                    self._merge_numbered_directories(guard, client)
                    self._loaded.set_result(None)
                self._publish_socket_path(os.fsencode(self._socket_path))
                backoff.record_start()
                while process.is_running and not self._stopping.wait(_POLL_INTERVAL_S):
                    _update_guard(guard, client)
        finally:
            process.stop()

    def _merge_numbered_directories(self, guard: DiskGuard, client: Any) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        for directory in find_numbered_directories(self.directory.parent):
            with _open_lock_file(directory) as lock_file:
                while not _try_lock(lock_file):
                    if time.monotonic() > deadline or self._stopping.wait(_POLL_INTERVAL_S):
                        raise _make_in_use_error(directory)
                _update_guard(guard, client)
                merge_directory(self._program, directory, self._socket_path.with_name("merge.sock"), client)


def _update_guard(guard: DiskGuard, client: Any) -> None:
    from redis import RedisError

    with suppress(RedisError):  # Redis has exited or is stalled
        guard.update_settings(client)


def _open_lock_file(directory: Path) -> IO[bytes]:
    return os.fdopen(os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _try_lock(lock_file: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _make_in_use_error(directory: Path) -> StartupError:
    return StartupError(
        f"Another server has held {directory} for {LOCK_TIMEOUT_S:g} s, and its Redis cannot be reached from "
        "here. Stop that server, or give this one its own --data-dir."
    )
