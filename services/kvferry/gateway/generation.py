"""The state of one in-flight response."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Literal, Self

from kvferry.chat.decoder import OutputDecoder
from kvferry.chat.events import ChatEvent, FinishEvent, UsageEvent
from kvferry.core.errors import RequestError
from kvferry.core.pooling import PoolingOutput
from kvferry.core.trace import now_us
from kvferry.gateway.storage.segment_cache import SegmentResponseRecorder
from kvferry.router.stream import TokenStream

GenerationOutcome = Literal["completed", "aborted", "failed"]


@dataclass(slots=True, eq=False)
class ChoiceStream:
    """Decodes one choice's token stream into chat events."""

    stream: TokenStream
    decoder: OutputDecoder
    prompt_index: int  # An index into `Generation.prompts`.
    first_choice: int  # The index of that prompt's first choice; the decoder's indices are relative to it.
    recorder: SegmentResponseRecorder | None = None
    pooling_output: PoolingOutput | None = None  # Set by the first output, if the request has a `readout`.

    async def read_events(self) -> list[ChatEvent]:
        try:
            output = await self.stream.__anext__()
        except StopAsyncIteration:
            raise RequestError("The request was aborted.", status=503, code="unavailable") from None
        if output.is_grammar_error:
            raise RequestError(output.error or "the grammar failed", code="invalid_grammar")
        if output.readings:
            self.pooling_output = output.readings
        events = self.recorder.feed(output, self.stream.trace) if self.recorder else self.decoder.feed(output)
        if self.decoder.is_finished:
            self.stream.close()  # A stop string finishes a choice while the worker is still generating.
            if isinstance(finish := events[-1], FinishEvent) and finish.reason == "tool_calls":
                self.stream.request_kv_retention()
        if self.first_choice:
            for event in events:
                assert not isinstance(event, UsageEvent)
                event.choice += self.first_choice
        return events


class Generation:
    """An in-flight response. Iterate it once inside `with`, whose exit aborts unfinished sequences.

    Each batch has the events of one choice, and the last batch ends with a `UsageEvent`.
    Iteration may raise `RequestError`.
    """

    def __init__(
        self, response_id: str, received_us: int, on_end: Callable[["Generation", GenerationOutcome], None]
    ) -> None:
        self.id = response_id
        self.received_us = received_us
        self.created = received_us // 1_000_000
        self.model = ""  # The name of the served model or of a LoRA adapter.
        self.tools_digest: bytes | None = None
        self.prepared_us = now_us()
        self.routed_us = self.ended_us = 0
        self.prompts: list[array[int]] = []
        self.sequences: list[ChoiceStream] = []
        self._on_end = on_end
        self._read_tasks: dict[asyncio.Task[list[ChatEvent]], ChoiceStream] = {}

    @property
    def prompt_tokens(self) -> "array[int]":
        return self.prompts[0]

    def get_usage(self) -> UsageEvent:
        """Return the usage so far. Each prompt counts once; KV shared between its choices is not a hit."""
        cached: dict[int, int] = {}
        for sequence in self.sequences:
            if report := sequence.stream.trace.prefill:
                cached[sequence.prompt_index] = min(
                    report.cached_tokens, cached.get(sequence.prompt_index, 1 << 62)
                )
        return UsageEvent(
            prompt_tokens=sum(map(len, self.prompts)),
            cached_tokens=sum(cached.values()),
            completion_tokens=sum(sequence.decoder.num_completion_tokens for sequence in self.sequences),
            reasoning_tokens=sum(sequence.decoder.num_reasoning_tokens for sequence in self.sequences),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, outcome: GenerationOutcome = "aborted") -> None:
        if self.ended_us:
            return
        self.ended_us = now_us()
        for task in self._read_tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks the exception as retrieved; the outcome is already decided.
        for sequence in self.sequences:
            sequence.stream.close()
        self._on_end(self, outcome)

    async def __aiter__(self) -> AsyncIterator[list[ChatEvent]]:
        running = self.sequences.copy()
        try:
            while len(running) > 1:
                busy = set(self._read_tasks.values())
                self._read_tasks |= {
                    asyncio.create_task(choice.read_events()): choice
                    for choice in running
                    if choice not in busy
                }
                done, _ = await asyncio.wait(self._read_tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    sequence, events = self._read_tasks.pop(task), task.result()
                    if sequence.decoder.is_finished:
                        running.remove(sequence)
                    if not running:
                        break
                    if events:
                        yield events
            if running:  # The common case of a single choice needs no tasks.
                (sequence,) = running
                events = await (self._read_tasks.popitem()[0] if self._read_tasks else sequence.read_events())
                while not sequence.decoder.is_finished:
                    if events:
                        yield events
                    events = await sequence.read_events()
        except Exception:
            self.close("failed")
            raise
        self.close("completed")  # Stores the receipt before the client receives the last event.
        yield [*events, self.get_usage()]
