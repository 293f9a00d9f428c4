"""The interface through which an engine obtains draft tokens."""

from dataclasses import dataclass, field
from typing import Protocol

from kvferry.models.interfaces import ModelOutput
from kvferry.scheduler.scheduler import ScheduledBatch
from kvferry.scheduler.sequence import Sequence


@dataclass(slots=True)
class ProposerState:
    """One sequence's acceptance history, which calibrates the probabilities of its draft tokens."""

    num_accepted: float = 2.0  # Both counts decay exponentially.
    num_expected: float = 2.0
    draft_probabilities: list[float] = field(default_factory=list)  # Empty if they need no calibration.


class Proposer(Protocol):
    """In each step, the engine calls these methods in the order in which they are defined."""

    def begin_step(self) -> bool:
        """Return whether this step needs `prepare_drafts`, for which the in-flight step must finish."""

    async def prepare_drafts(self) -> None:
        """Run the device work that `propose` needs. The step has not been scheduled yet."""

    def propose(
        self, sequence: Sequence, state: ProposerState, max_draft_tokens: int, min_probability: float
    ) -> list[int]:
        """Return draft tokens that follow `sequence`, including its pending token if it has one.

        The probability that all of them are accepted is at least `min_probability`.
        """

    def record_step(self, batch: ScheduledBatch, output: ModelOutput) -> None:
        """Record a forward pass that has just been queued."""

    def update(self, state: ProposerState, num_accepted: int) -> None:
        """Record that the first `num_accepted` tokens of the last proposal for `state` were accepted."""
