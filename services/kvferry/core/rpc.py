"""Connections between the cluster's processes: length-prefixed msgpack over TCP.

Each side sends a nonce, and responds to the peer's nonce with an HMAC keyed by the cluster's secret.
No message is decoded before the peer's HMAC has been verified.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from kvferry.core.config import Address

_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_TIMEOUT_S = 60
_TCP_USER_TIMEOUT_S = 10
_READ_BUFFER_BYTES = 1 << 22
_encode = msgspec.msgpack.Encoder().encode


class RpcChannel:
    """An authenticated connection. Sending never blocks, and is a no-op once it has closed."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        _enable_tcp_keepalive(writer)

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing()

    def send(self, message: msgspec.Struct) -> None:
        if not self.is_closed:
            body = _encode(message)
            self._writer.write(len(body).to_bytes(4, "little") + body)

    async def iter_messages(self, message_type: Any) -> AsyncIterator[Any]:
        """Yield messages of the union type `message_type` until the connection closes."""
        decode = msgspec.msgpack.Decoder(message_type).decode
        while True:
            try:
                size = int.from_bytes(await self._reader.readexactly(4), "little")
                body = await self._reader.readexactly(size)
            except (asyncio.IncompleteReadError, OSError):
                self.close()
                return
            yield decode(body)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Close the connection and discard the send buffer."""
        self._writer.transport.abort()

    async def _handshake(self, secret: bytes, side: bytes, other_side: bytes) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                self._writer.write(nonce)
                challenge = await self._reader.readexactly(_NONCE_BYTES)
                self._writer.write(hmac.digest(secret, side + challenge, "sha256"))
                proof = await self._reader.readexactly(_PROOF_BYTES)
            if not hmac.compare_digest(proof, hmac.digest(secret, other_side + nonce, "sha256")):
                raise ConnectionError("the other end does not know the cluster's secret")
        except (asyncio.IncompleteReadError, OSError) as error:
            self.close()
            raise ConnectionError(f"handshake failed: {str(error) or 'timed out'}") from error
        except asyncio.CancelledError:
            self.close()
            raise


def _enable_tcp_keepalive(writer: asyncio.StreamWriter) -> None:
    """Close a connection to another host after `_TCP_USER_TIMEOUT_S` without an acknowledgement.

    A local connection closes only when a process closes it or exits. Memory servers and stores rely on that.
    """
    local_address, peer_address = (writer.get_extra_info(name) for name in ("sockname", "peername"))
    if local_address and peer_address and local_address[0] != peer_address[0]:
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_S * 1000)


async def connect(address: Address, secret: bytes) -> RpcChannel:
    """Open a channel, or raise `OSError`."""
    async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
        channel = RpcChannel(*await asyncio.open_connection(*address, limit=_READ_BUFFER_BYTES))
    await channel._handshake(secret, b"client", b"server")
    return channel


async def listen(
    host: str, secret: bytes, serve: Callable[[RpcChannel], Awaitable[None]], port: int = 0
) -> tuple[asyncio.Server, Address]:
    """Run `serve` for each authenticated connection to `host`. A `port` of 0 selects a free port."""

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = RpcChannel(reader, writer)
        try:
            with suppress(ConnectionError):
                await channel._handshake(secret, b"server", b"client")
                await serve(channel)
        finally:
            channel.close()

    server = await asyncio.start_server(accept, host, port, limit=_READ_BUFFER_BYTES)
    return server, (host, server.sockets[0].getsockname()[1])
