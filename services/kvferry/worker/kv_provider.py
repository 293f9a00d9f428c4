"""The sending side of KV transfers between workers. `worker.messages` describes the protocol."""

import asyncio

from kvferry.core import logs
from kvferry.core.hashing import split_hashes
from kvferry.core.rpc import RpcChannel
from kvferry.kv_transfer.manager import KVTransferMetadata
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.kv_loaders.puller import KVPuller
from kvferry.worker.messages import PeerKVRequest, PrefillComplete, PrefixKVRequest, RequestRejected
from kvferry.worker.peers import PeerSession
from kvferry.worker.prefill_runner import PrefillRunner

# On a shared device, the sequences that wait for a remote prefill may hold the blocks that it needs.
_ALLOCATION_STALL_TIMEOUT_S = 10.0


class KVProvider:
    """Exports blocks, and holds them until the reader aborts the request or `lease_s` has passed."""

    def __init__(self, prefill_runner: PrefillRunner, puller: KVPuller, lease_s: float) -> None:
        self._prefill_runner = prefill_runner
        self._puller = puller
        self._engine_client = puller.engine_client
        self._transfer_manager = puller.transfer_manager
        self._kv_cache_manager = puller.engine_client.scheduler.kv_cache_manager
        self._lease_s = lease_s
        self._peer_reads: dict[asyncio.Task[None], tuple[RpcChannel, str]] = {}

    def start_peer_read(self, message: PeerKVRequest, channel: RpcChannel) -> None:
        context = logs.create_request_context(message.request_id)
        task = asyncio.create_task(self._serve_peer_read(message, channel), context=context)
        self._peer_reads[task] = channel, message.request_id
        task.add_done_callback(self._peer_reads.pop)

    def cancel_peer_reads(self, channel: RpcChannel, request_id: str | None = None) -> None:
        """End the reads of `request_id` on `channel`, or all reads on it if `request_id` is None."""
        for task, (read_channel, read_id) in self._peer_reads.items():
            if read_channel is channel and request_id in (None, read_id):
                task.cancel()

    async def serve_prefill(self, sequence: Sequence, num_held_tokens: int, session: PeerSession) -> None:
        """Compute `sequence`, and export each chunk after the reader's first `num_held_tokens`.

        The caller cancels this when the reader aborts the request, and must then finish `sequence`.
        """
        report = await self._prefill_runner.allocate_and_load(
            sequence, stall_timeout_s=_ALLOCATION_STALL_TIMEOUT_S
        )
        if sequence.num_computed_tokens < num_held_tokens:
            report.transfers += (await self._pull_prefix(sequence, session)).transfers
        end = num_held_tokens
        while (start := end) < len(sequence.token_ids):
            await self._prefill_runner.run_until(
                sequence,
                lambda: self._get_num_exportable_tokens(sequence) > start,  # noqa: B023
            )
            end = self._get_num_exportable_tokens(sequence)
            session.channel.send(await self._transfer_manager.export_blocks(sequence, start, end))
        session.channel.send(PrefillComplete(sequence.request_id, report.cached_tokens, report.transfers))
        await asyncio.sleep(self._lease_s)

    async def _pull_prefix(self, sequence: Sequence, session: PeerSession) -> LoadResult:
        """Pull the part of the prompt that the decode worker has cached and this worker has not."""
        result, allocation_event = LoadResult(KVSource.PEER), self._engine_client.record_device_event()
        session.channel.send(PrefixKVRequest(sequence.request_id, sequence.num_computed_tokens))
        if isinstance(response := await session.receive(self._lease_s), KVTransferMetadata):
            await self._puller.pull(response, sequence, allocation_event, "decode_to_prefill", result)
        return result

    def _get_num_exportable_tokens(self, sequence: Sequence) -> int:
        num_tokens = sequence.num_computed_tokens
        if num_tokens == len(sequence.token_ids):
            return num_tokens
        # The next step would free the blocks of a window before the reader could pull them.
        return 0 if self._kv_cache_manager.windowed_groups else num_tokens - num_tokens % sequence.block_size

    async def _serve_peer_read(self, message: PeerKVRequest, channel: RpcChannel) -> None:
        lease = self._kv_cache_manager.lease_cached_prefix(
            message.request_id, message.root, split_hashes(message.hashes)
        )
        try:
            if lease.num_tokens <= message.start:
                channel.send(RequestRejected(message.request_id, "the prefix is no longer cached"))
                return
            channel.send(await self._transfer_manager.export_blocks(lease, message.start, lease.num_tokens))
            await asyncio.sleep(self._lease_s)
        finally:
            self._engine_client.release_lease(lease)
