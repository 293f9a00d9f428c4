"""A real, temporary Redis on a Unix socket."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from kvferry.cluster.redis_process import is_loaded, ping_socket


class RedisServer:
    def __init__(self, *options, directory=None):
        """`options` go to the server, which keeps its data in `directory` if one is given."""
        self._temp_directory = Path(tempfile.mkdtemp(prefix="redis-"))
        self._options, self._directory = options, directory or self._temp_directory
        self._socket = self._temp_directory / "socket"
        self.url = f"unix://{self._socket}"

    def start(self):
        """Start it empty, unless its options make it persistent."""
        self._socket.unlink(missing_ok=True)
        program = shutil.which("redis-server") or "valkey-server"
        command = [program, "--port", "0", "--unixsocket", self._socket, "--save", "", *self._options]
        self.process = subprocess.Popen(command, cwd=self._directory, stdout=subprocess.DEVNULL)
        while not is_loaded(ping_socket(self._socket)):
            assert self.process.poll() is None, "Redis did not start"
            time.sleep(0.005)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._temp_directory)
