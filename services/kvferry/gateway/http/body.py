"""Reads request bodies within the size limit and validates their fields."""

from typing import Any, ClassVar, Self

from msgspec import Struct
from starlette.requests import Request

from kvferry.core.errors import RequestError
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.limits import convert_json, decode_json


def make_unsupported_error(field: str, detail: str = "") -> RequestError:
    message = f"`{field}` is not supported. {detail}".strip()
    return RequestError(message, code="unsupported_parameter", param=field)


def _coerce_integers(value: Any) -> Any:
    """Convert an integral float to `int`, because some clients serialize a count as `40.0`."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class RequestBody(Struct, kw_only=True):
    """Null means unset. A field that is not declared, ignored or neutral is rejected by name."""

    # Fields that cannot affect the output.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Unsupported fields, with the no-op values that are still accepted.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        decoded = decode_json(data or b"{}", dict[str, Any], "the request body")
        fields = {name: _coerce_integers(value) for name, value in decoded.items() if value is not None}
        known_fields = cls.ignored_fields.union(cls.__struct_encode_fields__)
        for name, value in fields.items():
            if name not in known_fields and value not in cls.neutral_values.get(name, ()):
                raise make_unsupported_error(name[:100], "Remove it from the request.")
        return convert_json(fields, cls, "request")


async def read_body(request: Request, limit: int, permit: AdmissionPermit | None) -> bytes:
    def check_size(size: int) -> None:
        if size > limit:
            message = f"The request body is larger than the limit of {limit} bytes."
            raise RequestError(message, status=413, code="request_too_large")

    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("Content-Encoding is not supported. Send plain JSON.", status=415)
    check_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        check_size(size)
        if permit:
            permit.reserve_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
