"""Loads a prefix from the device cache of another worker."""

from dataclasses import dataclass

from kvferry.core.config import WorkerInfo
from kvferry.core.messages import AbortRequest
from kvferry.kv_transfer.manager import KVTransferMetadata
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.messages import PeerKVRequest
from kvferry.worker.peers import PeerConnections

_RESPONSE_TIMEOUT_S = 5.0


@dataclass
class PeerLoader:
    puller: KVPuller
    connections: PeerConnections
    peer: WorkerInfo
    session_id: str

    def can_load(self, sequence: Sequence) -> bool:
        return sequence.num_computed_tokens < sequence.num_reusable_blocks * sequence.block_size

    async def load(self, sequence: Sequence) -> LoadResult:
        result = LoadResult(KVSource.PEER)
        allocation_event = self.puller.engine_client.record_device_event()
        hashes = b"".join(sequence.block_hashes[: sequence.num_reusable_blocks])
        try:
            async with self.connections.open_session(self.peer, self.session_id) as session:
                session.channel.send(
                    PeerKVRequest(self.session_id, sequence.root_hash, hashes, sequence.num_computed_tokens)
                )
                try:
                    if isinstance(response := await session.receive(_RESPONSE_TIMEOUT_S), KVTransferMetadata):
                        await self.puller.pull(response, sequence, allocation_event, "peer", result)
                finally:
                    session.channel.send(AbortRequest(self.session_id))
        except OSError as error:  # Includes TimeoutError.
            result.error = f"{self.peer.id} cannot be reached: {error!r}"
        return result
