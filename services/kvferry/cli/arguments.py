"""Removal of secrets from the process list, which every local user can read."""

import ctypes
from contextlib import suppress
from pathlib import Path


def hide_arguments(*flags: str) -> None:
    """Overwrite the values of `flags` in this process's argv memory, if /proc/self/stat gives its address."""
    start = end = 0
    with suppress(OSError, ValueError):
        start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if not start:
        return
    names = {flag.encode() for flag in flags}
    arguments = ctypes.string_at(start, end - start).split(b"\0")
    for i, argument in enumerate(arguments):
        name, equals, value = argument.partition(b"=")
        if i and arguments[i - 1] in names:
            arguments[i] = b"*" * len(argument)
        elif name in names:
            arguments[i] = name + equals + b"*" * len(value)
    ctypes.memmove(start, b"\0".join(arguments), end - start)
