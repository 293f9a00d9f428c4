"""Constraints that cannot complete within `max_tokens`, so constrained and free outputs are equally long.

They allow several tokens at almost every position. Jump-forward decoding therefore gains little
here, and the comparison measures the cost of the token masks.
"""

from enum import StrEnum
from typing import Any

TOOL_NAME = "write_notes"
TOOL_DESCRIPTION = "Save a list of short notes."
_ITEMS_PER_TOKEN = 16  # More than one token can contain.


class ConstraintType(StrEnum):
    NONE = "none"
    JSON = "json"
    REGEX = "regex"
    TOOL = "tool"


def make_unbounded_schema(output_tokens: int) -> dict[str, Any]:
    notes = {
        "type": "array",
        "items": {"type": "string", "maxLength": 120},
        "minItems": _ITEMS_PER_TOKEN * output_tokens,
    }
    return {
        "type": "object",
        "properties": {"notes": notes},
        "required": ["notes"],
        "additionalProperties": False,
    }


def make_unbounded_regex(output_tokens: int) -> str:
    return f"( [A-Za-z]{{1,24}}[,.]?){{{_ITEMS_PER_TOKEN * output_tokens},}}"
