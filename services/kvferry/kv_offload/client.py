"""A worker's client of its node's offload store."""

import asyncio
import logging
from itertools import count
from typing import Any

from kvferry.core import rpc
from kvferry.core.config import WorkerInfo
from kvferry.core.messages import KVCacheEvents, SubscribeRequest, WorkerOutputs
from kvferry.kv_offload.server import (
    DiscardRequest,
    HandshakeRequest,
    HandshakeResponse,
    LeaseResponse,
    PinOnDiskRequest,
    ReadComplete,
    ReadRequest,
    ReserveRequest,
    StageRequest,
    WriteComplete,
    WriteRequest,
)

logger = logging.getLogger(__name__)
_RESPONSE_TIMEOUT_S = 10.0


class OffloadStoreClient:
    """After the store exits or times out, `is_responsive` is False and lease requests may return None."""

    def __init__(self, info: WorkerInfo, channel: rpc.RpcChannel) -> None:
        self.info = info
        self.cached_hashes: set[bytes] = set()  # The store's keys, as of its latest event.
        self.num_used_slots = 0  # The number of host slots that are referenced or cached.
        self._channel = channel
        self._messages = channel.iter_messages(
            HandshakeResponse | LeaseResponse | KVCacheEvents | WorkerOutputs
        )
        self._call_ids = count()
        self._pending_responses: dict[int, asyncio.Future[LeaseResponse]] = {}
        # For each request that timed out or was cancelled, the message that ends its lease.
        self._abandoned_leases: dict[int, ReadComplete | WriteComplete] = {}

    @property
    def is_responsive(self) -> bool:
        return not self._channel.is_closed and not self._abandoned_leases

    async def handshake(self) -> HandshakeResponse:
        self._channel.send(HandshakeRequest())
        self._channel.send(SubscribeRequest(block_events=True))
        if not isinstance(response := await anext(self._messages, None), HandshakeResponse):
            raise ConnectionError(f"the offload store {self.info.id} has ended")
        return response

    async def run(self) -> None:
        async for message in self._messages:
            if isinstance(message, KVCacheEvents):
                self.cached_hashes.difference_update(message.removed)
                self.cached_hashes.update(message.stored)
            elif isinstance(message, WorkerOutputs):
                self.num_used_slots = message.load.blocks_in_use + message.load.blocks_cached
            elif isinstance(message, LeaseResponse):
                response = self._pending_responses.pop(message.call_id)
                if not response.done():
                    response.set_result(message)
                if completion := self._abandoned_leases.pop(message.call_id, None):
                    self.end_lease(completion)
        logger.error("the offload store %s has ended; continuing without KV offloading", self.info.id)
        self.cached_hashes.clear()
        for call_id, response in self._pending_responses.items():
            if not response.done():
                response.set_result(LeaseResponse(call_id, [], []))

    async def begin_read(self, keys: list[bytes]) -> LeaseResponse | None:
        """Lease the slots of `keys` for reading. The caller must call `end_lease` with `ReadComplete`."""
        call_id = next(self._call_ids)
        return await self._request_lease(ReadRequest(call_id, keys), ReadComplete(call_id))

    async def begin_write(self, keys: list[bytes], retention_flags: list[bool]) -> LeaseResponse | None:
        """Lease slots for writing `keys`. The caller must call `end_lease` with `WriteComplete`."""
        call_id = next(self._call_ids)
        return await self._request_lease(WriteRequest(call_id, keys, retention_flags), WriteComplete(call_id))

    async def call(
        self,
        request_type: type[ReserveRequest | ReadRequest | PinOnDiskRequest | StageRequest | DiscardRequest],
        *fields: Any,
    ) -> LeaseResponse:
        """Send a request and wait without a timeout. If this is cancelled, the caller must call `close`."""
        response: asyncio.Future[LeaseResponse] = asyncio.get_running_loop().create_future()
        self._pending_responses[call_id := next(self._call_ids)] = response
        self._channel.send(request_type(call_id, *fields))
        if not self._channel.is_closed:
            await response
        if self._channel.is_closed:
            raise ConnectionError(f"the host tier in {self.info.id} has ended")
        return response.result()

    def close(self) -> None:
        self._channel.close()

    def end_lease(self, completion: ReadComplete | WriteComplete) -> None:
        self._channel.send(completion)

    async def _request_lease(
        self, request: ReadRequest | WriteRequest, completion: ReadComplete | WriteComplete
    ) -> LeaseResponse | None:
        if self._channel.is_closed:
            return None
        response = self._pending_responses[request.call_id] = asyncio.Future[LeaseResponse]()
        self._channel.send(request)
        try:
            async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
                return await asyncio.shield(response)
        except (TimeoutError, asyncio.CancelledError) as error:
            if response.done():
                self.end_lease(completion)
            else:
                self._abandoned_leases[request.call_id] = completion
            if isinstance(error, asyncio.CancelledError):
                raise
        return None
