"""Constraints on a request's output, in a form that any worker can compile."""

from msgspec import Struct

# The names under which guardrail events are reported.
THINKING_BUDGET = "thinking_budget"
THINKING_LOOP = "thinking_loop"
CONTENT_LOOP = "content_loop"


class DelimiterTag(Struct, frozen=True):
    """A delimiter in the model's output, such as `</think>`."""

    text: str
    token_ids: tuple[int, ...]
    is_control: (
        bool  # If true, only the control token is the delimiter, and the same text in other tokens is not.
    )


class ReasoningConstraint(Struct, frozen=True, kw_only=True):
    """Specifies the delimiters of the reasoning section, so that the worker can force its end."""

    start: DelimiterTag | None  # None if the prompt has already opened the section.
    end: DelimiterTag
    budget: int | None = None  # The maximum number of tokens between the delimiters.


class OutputConstraint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    grammar: str | None = None  # In llguidance's format. It applies from the first output token.
    thinking: ReasoningConstraint | None = None  # Requires `grammar`.
    loop_watchdog: bool = False
