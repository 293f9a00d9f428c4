"""A worker's connections to other workers, opened on first use."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvferry.core import rpc
from kvferry.core.config import WorkerInfo
from kvferry.worker.messages import PrefillToDecodeMessage, RequestRejected


@dataclass
class PeerSession:
    """The messages of one request on a connection between two workers."""

    request_id: str
    channel: rpc.RpcChannel
    inbox: asyncio.Queue[PrefillToDecodeMessage] = field(default_factory=asyncio.Queue)

    async def receive(self, timeout_s: float) -> PrefillToDecodeMessage:
        async with asyncio.timeout(timeout_s):
            return await self.inbox.get()


class PeerConnections:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._channels: dict[WorkerInfo, asyncio.Task[rpc.RpcChannel]] = {}
        self._reader_tasks: set[asyncio.Task[None]] = set()
        self._sessions: dict[str, PeerSession] = {}

    @asynccontextmanager
    async def open_session(self, peer: WorkerInfo, request_id: str) -> AsyncIterator[PeerSession]:
        """Raises `OSError` if the peer cannot be reached."""
        if peer not in self._channels:
            self._channels[peer] = asyncio.create_task(self._connect(peer))
        channel = await asyncio.shield(self._channels[peer])
        if channel.is_closed:
            raise ConnectionError("the connection has closed")
        self._sessions[request_id] = PeerSession(request_id, channel)
        try:
            yield self._sessions[request_id]
        finally:
            del self._sessions[request_id]

    async def _connect(self, peer: WorkerInfo) -> rpc.RpcChannel:
        try:
            channel = await rpc.connect(peer.address, self._secret)
        except OSError:
            del self._channels[peer]
            raise
        reader = asyncio.create_task(self._receive_loop(peer, channel))
        self._reader_tasks.add(reader)
        reader.add_done_callback(self._reader_tasks.discard)
        return channel

    async def _receive_loop(self, peer: WorkerInfo, channel: rpc.RpcChannel) -> None:
        async for message in channel.iter_messages(PrefillToDecodeMessage):
            if session := self._sessions.get(message.request_id):
                session.inbox.put_nowait(message)
        del self._channels[peer]
        for request_id, session in self._sessions.items():
            if session.channel is channel:
                session.inbox.put_nowait(RequestRejected(request_id, f"the connection to {peer.id} was lost"))
