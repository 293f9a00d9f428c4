"""The data that the scheduler passes to the executor for one step. It refers to no `Sequence`."""

from array import array

from msgspec import Struct


class ScheduledRequest(Struct, array_like=True, gc=False):
    """One request's part of a step: the tokens at positions [start, end), followed by its draft tokens."""

    request_id: str
    start: int
    end: int
    token_ids: array[int]  # Those of [start, end), without the last one if `pending_sample_index` is set.
    # Set if the token at `end - 1` is still on the device: its index among the previous step's samples.
    pending_sample_index: int | None
    draft_token_ids: list[int]
    lora_slot: int  # -1 selects the base model.
    block_ids: list[array[int]]  # The block table of each KV cache group. They are not copied.


class SchedulerOutput(Struct):
    requests: list[ScheduledRequest]
    # The ids of the requests whose status changed since the previous step.
    admitted_ids: list[str] = []
    preempted_ids: list[str] = []
    finished_ids: list[str] = []
    prefill_only_ids: list[str] = []  # Those of `requests` that compute KV for a reader and sample nothing.
