"""Loads or computes the bases and anchors that a prompt needs, before the prompt allocates blocks."""

import asyncio
from array import array
from itertools import islice

from kvferry.core.segments import Anchor, get_output_run_id
from kvferry.worker.segments.anchors import AnchorEntry, AnchorPools
from kvferry.worker.segments.matching import MIN_ANCHORS, ResidentAnchors
from kvferry.worker.segments.prompt import PromptRange, SegmentedPrompt, SegmentPart
from kvferry.worker.segments.run_cache import SegmentRunCache
from kvferry.worker.segments.run_loader import SegmentRunLoader
from kvferry_kernels.kv_ops.fingerprints import NUM_NEIGHBORS

_MAX_ANCHOR_POOL_FRACTION = 2 / 3  # Of the worker's blocks.


class SegmentPrefetcher:
    def __init__(self, runs: SegmentRunCache, pools: AnchorPools, loader: SegmentRunLoader) -> None:
        self._runs = runs
        self._pools = pools
        self._loader = loader

    async def prefetch(self, prompt: SegmentedPrompt) -> None:
        """Cache the runs of `prompt`. No reference is kept, so they may be evicted before they are used."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._prefetch_head(prompt))
            for part in prompt.parts:
                tasks.create_task(self._prefetch_segment(prompt, part))
                if part.gap.positions:
                    tasks.create_task(self._load_or_compute_text(prompt, part.gap))
                if prompt.plan.reuse.mode == "anchors":
                    tasks.create_task(self._prefetch_anchors(prompt, part.slot_id))

    def add_anchor(self, slot: bytes, anchor: Anchor) -> None:
        entry = AnchorEntry(anchor, self._runs.get_block_hashes(anchor.id, anchor.num_tokens))
        self._runs.pool.raise_retention_priority(self._runs.pool.get_cached_blocks(entry.block_hashes))
        self._pools.add(slot, entry, int(_MAX_ANCHOR_POOL_FRACTION * self._runs.pool.num_total_blocks))

    def get_resident_anchors(self, slot: bytes) -> ResidentAnchors:
        """Return the anchors of `slot` with their blocks, and remove evicted anchors from the pool."""
        resident_anchors = []
        for entry in self._pools.get_entries(slot):
            if blocks := self._runs.get_cached_blocks(entry.block_hashes):
                resident_anchors.append((entry.anchor, blocks))
            else:
                self._pools.remove(slot, entry)
        return resident_anchors

    async def _prefetch_head(self, prompt: SegmentedPrompt) -> None:
        sequence, head = prompt.sequence, prompt.head
        prefix_hashes = sequence.block_hashes[: head.positions.start // sequence.block_size]
        async with self._loader.get_lock(head.run_id):
            if not (await self._load_range(prompt, head) and await self._load_prefix(prompt, prefix_hashes)):
                tokens = sequence.token_ids[: head.positions.stop]
                if report := await self._loader.compute_run(
                    sequence, head.run_id, tokens, head.positions.start, len(tokens)
                ):
                    prompt.transfer_receipts += report.transfers
                    prompt.computed_ranges.append(range(report.cached_tokens, len(tokens)))

    async def _load_prefix(self, prompt: SegmentedPrompt, hashes: list[bytes]) -> bool:
        peer = prompt.plan.holders.get(prompt.head.run_id)
        return not hashes or await self._loader.load_run(
            prompt.sequence, hashes, peer, prompt.transfer_receipts
        )

    async def _prefetch_segment(self, prompt: SegmentedPrompt, part: SegmentPart) -> None:
        if decoded := part.span.decoded:
            run = get_output_run_id(prompt.sequence.root_hash, decoded.request_id)
            output_range = PromptRange(part.segment.positions, run, decoded.offset)
            async with self._loader.get_lock(run):
                if await self._load_range(prompt, output_range):
                    part.segment, part.receipt.base = output_range, "decoded"
                    return
        part.receipt.base = "cached" if await self._load_or_compute_text(prompt, part.segment) else "computed"

    async def _load_or_compute_text(self, prompt: SegmentedPrompt, prompt_range: PromptRange) -> bool:
        """Return whether the run was cached. Otherwise compute it after the prefix `plan.lead`."""
        async with self._loader.get_lock(prompt_range.run_id):
            if await self._load_range(prompt, prompt_range):
                return True
            lead = array("i", prompt.plan.lead)
            tokens = (
                lead + prompt.sequence.token_ids[prompt_range.positions.start : prompt_range.positions.stop]
            )
            await self._loader.compute_run(prompt.sequence, prompt_range.run_id, tokens, len(lead), len(lead))
            prompt.computed_ranges.append(prompt_range.positions)
            return False

    async def _load_range(self, prompt: SegmentedPrompt, prompt_range: PromptRange) -> bool:
        block_hashes, peer = (
            self._runs.get_block_hashes(prompt_range.run_id, prompt_range.end),
            prompt.plan.holders.get(prompt_range.run_id),
        )
        return await self._loader.load_run(prompt.sequence, block_hashes, peer, prompt.transfer_receipts)

    async def _prefetch_anchors(self, prompt: SegmentedPrompt, slot: bytes) -> None:
        """Refill the pool of `slot` only if it has fewer than `MIN_ANCHORS`, because anchors are large."""
        async with self._loader.get_lock(slot):
            pool = self._pools.get_entries(slot)
            cached_entries = (entry for entry in pool if self._runs.get_cached_blocks(entry.block_hashes))
            if len([*islice(cached_entries, MIN_ANCHORS)]) == MIN_ANCHORS:
                return
            candidates = {entry.anchor.id: entry.anchor for entry in pool}
            if peer := prompt.plan.holders.get(prompt.head.run_id):
                candidates |= {
                    a.id: a for a in await self._loader.list_peer_anchors(prompt.sequence, peer, slot)
                }
            for anchor, _ in self.get_resident_anchors(slot):
                candidates.pop(anchor.id, None)
            for anchor in sorted(candidates.values(), key=lambda anchor: -anchor.uses)[:NUM_NEIGHBORS]:
                block_hashes = self._runs.get_block_hashes(anchor.id, anchor.num_tokens)
                if await self._loader.load_run(prompt.sequence, block_hashes, peer, prompt.transfer_receipts):
                    self.add_anchor(slot, anchor)
                else:
                    peer = None  # The peer may have stalled, and each further attempt would time out.
