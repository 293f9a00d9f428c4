"""Step timing, and its attribution to requests."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from kvferry.core.messages import SequenceOutput
from kvferry.core.telemetry import LATENCY_BUCKETS_S
from kvferry.kv_cache.block_pool import BlockPool
from kvferry.scheduler.output import ScheduledRequest

_EMA_ALPHA = 0.2


def update_moving_average(average: float, value: float) -> float:
    """Return the next exponential moving average. An `average` of 0 means that there is no sample yet."""
    return average + _EMA_ALPHA * (value - average) if average else value


@dataclass(slots=True)
class StepStats:
    seconds_by_request: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    num_steps: int = 0
    num_tokens: int = 0
    num_context_tokens: int = 0  # The number of tokens whose KV the steps read.


class StepStatsCollector:
    """Records nothing while `current` is None. A reader that sets `current` must replace it periodically."""

    def __init__(self, block_pool: BlockPool, block_size: int) -> None:
        self._block_pool = block_pool
        self._block_size = block_size
        self.current: StepStats | None = None
        self.itl_bucket_counts = [0] * (len(LATENCY_BUCKETS_S) + 1)
        self.itl_sum_s = 0.0

    def record_step(self, requests: list[ScheduledRequest], num_tokens: int, seconds: float) -> None:
        """Divide `seconds` among `requests` by token count. `num_tokens` includes draft tokens."""
        if (stats := self.current) is None:
            return
        seconds_by_request, seconds_per_token = stats.seconds_by_request, seconds / num_tokens
        num_context_tokens = 0
        for request in requests:
            query_length = request.end - request.start + len(request.draft_token_ids)
            seconds_by_request[request.request_id] += seconds_per_token * query_length
            num_context_tokens += request.end
        stats.num_steps += 1
        stats.num_tokens += num_tokens
        # A shared prefix is read once, so the used blocks bound the context.
        num_used_slots = self._block_pool.num_used_blocks * self._block_size
        stats.num_context_tokens += min(num_context_tokens, num_used_slots)

    def record_inter_token_latency(self, outputs: list[SequenceOutput], seconds: float) -> None:
        """Record that `outputs` came `seconds` after the previous step's. First tokens are excluded."""
        if self.current and (count := len([None for output in outputs if output.prefill is None])):
            self.itl_bucket_counts[bisect_left(LATENCY_BUCKETS_S, seconds)] += count
            self.itl_sum_s += count * seconds
