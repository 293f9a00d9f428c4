"""A real file system that is quick to fill: a tmpfs in a private mount namespace."""

import errno
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def mount_small_disk(size_mib=6):
    """Yield its root, as a path through the /proc entry of the process that owns the namespace."""
    with tempfile.TemporaryDirectory() as mount_point:
        script = f"mount -t tmpfs -o size={size_mib}m tmpfs {mount_point} && echo mounted && exec cat"
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            assert owner.stdout.readline() == b"mounted\n"
            yield Path(f"/proc/{owner.pid}/root{mount_point}")


def fill_disk(directory):
    """Append to a file until no byte is free, and return its path."""
    filler_path = directory / "filler"
    try:
        with filler_path.open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 16))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    return filler_path
