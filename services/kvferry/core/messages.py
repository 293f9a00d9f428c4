"""The messages between routers and workers."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from kvferry.core.config import WorkerInfo
from kvferry.core.constraint import OutputConstraint
from kvferry.core.lora import LoraRequest
from kvferry.core.pooling import PoolingOutput, PoolingParams
from kvferry.core.receipts import TransferReceipt
from kvferry.core.segments import SegmentPlan, SegmentReceipt
from kvferry.core.telemetry import EngineRecord, IntervalReport

MAX_TOP_LOGPROBS = 20
QUARANTINE_TOKENS = 8  # A quarantined sequence is cleared after it generates this many tokens.
DEFAULT_TENANT = ""  # The tenant of every request on a server that has only one.
SharedField = Literal["prompt", "logit_bias", "constraint"]
FinishReason = Literal["stop", "length", "error"]


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds validated sampling parameters. Workers do not check the ranges or token ids again."""

    max_tokens: int
    seed: int = 0  # Less than 2**63. The sampling noise depends only on the seed and the position.
    temperature: float = 1.0  # 0 selects greedy sampling.
    top_p: float = 1.0
    top_k: int = 0  # 0 disables it.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = {}
    logprobs: int | None = None  # The number of top alternatives to report for each token.
    stop_token_ids: tuple[int, ...] = ()  # The output includes the stop token.
    constraint: OutputConstraint | None = None
    readout: PoolingParams | None = None
    adapter: LoraRequest | None = None


class GenerateRequest(Struct, tag="Generate", kw_only=True):
    """Router to decode worker: start a sequence."""

    request_id: str
    tokens: bytes  # The prompt, as an array("i").
    root: bytes
    hashes: bytes  # The concatenated hashes of the prompt's full blocks.
    params: SamplingParams
    tenant: str = DEFAULT_TENANT
    priority: int = 0  # Lower goes first, among the sequences of `tenant`.
    prefill: WorkerInfo | None = None  # If None, the decode worker runs the prefill.
    peer: WorkerInfo | None = None  # A worker that has cached a longer prefix than the decode worker.
    num_output_tokens: int = 0  # Output of a lost worker at the end of `tokens`. Not part of `max_tokens`.
    suspect: bool = False  # It may have crashed a worker, so it starts alone for `QUARANTINE_TOKENS`.
    segments: SegmentPlan | None = None  # Set if the KV of shared segments may be estimated.
    # These two are set only on the wire: see `core.request_codec`.
    packed_logit_bias: bytes = b""
    shared_fields: tuple[SharedField, ...] = ()


class AbortRequest(Struct, tag="Abort"):
    """Drop a request and free its blocks. There is no reply."""

    request_id: str


class RetentionHint(Struct, tag="Expect"):
    """Router to worker: raise the retention priority of a prompt that is likely to be reused."""

    hashes: bytes


class SubscribeRequest(Struct, tag="Subscribe"):
    """Router to worker: send `WorkerOutputs` now, and whenever the statistics change."""

    block_events: bool = False  # Also send `KVCacheEvents`, starting with a snapshot of the cache.


class TokenLogprobs(Struct, array_like=True):
    """Holds logprobs of the raw distribution, before penalties, masks and temperature."""

    logprob: float
    top: list[tuple[int, float]]


class PrefillReport(Struct, kw_only=True):
    """Reports the sources of a prompt's KV. The first three counts sum to the prompt's length."""

    cached_tokens: int  # Found in a cache of any worker or tier.
    remote_tokens: int  # Computed by the prefill worker.
    local_tokens: int  # Computed by the decode worker.
    queue_us: int = 0
    restored_tokens: int = 0  # The part of `cached_tokens` that was loaded from the offload tiers.
    borrowed_tokens: int = 0  # The part of `cached_tokens` that was loaded from a peer.
    transfers: list[TransferReceipt] = []
    fallback: str | None = None  # The reason why a remote prefill failed.
    segments: list[SegmentReceipt] = []


class SequenceOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """Holds the tokens that one step generated for a sequence."""

    request_id: str
    token_ids: list[int]
    finish: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prefill: PrefillReport | None = None  # Only in the first output.
    error: str | None = None
    interventions: list[str] | None = None  # The names of the guardrails that were triggered.
    transfers: list[TransferReceipt] | None = None  # Those that no earlier output or `prefill` reports.
    readings: PoolingOutput | None = None  # The result for `PoolingParams`, in the first output.
    is_grammar_error: bool = False  # `error` was caused by the request's grammar, not by the server.


class WorkerStats(Struct, kw_only=True):
    """Holds a worker's statistics. `blocks_in_use` excludes cached blocks without references."""

    running: int = 0
    waiting: int = 0
    pending_prefill_tokens: int = 0
    blocks_total: int = 0  # The worker's current quota of its device's blocks.
    blocks_in_use: int = 0
    blocks_cached: int = 0
    # Measured moving averages; 0 until there is a measurement.
    prefill_tokens_per_s: float = 0.0
    transfer_tokens_per_s: float = 0.0
    restore_tokens_per_s: float = 0.0
    decode_step_s: float = 0.0
    anchor_bytes: int = 0  # The size of the cached segment anchors.
    # Totals since the worker started.
    steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # Only for a store, whose other block counts describe its host tier.
    disk_blocks_total: int = 0
    disk_blocks_cached: int = 0


class WorkerOutputs(Struct, tag="Outputs"):
    """Worker to router: the outputs of one engine step for that router's requests."""

    outputs: list[SequenceOutput]
    load: WorkerStats
    moves: list[TransferReceipt] = []  # Offloads since the previous message. Every router receives them.
    engine: EngineRecord | None = None  # Only in the first message.
    tick: IntervalReport | None = None  # Sent once per second.


class IsolationStarted(Struct, tag="OnTrial"):
    """Worker to router: a quarantined request is about to start."""

    request_id: str


class KVCacheEvents(Struct, tag="BlockEvents", kw_only=True):
    """Lists the changes to a worker's cache. No hash is in both lists."""

    worker_id: str
    epoch: int
    stored: list[bytes]
    removed: list[bytes]


RouterToWorkerMessage = GenerateRequest | AbortRequest | RetentionHint | SubscribeRequest
WorkerToRouterMessage = WorkerOutputs | KVCacheEvents | IsolationStarted
