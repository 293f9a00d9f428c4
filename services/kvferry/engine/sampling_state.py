"""The per-request state that sampling needs and scheduling does not."""

from dataclasses import dataclass, field

from kvferry.executor.penalties import PenaltyState
from kvferry.executor.pooler import Pooler
from kvferry.spec_decode.proposer import ProposerState
from kvferry.structured_output.grammar_state import GrammarState


@dataclass(eq=False, slots=True)
class SamplingState:
    grammar_state: GrammarState | None = None
    penalties: PenaltyState | None = None
    pooler: Pooler | None = None  # Set until the first output.
    proposer_state: ProposerState = field(default_factory=ProposerState)

    @property
    def is_grammar_pending(self) -> bool:
        return self.grammar_state is not None and self.grammar_state.is_pending
