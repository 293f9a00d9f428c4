"""Decodes client JSON and enforces the documented limits on its size and depth."""

import asyncio
import gc
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import msgspec

from kvferry.core.errors import RequestError
from kvferry.core.fair_executor import FairExecutor

MAX_NESTING = 100
MAX_CONTAINERS = 100_000  # Objects and arrays.
MAX_STRINGS = 500_000
MAX_VALUES = 1_500_000  # Enough for a prompt of a million token IDs.
CLIENT_TIMEOUT_S = 120.0  # The timeout for receiving a whole request, and for a blocked write of a response.
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"{[,'))
_MAX_INLINE_BYTES = 1 << 19
_LARGE_INPUT_EXECUTOR = FairExecutor(1)  # One job per tenant, which also bounds the parser's memory.


def _check_counts(data: bytes, description: str) -> None:
    """Check `data` before parsing, which allocates about 50 bytes per value and cannot be interrupted."""

    def check_count(count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise RequestError(f"JSON in {description} has more than {limit} {unit}.", code="too_many")

    if len(data) <= 2 * MAX_CONTAINERS:
        return
    delimiters = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES)
    check_count(delimiters.count(b'"') // 2, MAX_STRINGS, "keys and strings")
    delimiters = b"".join(
        delimiters.replace(b'""', b"").split(b'"')[::2]
    )  # Ignores delimiters inside strings.
    check_count(delimiters.count(b"{") + delimiters.count(b"["), MAX_CONTAINERS, "objects and arrays")
    check_count(delimiters.count(b","), MAX_VALUES, "values")


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = gc.get_referents(
            *level
        )  # Collects the children of all lists and dicts without a Python loop.
        if not level:
            return False
    return any(isinstance(item, list | dict) for item in level)


def convert_json[T](value: Any, target_type: type[T], description: str) -> T:
    """Convert the decoded JSON `value` to `target_type`. `description` names it in error messages."""
    try:
        return msgspec.convert(value, target_type, str_keys=True)
    except msgspec.ValidationError as error:
        field_match = re.search(r"`\$\.([^`]+)`$|required field `(\w+)`$", str(error))
        raise RequestError(
            f"Invalid {description}: {error}", param=field_match and (field_match[1] or field_match[2])
        ) from error


def decode_json[T](data: bytes | str, target_type: type[T], description: str) -> T:
    """Decode `data` as `target_type`. `description` names it in error messages."""
    data = data.encode() if isinstance(data, str) else data.removeprefix(BOM_UTF8)
    _check_counts(data, description)
    try:
        value = msgspec.json.decode(data)
        too_deep = _is_too_deep(value)
    except RecursionError:
        too_deep = True
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"Invalid JSON in {description}: {error}", code="invalid_json") from error
    if too_deep:
        raise RequestError(f"JSON in {description} is nested more than {MAX_NESTING} deep.", code="too_deep")
    return convert_json(value, target_type, description)


async def run_sized_task[T](size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, whose input has `size` bytes. Large inputs run in a thread, off the event loop."""
    if size < _MAX_INLINE_BYTES:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_INPUT_EXECUTOR, function, *arguments)
