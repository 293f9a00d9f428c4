"""Python child processes that exit when their parent does, even after SIGKILL.

A child exits when its standard input closes: the parent closes it to stop the child, and the kernel closes it
if the parent is killed. Each child has its own session, so that Ctrl-C reaches only the parent.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kvferry.core.errors import StartupError
from kvferry.core.logs import configure_logging, flush_and_exit

STOP_TIMEOUT_S = 10


class ChildProcess:
    """Runs `module`, which calls `run_child`."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self.connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_connection.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` reports the exit status.
            self.connection.send(message)

    def receive(self) -> Any:
        """Return the next message. Raises `StartupError` if the child sent one or has exited."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise StartupError(f"The {self.name} ended with status {self._process.wait()}.") from None
        if isinstance(message, StartupError):
            raise message
        return message

    def send_signal(self, signal_number: int) -> None:
        self._process.send_signal(signal_number)

    def request_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self.connection.close()

    def stop(self) -> None:
        self.request_stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_TIMEOUT_S)


def run_child(main: Callable[[Connection], None], on_stop: Callable[[], None]) -> None:
    """Run `main`. When standard input closes, run `on_stop` on another thread and exit."""

    def wait_for_stdin_close() -> None:
        os.read(0, 1)
        try:
            on_stop()
        finally:
            flush_and_exit(0)

    configure_logging()
    threading.Thread(target=wait_for_stdin_close, daemon=True).start()
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    with suppress(EOFError, BrokenPipeError):
        try:
            main(parent)
        except StartupError as error:
            parent.send(error)
