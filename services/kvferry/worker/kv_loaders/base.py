"""The `KVLoader` protocol, and the loop that tries a request's loaders in order.

This module imports neither torch nor asyncio, so that the simulator can run it with simulated loaders.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Protocol

from kvferry.core.messages import PrefillReport
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentReceipt
from kvferry.scheduler.sequence import Sequence


class KVSource(Enum):
    """The sources of KV outside the local prefix cache, in the order in which a request tries them."""

    OFFLOAD = auto()
    PEER = auto()
    SEGMENTS = auto()
    REMOTE_PREFILL = auto()


@dataclass(slots=True)
class LoadResult:
    """The outcome of one `KVLoader.load` call."""

    source: KVSource
    num_loaded_tokens: int = 0  # The increase of the sequence's `num_computed_tokens`.
    # The number of tokens with KV that no worker computed for this request, over all sources so far.
    # If it is None, the loaded tokens are cache hits for OFFLOAD and PEER, and computed for REMOTE_PREFILL.
    num_cached_tokens: int | None = None
    transfers: list[TransferReceipt] = field(default_factory=list)
    segments: list[SegmentReceipt] = field(default_factory=list)
    error: str | None = None  # The reason why the load ended early.
    is_final: bool = False  # The KV is approximate, so no later loader may extend it.


class KVLoader(Protocol):
    """Loads KV from one source into the blocks of a sequence in status `WAITING_FOR_REMOTE_KV`."""

    def can_load(self, sequence: Sequence) -> bool:
        """Return whether the source may have KV beyond `sequence.num_computed_tokens`."""

    async def load(self, sequence: Sequence) -> LoadResult:
        """Advance `sequence` over the KV that arrives intact. A failure of the source does not raise."""


async def load_kv(sequence: Sequence, loaders: Iterable[KVLoader]) -> list[LoadResult]:
    """Try `loaders` in order. The engine computes the tokens that none of them supplies."""
    results = []
    for loader in loaders:
        if loader.can_load(sequence):
            results.append(await loader.load(sequence))
            if results[-1].is_final:
                break
    return results


async def load_prompt_kv(sequence: Sequence, loaders: Iterable[KVLoader]) -> PrefillReport:
    """Run `load_kv` after the first admission of `sequence`, and complete its prefill report."""
    report = sequence.prefill_report
    assert report is not None
    for result in await load_kv(sequence, loaders):
        _add_to_report(report, result, sequence.num_computed_tokens)
    report.transfers.sort(key=attrgetter("submit_us"))
    return report


def _add_to_report(report: PrefillReport, result: LoadResult, num_computed_tokens: int) -> None:
    report.transfers += result.transfers
    report.segments += result.segments
    if result.num_cached_tokens is not None:
        report.cached_tokens = result.num_cached_tokens
    match result.source:
        case KVSource.OFFLOAD:
            report.restored_tokens = result.num_loaded_tokens
            report.cached_tokens += result.num_loaded_tokens
        case KVSource.PEER:
            report.borrowed_tokens = result.num_loaded_tokens
            report.cached_tokens += result.num_loaded_tokens
        case KVSource.REMOTE_PREFILL:
            report.fallback = result.error
            report.remote_tokens = min(result.num_loaded_tokens, num_computed_tokens - report.cached_tokens)
