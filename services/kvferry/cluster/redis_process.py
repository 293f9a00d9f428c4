"""One `redis-server` process on a unix socket."""

import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

from kvferry.cluster.child_process import STOP_TIMEOUT_S
from kvferry.cluster.host import set_parent_death_signal
from kvferry.core.errors import StartupError

if TYPE_CHECKING:
    from redis import Redis

LOG_NAME = "redis.log"


def make_socket_url(socket_path: Path) -> str:
    return f"unix://{quote(str(socket_path))}"


def ping_socket(socket_path: Path) -> bytes:
    """Return the start of the reply to PING, or nothing if no server answers."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(STOP_TIMEOUT_S)
        connection.connect(str(socket_path))
        connection.sendall(b"PING\r\n")
        return connection.recv(64)
    return b""


def is_loaded(ping_reply: bytes) -> bool:
    """MISCONF means that Redis cannot write its AOF, but serves reads."""
    return ping_reply.startswith((b"+PONG", b"-MISCONF"))


class RedisProcess:
    """Ends with the thread that creates it. It inherits `lock_file`, and holds that lock until it exits."""

    def __init__(
        self,
        program: str,
        directory: Path,
        socket_path: Path,
        settings: dict[str, str],
        lock_file: IO[bytes] | None = None,
    ) -> None:
        self._socket_path, self._log_path = socket_path, directory / LOG_NAME
        settings = {"port": "0", "unixsocket": str(socket_path), "save": ""} | settings
        socket_path.unlink(missing_ok=True)
        with self._log_path.open("a") as log:
            self._process = subprocess.Popen(
                [program, *(part for name, value in settings.items() for part in (f"--{name}", value))],
                cwd=directory,
                stdin=lock_file or subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                umask=0o077,
                start_new_session=True,
                preexec_fn=set_parent_death_signal,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def connect(self) -> "Redis":
        from redis import Redis  # slow to import, and not needed before Redis runs

        return Redis.from_url(make_socket_url(self._socket_path), socket_timeout=STOP_TIMEOUT_S, protocol=2)

    def wait_until_loaded(self) -> None:
        while self.is_running:
            if is_loaded(ping_socket(self._socket_path)):
                return
            time.sleep(0.01)
        raise StartupError(f"Redis did not start. See {self._log_path}, and check that its disk is not full.")

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
