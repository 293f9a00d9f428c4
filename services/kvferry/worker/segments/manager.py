"""Estimates the KV of all of a prompt's segments, or creates anchors from its dense prefill."""

import secrets
from dataclasses import dataclass

import numpy as np

from kvferry.core.hashing import HASH_BYTES
from kvferry.core.segments import Anchor, Reuse, SegmentPlan, get_output_run_id
from kvferry.device.runtime import DeviceEvent
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.engine_client import EngineClient
from kvferry.worker.kv_loaders.base import KVSource, LoadResult
from kvferry.worker.segments import matching
from kvferry.worker.segments.anchors import MAX_ANCHORS_PER_POOL, AnchorPools
from kvferry.worker.segments.matching import AnchorQuery
from kvferry.worker.segments.prefetcher import SegmentPrefetcher
from kvferry.worker.segments.prompt import PromptRange, SegmentedPrompt, SegmentPart
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry.worker.segments.run_loader import SegmentRunLoader
from kvferry_kernels.kv_ops.fingerprints import AnchorMatchOutput

_CREDITED_WEIGHT_FRACTION = 0.9  # The heaviest anchors that sum to this fraction count as used.


class SegmentReuseManager:
    """Owns a worker's anchor pools. It exists only if `get_unsupported_reason` returns None."""

    def __init__(
        self,
        engine_client: EngineClient,
        runs: SegmentRunCache,
        run_loader: SegmentRunLoader,
        block_bytes: int,
    ) -> None:
        self._engine_client = engine_client
        self._block_bytes = block_bytes
        self._runs = runs
        self._pools = AnchorPools(runs.discard)
        self._prefetcher = SegmentPrefetcher(runs, self._pools, run_loader)

    def list_anchors(self, slot: bytes) -> list[Anchor]:
        """Return the anchors of `slot` whose blocks are all cached on the device."""
        entries = self._pools.get_entries(slot)
        return [entry.anchor for entry in entries if self._runs.get_cached_blocks(entry.block_hashes)]

    async def create_loader(self, sequence: Sequence, plan: SegmentPlan) -> "SegmentLoader":
        """Prefetch the runs that `plan` needs. Call this before `sequence` is queued."""
        prompt = SegmentedPrompt(sequence, plan)
        if prompt.parts:
            await self._prefetcher.prefetch(prompt)
        return SegmentLoader(self, prompt)

    async def load_estimated_kv(self, prompt: SegmentedPrompt) -> bool:
        """Advance the sequence to the end of its last segment, or return False if any falls back."""
        sequence, start = prompt.sequence, prompt.sequence.num_computed_tokens
        for part in prompt.parts:
            if part.gap.positions.stop <= start:
                part.receipt.outcome = "exact"
        if not (parts := [part for part in prompt.parts if part.receipt.outcome != "exact"]):
            return False
        ranges = [prompt.head] * (start < prompt.head.positions.stop)
        ranges += (prompt_range for part in parts for prompt_range in (part.segment, part.gap))
        if start < ranges[0].positions.start or not all(
            prompt_range.resolve_blocks(self._runs) for prompt_range in ranges
        ):
            for part in parts:
                part.receipt.doubt = "no_memory"
            return False
        if not await self._estimate_kv(prompt, parts, ranges):
            return False
        sequence.max_cacheable_blocks = start // sequence.block_size  # All later KV is approximate.
        self._engine_client.advance_to(sequence, ranges[-1].positions.stop)
        for part in parts:
            part.receipt.outcome = "reused" if prompt.plan.reuse.mode == "anchors" else "shifted"
        return True

    async def _estimate_kv(
        self, prompt: SegmentedPrompt, parts: list[SegmentPart], ranges: list[PromptRange]
    ) -> bool:
        """Write the estimated KV of `ranges`, and return whether it passes the thresholds.

        The write is queued before the thresholds are checked, so that the device does not wait for the host,
        and so that no allocation can evict its inputs first.
        """
        runs, queries = self._runs, {}
        for part in parts if prompt.plan.reuse.mode == "anchors" else ():
            if len(pool := self._prefetcher.get_resident_anchors(part.slot_id)) < matching.MIN_ANCHORS:
                part.receipt.doubt = "few_anchors"
            else:
                queries[part] = AnchorQuery(part.segment.get_slots(runs), len(part.gap.positions), pool)
        match = matching.match_segments(runs, [*queries.values()]) if queries else None
        match_event = match and DeviceEvent(runs.device, match.distances, match.anchor_weights)
        if is_written := not any(part.receipt.doubt for part in parts):
            self._write_blended_kv(prompt.sequence, ranges, match)
        anchors = [block for query in queries.values() for _, blocks in query.anchors for block in blocks]
        runs.pool.touch(
            reversed(anchors + [block for prompt_range in ranges for block in prompt_range.blocks])
        )
        if match_event:
            _evaluate_matches(prompt.plan.reuse, parts, queries, *await match_event.wait())
        is_rejected = any(part.receipt.doubt for part in parts)
        if is_written and is_rejected:
            await DeviceEvent(runs.device).wait()  # A transfer may write to these blocks next.
        return not is_rejected

    def _write_blended_kv(
        self, sequence: Sequence, ranges: list[PromptRange], match: AnchorMatchOutput | None
    ) -> None:
        """Write the KV of the tokens of `ranges` that `sequence` has not computed."""
        runs, start, end = self._runs, sequence.num_computed_tokens, ranges[-1].positions.stop
        bases = np.concatenate([prompt_range.get_slots(runs) for prompt_range in ranges])[
            start - ranges[0].positions.start :
        ]
        offsets = (match.source_slots, match.weights) if match else ()
        runs.blend(
            runs.get_slots(sequence.block_tables.block_ids[0], start, end),
            bases,
            np.arange(start, end),
            *offsets,
        )

    def cache_results(self, prompt: SegmentedPrompt) -> None:
        """Store a finished sequence's output as a run, and create anchors from its dense segments."""
        sequence = prompt.sequence
        start, end = sequence.num_prompt_tokens, len(sequence.token_ids) - 1  # The last token has no KV.
        if not len(sequence.block_tables) or sequence.num_computed_tokens < end or end < start:
            return
        if end > start and not (sequence.num_resumed_tokens or sequence.exceeds_device):
            run = get_output_run_id(sequence.root_hash, sequence.request_id)
            self._runs.store_run(run, sequence.block_tables.block_ids[0], start, end)
        if prompt.plan.reuse.mode == "anchors":
            for part in prompt.parts:
                if part.receipt.outcome != "reused":
                    self._maybe_add_anchor(sequence, part)
        self._engine_client.stats.anchor_bytes = self._pools.num_blocks * self._block_bytes

    def _maybe_add_anchor(self, sequence: Sequence, part: SegmentPart) -> None:
        """Add `part` as an anchor. If existing anchors match it, add it only while the pool is not full."""
        runs, pool, segment, gap = self._runs, self._pools.get_entries(part.slot_id), part.segment, part.gap
        is_useful = len(pool) < MAX_ANCHORS_PER_POOL or part.receipt.doubt in ("distance", "entropy")
        is_duplicate = sum(entry.anchor.origin == segment.run_id for entry in pool) >= matching.MIN_ANCHORS
        if is_duplicate or not (is_useful and segment.resolve_blocks(runs) and gap.resolve_blocks(runs)):
            return
        start, end = segment.positions.start, gap.positions.stop
        anchor = Anchor(secrets.token_bytes(HASH_BYTES), segment.run_id, len(segment.positions), end - start)
        with runs.pin_blocks(segment.blocks + gap.blocks):
            if not (blocks := runs.store_run(anchor.id, sequence.block_tables.block_ids[0], start, end)):
                return
            runs.convert_to_anchor(blocks, segment.get_slots(runs), gap.get_slots(runs))
        self._prefetcher.add_anchor(part.slot_id, anchor)


@dataclass
class SegmentLoader:
    """The `KVLoader` that estimates the KV of one prompt's segments."""

    manager: SegmentReuseManager
    prompt: SegmentedPrompt

    def can_load(self, sequence: Sequence) -> bool:
        return True  # `load` also reports the segments that the prefix cache has supplied.

    async def load(self, sequence: Sequence) -> LoadResult:
        start = sequence.num_computed_tokens
        is_estimated = await self.manager.load_estimated_kv(self.prompt)
        return LoadResult(
            KVSource.SEGMENTS,
            num_loaded_tokens=sequence.num_computed_tokens - start,
            num_cached_tokens=self.prompt.count_cached_tokens(),
            transfers=self.prompt.transfer_receipts,
            segments=[part.receipt for part in self.prompt.parts],
            is_final=is_estimated,
        )

    def cache_results(self) -> None:
        """Call this once, after the sequence has finished and before its blocks are freed."""
        self.manager.cache_results(self.prompt)


def _evaluate_matches(
    reuse: Reuse,
    parts: list[SegmentPart],
    queries: dict[SegmentPart, AnchorQuery],
    distances: list[list[float]],
    weights: list[list[float]],
) -> None:
    """Set a fallback reason in the receipt of every part, or else the anchors of every part."""
    for (part, query), row in zip(queries.items(), distances, strict=True):
        receipt, count = part.receipt, len(query.anchors)
        receipt.distance, receipt.entropy = max(row[-1], 0.0), matching.compute_entropy(row[:count])
        receipt.doubt = matching.get_fallback_reason(reuse, receipt.distance, receipt.entropy, count)
    if any(part.receipt.doubt for part in parts):
        for part in parts:
            part.receipt.doubt = part.receipt.doubt or "other_segment"
        return
    for (part, query), row in zip(queries.items(), weights, strict=True):
        part.receipt.anchors = _record_anchor_usage(
            [anchor for anchor, _ in query.anchors], row[: len(query.anchors)]
        )


def _record_anchor_usage(anchors: list[Anchor], weights: list[float]) -> list[str]:
    """Count a use of the heaviest anchors. Return the ids of all with a weight, heaviest first."""
    ranked = sorted(
        (pair for pair in zip(weights, anchors, strict=True) if pair[0]), key=lambda pair: -pair[0]
    )
    remaining_weight = _CREDITED_WEIGHT_FRACTION * sum(weights)
    for weight, anchor in ranked:
        anchor.uses += remaining_weight > 0
        remaining_weight -= weight
    return [anchor.id.hex() for _, anchor in ranked]
