"""Reads a call's request and writes its responses, with size limits and timeouts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from google.protobuf.message import DecodeError, Message

from kvferry.core.errors import RequestError
from kvferry.gateway import limits
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.grpc.status import Context

MAX_FIELDS = 250_000
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf wire types.


async def read_message[M: Message, T](
    context: Context, message_type: type[M], permit: AdmissionPermit, convert: Callable[[M], T]
) -> T:
    try:
        async with asyncio.timeout(limits.CLIENT_TIMEOUT_S):
            data = await context.read()
    except TimeoutError:
        raise _make_timeout_error("send its request") from None
    if not isinstance(data, bytes):
        raise RequestError("The call has no message, or one that is too large.", status=413, code="too_large")
    permit.reserve_bytes(len(data))
    return await limits.run_sized_task(len(data), lambda: convert(_parse_message(data, message_type)))


def _parse_message[M: Message](data: bytes, message_type: type[M]) -> M:
    try:
        if len(data) > 2 * MAX_FIELDS:
            _count_fields(data, message_type.DESCRIPTOR)
        return message_type.FromString(data)
    except (DecodeError, IndexError, KeyError) as error:
        raise RequestError(f"The message is not a valid {message_type.DESCRIPTOR.name}.") from error


@asynccontextmanager
async def open_writer(context: Context) -> AsyncIterator[Callable[[Message], Awaitable[None]]]:
    """Yield a write function. The call fails once a write has blocked for 1 to 2 `CLIENT_TIMEOUT_S`.

    One periodic timer is cheaper than a timeout per write.
    """
    loop = asyncio.get_running_loop()
    pending_message: Message | None = None
    timer: asyncio.TimerHandle

    async def write(message: Message) -> None:
        nonlocal pending_message
        pending_message = message
        await context.write(message)
        pending_message = None

    def check_progress(previous_message: Message | None) -> None:
        nonlocal timer
        if previous_message is not None and previous_message is pending_message:
            timeout.reschedule(0)
        else:
            timer = loop.call_later(limits.CLIENT_TIMEOUT_S, check_progress, pending_message)

    timer = loop.call_later(limits.CLIENT_TIMEOUT_S, check_progress, None)
    try:
        async with asyncio.timeout(None) as timeout:
            yield write
    except TimeoutError:
        raise _make_timeout_error("read its reply") from None
    finally:
        timer.cancel()


def _make_timeout_error(action: str) -> RequestError:
    return RequestError(
        f"The client took more than {limits.CLIENT_TIMEOUT_S:g} s to {action}.", status=408, code="timeout"
    )


def _count_fields(data: bytes, descriptor: Any) -> None:
    """Enforce `MAX_FIELDS`: a 2-byte field can take 100 bytes once parsed, and the parser has no limit."""
    pending, count = [(0, len(data), descriptor)], 0
    while pending:
        offset, end, descriptor = pending.pop()
        while offset < end:
            if (count := count + 1) > MAX_FIELDS:
                raise RequestError(f"The message has more than {MAX_FIELDS} fields.", code="too_many")
            tag, offset = _read_varint(data, offset)
            if tag & 7 == _VARINT:
                _, offset = _read_varint(data, offset)
            elif tag & 7 == _DELIMITED:
                size, start = _read_varint(data, offset)
                offset, field = start + size, descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    pending.append((start, offset, field.message_type))
            else:
                offset += _FIXED_BYTES[tag & 7]


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (data[offset + i] & 0x7F) << 7 * i
        if data[offset + i] < 0x80:
            return value, offset + i + 1
    raise DecodeError
