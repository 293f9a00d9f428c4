"""The connection between a worker's rank 0 and one of its other ranks.

Unlike `core.rpc`, it is blocking: a command must be fully sent before rank 0 blocks in a collective.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import msgspec
from msgspec import Struct

from kvferry.core.config import Address
from kvferry.distributed.process_group import RendezvousEntry
from kvferry.executor.tensor_parallel import ExecutorCommand
from kvferry.kv_transfer.rank_worker import TransferJob, TransferJobResult


class TransferCommand(Struct, tag=True):
    call_id: int
    job: TransferJob


class TransferResult(Struct, tag=True):
    call_id: int
    result: TransferJobResult


DriverToRankMessage = RendezvousEntry | ExecutorCommand | TransferCommand
RankToDriverMessage = RendezvousEntry | TransferResult


class RankChannel:
    """Both ends authenticate with the cluster's secret. Messages are msgpack, never pickles."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @staticmethod
    def connect(address: Address, secret: bytes) -> "RankChannel":
        return RankChannel(Client(address, authkey=secret))

    @staticmethod
    def accept(listener: Listener) -> "RankChannel":
        with listener:
            while True:
                with suppress(AuthenticationError, EOFError, OSError):
                    return RankChannel(listener.accept())

    def send(self, body: bytes) -> None:
        """Send `body` from any thread. After a disconnection it is dropped, and `iter_messages` ends."""
        with self._send_lock, suppress(OSError):
            self._connection.send_bytes(body)

    def iter_messages(self, message_type: Any) -> Iterator[Any]:
        decode = msgspec.msgpack.Decoder(message_type).decode
        with suppress(EOFError, OSError):
            while True:
                yield decode(self._connection.recv_bytes())

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
