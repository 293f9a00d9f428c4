"""Pulls the blocks that another worker has exported into a sequence."""

from kvferry.core.receipts import TransferDirection
from kvferry.device.runtime import DeviceEvent
from kvferry.engine.stats import update_moving_average
from kvferry.kv_transfer.manager import KVTransferManager, KVTransferMetadata
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import LoadResult


class KVPuller:
    def __init__(self, engine_client: EngineClient, transfer_manager: KVTransferManager) -> None:
        self.engine_client = engine_client
        self.transfer_manager = transfer_manager

    async def pull(
        self,
        metadata: KVTransferMetadata,
        sequence: Sequence,
        allocation_event: DeviceEvent,
        direction: TransferDirection,
        result: LoadResult,
    ) -> None:
        """Advance `sequence` to `metadata.end`, or set `result.error`. Add the receipt to `result`.

        `allocation_event` must have been recorded after the blocks of `sequence` were allocated.
        """
        client, tables, block_ids = self.engine_client, sequence.block_tables, []
        kv_cache_manager = client.scheduler.kv_cache_manager
        if metadata.start == sequence.num_computed_tokens:
            if not kv_cache_manager.allocate_receive_blocks(tables, metadata.start, metadata.end):
                result.error = "no blocks were free to receive the KV"
                return
            block_ids = tables.get_block_ids(tables.get_block_indices(metadata.start, metadata.end))
        if kv_cache_manager.windowed_groups:  # Their blocks have only just been allocated.
            allocation_event = client.record_device_event()
        receipt = await self.transfer_manager.pull_blocks(
            metadata, sequence, block_ids, allocation_event, direction
        )
        result.transfers.append(receipt)
        if receipt.status != "ok":
            result.error = f"a KV transfer ended with status {receipt.status}"
            return
        num_tokens = metadata.end - metadata.start
        result.num_loaded_tokens += num_tokens
        client.advance_to(sequence, metadata.end)
        client.stats.transfer_tokens_per_s = update_moving_average(
            client.stats.transfer_tokens_per_s, num_tokens / receipt.duration_s
        )
