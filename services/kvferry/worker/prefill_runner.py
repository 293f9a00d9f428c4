"""Runs prefill-only sequences, which compute KV for a reader and sample no token."""

from collections.abc import Callable, Iterable

from kvferry.core.messages import PrefillReport
from kvferry.scheduler.sequence import Sequence, SequenceStatus
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import KVLoader, load_kv, load_prompt_kv


class PrefillRunner:
    """The caller must finish each sequence. `local_loaders` read the offload tiers, if there are any."""

    def __init__(self, engine_client: EngineClient, local_loaders: list[KVLoader]) -> None:
        self._engine_client = engine_client
        self._local_loaders = local_loaders

    async def allocate_and_load(
        self,
        sequence: Sequence,
        remote_loaders: Iterable[KVLoader] = (),
        stall_timeout_s: float | None = None,
    ) -> PrefillReport:
        """Allocate the blocks of `sequence` and load its cached KV. It takes no step until `run_until`."""
        await self._engine_client.wait_for_allocation(
            sequence, needs_remote_kv=True, stall_timeout_s=stall_timeout_s
        )
        return await load_prompt_kv(sequence, [*self._local_loaders, *remote_loaders])

    async def run_until(self, sequence: Sequence, condition: Callable[[], bool]) -> None:
        """Let the engine compute `sequence` until `condition` holds, and reload it after a preemption."""

        def is_waiting_for_kv() -> bool:
            return sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV

        client = self._engine_client
        client.resume_request(sequence)
        while not condition():
            await client.wait_until(sequence.request_id, lambda: condition() or is_waiting_for_kv())
            if is_waiting_for_kv():
                assert sequence.prefill_report is not None
                for result in await load_kv(sequence, self._local_loaders):
                    sequence.prefill_report.transfers += result.transfers
                client.resume_request(sequence)
