"""The buffer in which a parser's results are collected as events."""

import secrets
from collections.abc import Sequence

from kvferry.chat.events import ChatEvent, ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStart
from kvferry.chat.stops import StopFilter


class EventBuffer:
    """One choice's pending events. Adjacent deltas of the same type are merged."""

    def __init__(self, choice: int, stops: Sequence[str]) -> None:
        self.choice_index = choice
        self.events: list[ChatEvent] = []
        self.num_calls = 0
        self.in_call = False  # Whether the current call's arguments are incomplete.
        self.in_reasoning = False
        self.stop_filter = StopFilter(stops) if stops else None

    @property
    def stop_string(self) -> str | None:
        return self.stop_filter.matched_stop if self.stop_filter else None

    def add_text(self, text: str) -> None:
        """Add answer text. Stop strings apply only here, as they would truncate a call or the reasoning."""
        if self.stop_filter:
            text = self.stop_filter.feed(text)
        if text:
            self._append_event(TextDelta(self.choice_index, text))

    def flush_text(self) -> None:
        """Emit the text that was buffered as a possible prefix of a stop string."""
        if self.stop_filter and self.stop_filter.pending_text:
            self._append_event(TextDelta(self.choice_index, self.stop_filter.pending_text))
            self.stop_filter.pending_text = ""

    def add_reasoning(self, text: str) -> None:
        self._append_event(ReasoningDelta(self.choice_index, text))

    def start_call(self, name: str) -> None:
        self.flush_text()
        if not self.stop_string:
            call_id = f"call_{secrets.token_hex(12)}"
            # The APIs reject a call with an empty name when a client sends it back as history.
            self.events.append(ToolCallStart(self.choice_index, self.num_calls, call_id, name or "unnamed"))
            self.num_calls += 1
            self.in_call = True

    def add_arguments(self, text: str) -> None:
        if self.in_call:
            self._append_event(ToolCallDelta(self.choice_index, self.num_calls - 1, text))

    def end_call(self) -> None:
        self.in_call = False

    def _append_event(self, event: TextDelta | ReasoningDelta | ToolCallDelta) -> None:
        if self.events and isinstance(last := self.events[-1], type(event)):
            last.text += event.text
        else:
            self.events.append(event)
