"""The scheduling state of one request: its tokens, and how many of them have KV."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from kvferry.core.hashing import compute_block_hashes
from kvferry.core.math_utils import ceil_div
from kvferry.core.messages import DEFAULT_TENANT, PrefillReport, SamplingParams
from kvferry.core.trace import now_us
from kvferry.kv_cache.block_table import BlockIndex, BlockTables, make_group_hash
from kvferry.scheduler.output import ScheduledRequest

UNLIMITED = 1 << 62


class SequenceStatus(Enum):
    WAITING = auto()  # It holds no blocks.
    WAITING_FOR_REMOTE_KV = auto()  # It holds blocks that a KV loader fills, until `resume_request`.
    RUNNING = auto()
    HOLDING_KV = auto()  # It is prefill-only and fully computed, and holds its blocks for a reader.
    FINISHED = auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """Only the scheduler assigns `status` and `num_computed_tokens`."""

    request_id: str
    token_ids: array[int]
    root_hash: bytes
    block_hashes: list[bytes]  # One for each full block of `token_ids`. Extended when blocks are cached.
    block_tables: BlockTables
    block_size: int
    sampling_params: SamplingParams | None  # None makes the sequence prefill-only.
    tenant: str = DEFAULT_TENANT
    priority: int = 0  # Orders the sequences of one tenant.
    arrival_us: int = field(default_factory=now_us)
    lora_slot: int = -1
    num_resumed_tokens: int = 0  # The prompt ends in this many tokens that a failed worker generated.
    needs_remote_kv: bool = False  # Admit it as WAITING_FOR_REMOTE_KV, whatever the offload tiers hold.
    keep_blocks_on_finish: bool = False  # `finish_request` leaves its blocks to `free_blocks`.
    max_reusable_tokens: int = UNLIMITED  # Later tokens are computed, because a pooler reads their outputs.
    max_cacheable_blocks: int = UNLIMITED  # Later blocks stay out of the prefix cache: they are approximate.
    max_device_tokens: int = UNLIMITED  # The scheduler runs it up to this length. See `exceeds_device`.

    status: SequenceStatus = SequenceStatus.WAITING
    num_prompt_tokens: int = field(init=False)
    # Includes the steps in flight, because any operation that reads their blocks is queued after them.
    num_computed_tokens: int = 0
    # While the next token is on the device and not yet in `token_ids`, its index among the samples.
    pending_sample_index: int | None = None
    prefix_producer: "Sequence | None" = None  # It is computing the next block that this sequence needs.
    is_reuse_likely: bool = False  # A later request is likely to extend this one.
    prefill_report: PrefillReport | None = None  # Set from the first admission until the first output.

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + (self.pending_sample_index is not None)

    @property
    def num_uncomputed_tokens(self) -> int:
        """The number of `token_ids` that have no KV yet."""
        return max(len(self.token_ids) - self.num_computed_tokens, 0)

    @property
    def num_remaining_tokens(self) -> int:
        """The number of tokens that it may still generate, within `max_tokens` and `max_device_tokens`."""
        if self.sampling_params is None:
            return 0
        max_length = self.num_prompt_tokens + self.sampling_params.max_tokens
        if max_length > self.max_device_tokens:
            max_length = self.max_device_tokens
        return max_length - len(self.token_ids) - (self.pending_sample_index is not None)

    @property
    def exceeds_device(self) -> bool:
        """Whether it has reached `max_device_tokens` before generating `max_tokens`."""
        max_tokens = self.sampling_params.max_tokens if self.sampling_params else 0
        return self.max_device_tokens <= len(self.token_ids) < self.num_prompt_tokens + max_tokens

    @property
    def num_reusable_blocks(self) -> int:
        """The number of blocks that may come from a cache. Sampling needs the last token to be computed."""
        num_tokens = min(len(self.token_ids) - (self.sampling_params is not None), self.max_reusable_tokens)
        return min(num_tokens // self.block_size, len(self.block_hashes))

    @property
    def num_reserved_blocks(self) -> int:
        """The number of available blocks that it is about to allocate."""
        tables = self.block_tables
        return tables.num_reserved_blocks + (
            0 if self.sampling_params is None else tables.num_headroom_blocks
        )

    def get_num_blocks(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def get_group_hashes(self, block_indices: list[BlockIndex]) -> list[bytes]:
        return [make_group_hash(self.block_hashes[index], group) for group, index in block_indices]

    def get_prefix_hash(self, num_tokens: int) -> bytes:
        """Return the hash of the first `num_tokens`, which may end in a partial block."""
        num_full_blocks, remainder = divmod(num_tokens, self.block_size)
        parent_hash = self.block_hashes[num_full_blocks - 1] if num_full_blocks else self.root_hash
        if not remainder:
            return parent_hash
        partial_block = self.token_ids[num_tokens - remainder : num_tokens]
        return compute_block_hashes(parent_hash, partial_block, remainder)[0]

    def extend_block_hashes(self, num_blocks: int) -> None:
        """Make `block_hashes` cover the first `num_blocks` blocks of `token_ids`."""
        hashes, block_size = self.block_hashes, self.block_size
        if num_blocks > len(hashes):
            token_ids = self.token_ids[len(hashes) * block_size : num_blocks * block_size]
            hashes += compute_block_hashes(hashes[-1] if hashes else self.root_hash, token_ids, block_size)

    def create_scheduled_request(self, start: int, end: int) -> ScheduledRequest:
        """Return the executor's input for the tokens at positions [start, end)."""
        return ScheduledRequest(
            self.request_id,
            start,
            end,
            self.token_ids[start:end],
            self.pending_sample_index if end > len(self.token_ids) else None,
            [],
            self.lora_slot,
            self.block_tables.block_ids,
        )

    def detach_from_device(self) -> None:
        """Prepare to run outside the scheduler, without a length limit and without blocks to cache."""
        self.max_device_tokens, self.max_cacheable_blocks = UNLIMITED, 0
