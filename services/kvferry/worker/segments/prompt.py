"""The division of a prompt into ranges, each with the run that holds its base KV."""

from dataclasses import dataclass, field

from kvferry.core import segments
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentPlan, SegmentReceipt, SegmentSpan
from kvferry.scheduler.sequence import Sequence
from kvferry.worker.long_context.staging_cache import IntArray
from kvferry.worker.segments.run_cache import SegmentRunCache


@dataclass(eq=False)
class PromptRange:
    """The prompt tokens at `positions`. Their base KV is in run `run_id`, starting at token `offset`."""

    positions: range
    run_id: bytes
    offset: int = 0
    blocks: list[int] = field(default_factory=list)  # The run's block ids at the last `resolve_blocks`.

    @property
    def end(self) -> int:
        return self.offset + len(self.positions)

    def resolve_blocks(self, runs: SegmentRunCache) -> bool:
        self.blocks = runs.get_cached_blocks(runs.get_block_hashes(self.run_id, self.end)) or []
        return bool(self.blocks) or not self.positions

    def get_slots(self, runs: SegmentRunCache) -> IntArray:
        return runs.get_slots(self.blocks, self.offset, self.end)


@dataclass(eq=False)
class SegmentPart:
    """A segment and the fixed text after it."""

    span: SegmentSpan
    slot_id: bytes
    segment: PromptRange
    gap: PromptRange
    receipt: SegmentReceipt


class SegmentedPrompt:
    """A prompt as cached prefix blocks, the `head`, the `parts`, and a suffix that is always computed."""

    def __init__(self, sequence: Sequence, plan: SegmentPlan) -> None:
        self.sequence = sequence
        self.plan = plan
        self.transfer_receipts: list[TransferReceipt] = []
        self.computed_ranges: list[range] = []  # The positions whose base KV was computed for this request.
        self.parts: list[SegmentPart] = []
        if not plan.spans:
            return
        root, tokens, first = sequence.root_hash, sequence.token_ids, plan.spans[0].start
        start = (first - 1) // sequence.block_size * sequence.block_size
        self.head = PromptRange(range(start, first), segments.get_head_run_id(root, tokens, plan))
        for span, slot, gap in zip(
            plan.spans, segments.get_slot_ids(root, tokens, plan), segments.get_gap_ranges(plan), strict=True
        ):
            receipt = SegmentReceipt(
                request_id=sequence.request_id, name=span.name, tokens=span.end - span.start, outcome="dense"
            )
            self.parts.append(
                SegmentPart(
                    span,
                    slot,
                    self._make_text_range(range(span.start, span.end)),
                    self._make_text_range(gap),
                    receipt,
                )
            )

    def count_cached_tokens(self) -> int:
        """Return how many of the sequence's computed tokens no worker computed for this request."""
        end = self.sequence.num_computed_tokens
        return end - sum(
            len(range(positions.start, min(positions.stop, end))) for positions in self.computed_ranges
        )

    def _make_text_range(self, positions: range) -> PromptRange:
        text = self.sequence.token_ids[positions.start : positions.stop]
        return PromptRange(positions, segments.get_text_run_id(self.sequence.root_hash, text, self.plan))
