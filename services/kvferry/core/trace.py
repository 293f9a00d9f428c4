"""A router's trace of one sequence, from which its receipt is built."""

import time

from msgspec import Struct

from kvferry.core.messages import PrefillReport


def now_us() -> int:
    return time.time_ns() // 1000


class Migration(Struct, kw_only=True):
    """Records that a sequence lost its decode worker. Times are Unix microseconds."""

    request_id: str
    source_worker: str
    source_epoch: int
    destination_worker: str = ""  # Empty if no other worker took the sequence.
    output_tokens: int  # Generated before the failure.
    computed_tokens: int = 0  # Computed by the destination to resume the sequence.
    lost_us: int
    resumed_us: int = 0  # The arrival time of the next token, or 0 if none arrived.


class RequestTrace(Struct, kw_only=True):
    """Records a sequence's timeline. Times are Unix microseconds, and 0 until the event occurs."""

    request_id: str
    decode_worker: str = ""  # This and `prefill_worker` produced the first token.
    prefill_worker: str | None = None
    submit_us: int
    first_token_us: int = 0
    end_us: int = 0
    output_tokens: int = 0
    prefill: PrefillReport | None = None
    interventions: list[str] = []
    migrations: list[Migration] = []
