"""The result of one check."""

from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    topic: str
    status: Literal[
        "ok", "warn", "fail"
    ]  # After a warning kvferry still serves, with reduced speed or features.
    text: str
    fix: str = ""
