"""Messages and identifiers for the reuse of a prompt's shared segments.

A run is KV in dedicated blocks with the rotary embedding of its keys removed, so that it can be copied to any
position. Its blocks are cached, offloaded, indexed and transferred like any others. Their hashes derive from
the run's id and not from a token chain, so a prefix cache lookup never matches them.
"""

from array import array
from hashlib import sha256
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvferry.core.config import WorkerInfo
from kvferry.core.hashing import HASH_BYTES

_COUNTER_BYTES = 4
SegmentOutcome = Literal["reused", "shifted", "exact", "dense"]
SegmentFallbackReason = Literal["few_anchors", "distance", "entropy", "other_segment", "no_memory"]


class Reuse(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lets the KV of a request's segments be estimated, which can change the reply."""

    mode: Annotated[Literal["anchors", "shift"], Meta(description="`shift` corrects nothing.")] = "anchors"
    max_distance: Annotated[float, Meta(description="From the nearest anchors, 0 to 2.")] = 0.3
    max_entropy: Annotated[float, Meta(description="Of the anchors' weights, 0 to 1.")] = 0.9


class DecodedSegmentSource(Struct, frozen=True):
    """Locates a segment in the output of an earlier sequence."""

    request_id: str
    offset: int
    worker: str


class SegmentSpan(Struct, frozen=True):
    """Marks tokens [start, end) of a prompt as a segment."""

    name: str
    start: int
    end: int
    decoded: DecodedSegmentSource | None = None


class SegmentPlan(Struct, frozen=True, kw_only=True):
    """Lists a prompt's segments. `spans` are sorted, non-empty, and exclude the first and last token."""

    reuse: Reuse
    spans: list[SegmentSpan]
    lead: bytes  # The array("i") of tokens that precede a text when its base KV is computed.
    holders: dict[bytes, WorkerInfo] = {}  # Maps a run's id to another worker that has cached the run.


class SegmentReceipt(Struct, kw_only=True):
    """Reports how the KV of one segment was obtained."""

    request_id: str = ""
    name: str
    tokens: int
    outcome: SegmentOutcome
    doubt: SegmentFallbackReason | None = None  # The reason for a "dense" outcome.
    base: Literal["decoded", "cached", "computed"] | None = None
    distance: float | None = None
    entropy: float | None = None
    anchors: list[str] = []  # The ids of the blended anchors, by descending weight.


class Anchor(Struct):
    """Describes a run that holds the measured KV offsets of a segment and of the fixed text after it."""

    id: bytes  # Random, so that receipts can expose it.
    origin: bytes  # The id of the base run that the offsets are relative to.
    segment_tokens: int
    num_tokens: int
    uses: int = 0


class ListAnchorsRequest(Struct, tag="ListAnchors"):
    request_id: str
    slot: bytes


class ListAnchorsResponse(Struct, tag="Anchors"):
    request_id: str
    anchors: list[Anchor]


def _hash_run_id(kind: bytes, scope: bytes, content: bytes) -> bytes:
    """Hash a run id. `scope` is or derives from a root hash, which covers weights, layout and tenant."""
    return sha256(b"run " + kind + scope + content).digest()[:HASH_BYTES]


def get_head_run_id(root: bytes, tokens: "array[int]", plan: SegmentPlan) -> bytes:
    """Return the id of the run with the exact KV of the last, possibly partial, block before the segments."""
    return _hash_run_id(b"head", root, tokens[: plan.spans[0].start].tobytes())


def get_text_run_id(root: bytes, text: "array[int]", plan: SegmentPlan) -> bytes:
    return _hash_run_id(b"text", root, sha256(plan.lead).digest() + text.tobytes())


def get_output_run_id(root: bytes, request_id: str) -> bytes:
    return _hash_run_id(b"said", root, request_id.encode())


def get_gap_ranges(plan: SegmentPlan) -> list[range]:
    """Return the range of fixed text after each segment. The last is empty, as that text is computed."""
    end = plan.spans[-1].end
    return [*(range(one.end, other.start) for one, other in pairwise(plan.spans)), range(end, end)]


def get_slot_ids(root: bytes, tokens: "array[int]", plan: SegmentPlan) -> list[bytes]:
    """Return for each segment an id of its position in the template, which is the key of its anchor pool."""
    names = [get_head_run_id(root, tokens, plan)]
    for span, gap in zip(plan.spans, get_gap_ranges(plan), strict=True):
        following = tokens[gap.start : gap.stop].tobytes()
        names.append(_hash_run_id(b"slot", names[-1], f"{span.name}\0".encode() + following))
    return names[1:]


def get_run_block_hashes(run: bytes, num_blocks: int) -> list[bytes]:
    return [run[:-_COUNTER_BYTES] + index.to_bytes(_COUNTER_BYTES) for index in range(num_blocks)]
