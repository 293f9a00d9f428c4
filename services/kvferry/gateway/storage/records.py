"""The format version, size limits and errors of all stored records."""

from typing import Any

import msgspec
from msgspec import Struct

from kvferry.core.errors import RequestError

FORMAT_VERSION = 2  # Used for new records. Format 1 is also read, and any other is rejected.
MAX_RECORD_BYTES = 64 << 20
# One script reads or migrates at most this much, plus one item, so that it does not block Redis.
BATCH_BYTES = 256 << 10
BATCH_ITEM_COUNT = 256
JsonObject = dict[str, Any]


class _VersionedRecord(Struct):
    format: int


def decode_record[T](data: bytes, record_type: type[T]) -> T:
    version = msgspec.json.decode(data, type=_VersionedRecord).format
    if not 1 <= version <= FORMAT_VERSION:
        message = (
            f"The record was stored in format {version}. "
            f"This version of kvferry reads formats 1 to {FORMAT_VERSION}."
        )
        raise RequestError(message, status=409, code="unsupported_format")
    return msgspec.json.decode(data, type=record_type)


def make_not_found_error(kind: str, record_id: str) -> RequestError:
    message = f"There is no {kind} `{record_id[:200]}`. It may have expired or been deleted."
    return RequestError(message, status=404, code="not_found")


def make_storage_full_error(message: str) -> RequestError:
    return RequestError(message, status=429, code="storage_full")
