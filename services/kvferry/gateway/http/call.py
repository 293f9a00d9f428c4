"""The argument and result types of HTTP handlers."""

from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from starlette.requests import HTTPConnection

from kvferry.chat.request import GenerationRequest
from kvferry.core.errors import RequestError
from kvferry.gateway.admission import AdmissionPermit
from kvferry.gateway.generation import Generation
from kvferry.gateway.http.body import RequestBody
from kvferry.gateway.limits import run_sized_task
from kvferry.gateway.service import ChatService
from kvferry.gateway.storage import GatewayStorage

JsonObject = dict[str, Any]
JSON_OR_EVENTS = ("application/json", "text/event-stream")
encode_json = msgspec.json.Encoder().encode


@dataclass
class CallContext:
    """The context of one authenticated HTTP request."""

    http: HTTPConnection
    tenant: str
    service: ChatService
    store: GatewayStorage
    can_view_load: bool = False  # Whether the caller may see statistics that include other tenants.
    permit: AdmissionPermit | None = None  # Set for metered operations.
    body_size: int = 0  # In bytes.
    cleanup: ExitStack = field(default_factory=ExitStack)

    async def run_sized_task[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, whose cost grows with `body_size`, in a thread if the body is large."""
        return await run_sized_task(self.body_size, function, *arguments)

    async def start_generation(self, *requests: GenerationRequest, api: str, id_prefix: str) -> Generation:
        """Start a generation for this tenant. It is aborted on every exit path of the call."""
        for request in requests:
            request.tenant = self.tenant
        assert self.permit
        generation = await self.service.start_generation(
            *requests, permit=self.permit, api=api, id_prefix=id_prefix
        )
        return self.cleanup.enter_context(generation)

    async def tokenize(self, request: GenerationRequest, add_special_tokens: bool = True) -> "array[int]":
        await self.service.resolve_model(request.model)
        request.tenant = self.tenant
        await self.service.segment_cache.resolve_segments(request)
        return await self.service.codec.tokenize(request, add_special_tokens=add_special_tokens)


@dataclass(frozen=True)
class EventStream:
    """Server-sent events. An error before the first event is sent as an HTTP error status."""

    events: AsyncGenerator[bytes, None]
    error_event: Callable[[RequestError], bytes]


@dataclass(frozen=True)
class Operation:
    """A route. Its handler takes a `CallContext`, then the parsed `body` if there is one.

    The handler returns an `EventStream`, a Starlette response, or a value to send as JSON.
    Its docstring is the operation's description in the OpenAPI document.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    body: type[RequestBody] | None = None
    query: tuple[str, ...] = ()  # The names of its query parameters.
    replies: tuple[str, ...] = ("application/json",)  # Media types.
    # Only "metered" calls pass admission control. The others are cheap, and succeed under overload.
    access: Literal["metered", "tenant", "admin"] = "metered"
    operation_id: str | None = None  # In the OpenAPI document; the default is the handler's name.


def encode_data_event(value: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode_json(value)


def encode_named_event(value: JsonObject) -> bytes:
    """Encode `value` as a server-sent event whose name is its `type` field."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode_json(value))
