"""The decode worker's side of a remote prefill. `worker.messages` describes the protocol."""

from dataclasses import dataclass

from kvferry.core.config import WorkerInfo
from kvferry.core.messages import AbortRequest
from kvferry.device.runtime import DeviceEvent
from kvferry.kv_transfer.manager import KVTransferMetadata
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.messages import PrefillComplete, PrefixKVRequest, RemotePrefillRequest, RequestRejected
from kvferry.worker.peers import PeerConnections, PeerSession


@dataclass
class RemotePrefillLoader:
    """Has `prefill_worker` compute all tokens but the last, which the decode worker needs for its logits."""

    puller: KVPuller
    connections: PeerConnections
    prefill_worker: WorkerInfo
    timeout_s: float  # For each message from `prefill_worker`.

    def can_load(self, sequence: Sequence) -> bool:
        return sequence.num_computed_tokens < len(sequence.token_ids) - 1

    async def load(self, sequence: Sequence) -> LoadResult:
        result = LoadResult(KVSource.REMOTE_PREFILL)
        allocation_event = self.puller.engine_client.record_device_event()
        try:
            async with self.connections.open_session(self.prefill_worker, sequence.request_id) as session:
                session.channel.send(_build_request(sequence))
                try:
                    await self._receive_chunks(sequence, session, allocation_event, result)
                except TimeoutError:
                    result.error = f"the prefill worker sent no message for {self.timeout_s:g} s"
                finally:
                    session.channel.send(AbortRequest(sequence.request_id))
        except OSError as error:
            result.error = f"{self.prefill_worker.id} cannot be reached: {error}"
        return result

    async def _receive_chunks(
        self, sequence: Sequence, session: PeerSession, allocation_event: DeviceEvent, result: LoadResult
    ) -> None:
        num_held_tokens = sequence.num_computed_tokens
        while result.error is None:
            match await session.receive(self.timeout_s):
                case PrefixKVRequest(start=start):
                    session.channel.send(
                        await self.puller.transfer_manager.export_blocks(sequence, start, num_held_tokens)
                    )
                case KVTransferMetadata() as metadata:
                    await self.puller.pull(metadata, sequence, allocation_event, "prefill_to_decode", result)
                case PrefillComplete(cached_tokens=num_cached_tokens, transfers=transfers):
                    result.transfers[:0] = transfers
                    result.num_cached_tokens = max(num_held_tokens, num_cached_tokens)
                    return
                case RequestRejected(reason=reason):
                    result.error = reason


def _build_request(sequence: Sequence) -> RemotePrefillRequest:
    token_ids = sequence.token_ids[:-1]
    return RemotePrefillRequest(
        request_id=sequence.request_id,
        tokens=token_ids.tobytes(),
        root=sequence.root_hash,
        hashes=b"".join(sequence.block_hashes[: len(token_ids) // sequence.block_size]),
        tenant=sequence.tenant,
        priority=sequence.priority,
        num_held_tokens=sequence.num_computed_tokens,
        adapter=sequence.sampling_params.adapter if sequence.sampling_params else None,
    )
