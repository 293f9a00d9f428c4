"""The protocol-independent interface between the load generator and a server."""

from collections.abc import AsyncIterator
from typing import Protocol

from msgspec import Struct

from kvferry.bench.constraints import ConstraintType


class BenchRequest(Struct, frozen=True, kw_only=True):
    model: str
    messages: list[dict[str, str]]  # Each has the keys "role" and "content".
    output_tokens: int
    temperature: float
    constraint: ConstraintType

    @property
    def ignore_eos(self) -> bool:
        """A constraint already prevents EOS, and llama.cpp rejects `ignore_eos` with a constraint."""
        return self.constraint is ConstraintType.NONE


class BenchUsage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not report it.
    output_tokens: int


class BenchTarget(Protocol):
    """A server under test. Its methods raise `BenchError` on failure."""

    async def get_default_model(self) -> str: ...

    def stream(self, request: BenchRequest) -> AsyncIterator[str | BenchUsage]:
        """Yield each delta of content, reasoning or tool arguments, and the server's token counts."""
        ...

    async def close(self) -> None: ...
