"""Runs a Ray or NIXL check in a child process, since either may crash or hang on a broken machine."""

from typing import Any, NamedTuple, Self

from kvferry.cluster.child_process import ChildProcess
from kvferry.core.errors import StartupError

_TIMEOUT_S = 120


class TransferBandwidth(NamedTuple):
    path: str
    tier: str
    transport: str
    gb_per_s: float | None  # None if the transfer or its checksum failed.


class ProbeProcess(ChildProcess):
    def __init__(self, name: str, *arguments: object) -> None:
        super().__init__(f"{name} check", "kvferry.doctor.probe_process")
        self.send((name, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def receive_result(self) -> Any:
        if not self.connection.poll(_TIMEOUT_S):
            raise StartupError(f"The {self.name} gave no answer in {_TIMEOUT_S} s.")
        return self.receive()
