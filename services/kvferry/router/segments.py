"""Lookup of the workers that cache the KV runs of a prompt's shared segments."""

from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from kvferry.core.segments import (
    SegmentPlan,
    get_head_run_id,
    get_output_run_id,
    get_run_block_hashes,
    get_text_run_id,
)
from kvferry.router.placement import WorkerState
from kvferry.router.prefix_index import PrefixIndex


def locate_segment_runs(
    plan: SegmentPlan, root: bytes, tokens: "array[int]", index: PrefixIndex, peers: Sequence[WorkerState]
) -> SegmentPlan:
    """Return `plan` with a source among `peers` for each run.

    A worker that caches the head run has served this template before.
    """
    if not (plan.spans and peers):
        return plan
    decoded_by = {get_head_run_id(root, tokens, plan): ""}
    for span in plan.spans:
        decoded_by[get_text_run_id(root, tokens[span.start : span.end], plan)] = ""
        if span.decoded:  # The index may not contain this run yet.
            decoded_by[get_output_run_id(root, span.decoded.request_id)] = span.decoded.worker
    holders = {}
    for run, worker_id in decoded_by.items():
        num_cached_blocks = index.match_prefix(get_run_block_hashes(run, 1)).num_device_blocks
        if candidates := [
            peer for peer in peers if num_cached_blocks[peer.index] or peer.info.id == worker_id
        ]:
            holders[run] = min(
                candidates, key=lambda peer: (not num_cached_blocks[peer.index], peer.load_cost)
            ).info
    return replace(plan, holders=holders)
