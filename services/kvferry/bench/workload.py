"""Workload definitions: conversations and the prompt prefixes that they share."""

import random
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from kvferry.bench.text import generate_filler_text

MAX_TOKENS = 10_000_000  # The limit for any length; a larger value is a typo and would exhaust memory.


class BenchError(Exception):
    """The benchmark cannot run, or a request failed. The message is meant for the user."""


class PromptPiece(Struct, frozen=True, gc=False):
    """A part of a prompt. Pieces with equal keys begin with the same text."""

    key: str
    tokens: int


class ConversationTurn(Struct, frozen=True):
    pause_s: float  # The delay after the previous reply or, in the first turn, after the start of the run.
    pieces: tuple[PromptPiece, ...]  # The content of the new user message.
    output_tokens: int


class BenchConversation(Struct, frozen=True):
    system: tuple[PromptPiece, ...]
    turns: tuple[ConversationTurn, ...]


def render_prompt(pieces: Iterable[PromptPiece], seed: str) -> str:
    """Return the text of `pieces`. Different values of `seed` give unrelated texts."""
    return " ".join(
        generate_filler_text(f"{seed}/{piece.key}", piece.tokens) for piece in pieces if piece.tokens
    )


class PrefixTreeLevel(Struct, frozen=True):
    """One level of the shared-prefix tree: each prefix of the parent level has `branches` continuations."""

    branches: int
    tokens: int

    @classmethod
    def parse(cls, text: str) -> "PrefixTreeLevel":
        match = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", text)
        if not match or int(match[1]) < 1 or int(match[2]) > MAX_TOKENS:
            raise BenchError(
                f"--shared takes COUNTxTOKENS, such as 4x2048 (up to {MAX_TOKENS:,} tokens), not {text!r}."
            )
        return cls(int(match[1]), int(match[2]))


class AgentWorkload(Struct, frozen=True, kw_only=True):
    """Each agent sends a task under a shared system prompt, then a tool result after each reply."""

    shared: Sequence[PrefixTreeLevel]
    turns: int
    task_tokens: int
    result_tokens: int
    output_tokens: int
    tool_seconds: float
    jitter: float  # The maximum relative deviation of task lengths, result lengths and pauses.
    tool_jitter: float | None = None  # Overrides `jitter` for pauses.

    def generate_conversations(self, agents: int) -> list[BenchConversation]:
        return [
            BenchConversation(self._build_system_prompt(agent), self._build_turns(agent))
            for agent in range(agents)
        ]

    def _build_system_prompt(self, agent: int) -> tuple[PromptPiece, ...]:
        """Assign agents round-robin, so that the branches of each level get equal numbers of agents."""
        pieces, width = [], 1
        for depth, level in enumerate(self.shared):
            width *= level.branches
            pieces.append(PromptPiece(f"shared {depth} {agent % width}", level.tokens))
        return tuple(pieces)

    def _build_turns(self, agent: int) -> tuple[ConversationTurn, ...]:
        rng = random.Random(agent)  # Lengths are equal in every run, independent of the text seed.

        def apply_jitter(mean: float, jitter: float | None = None) -> float:
            jitter = self.jitter if jitter is None else jitter
            return mean * rng.uniform(1 - jitter, 1 + jitter)

        def make_turn(turn_index: int, pause_s: float, tokens: int) -> ConversationTurn:
            piece = PromptPiece(f"agent {agent} {turn_index}", max(1, round(apply_jitter(tokens))))
            return ConversationTurn(apply_jitter(pause_s, self.tool_jitter), (piece,), self.output_tokens)

        later_turns = (
            make_turn(turn_index, self.tool_seconds, self.result_tokens)
            for turn_index in range(1, self.turns)
        )
        return (make_turn(0, 0, self.task_tokens), *later_turns)
