"""Aborts a call with the gRPC status that corresponds to a `RequestError`."""

from typing import Any, NoReturn
from urllib.parse import quote

import grpc

from kvferry.core.errors import RequestError
from kvferry.gateway.admission import RateLimitError
from kvferry.v1.chat_pb2 import Sampling

type Context = "grpc.aio.ServicerContext[Any, Any]"

_STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
# Maps `RequestError.param` to the proto's field name, where they differ.
_PROTO_FIELD_NAMES = {
    "chat_template_kwargs": "chat_template_kwargs_json",
    "input": "inputs",
    "lora_name": "name",
    "lora_path": "path",
    "response_format": "output_format",
    "thinking_budget": "reasoning.budget_tokens",
    **{name: f"sampling.{name}" for name in Sampling.DESCRIPTOR.fields_by_name},
}
# The status is sent in HTTP/2 trailers, which clients reject above 8 KiB. Escaping can triple its size.
_MAX_MESSAGE_BYTES = 2000
_MAX_PARAM_CHARS = 200


async def abort_call(context: Context, error: RequestError) -> NoReturn:
    trailers = [("kvferry-code", error.code)]
    if error.param:
        field = quote(_PROTO_FIELD_NAMES.get(error.param, error.param), safe="[]")
        trailers.append(("kvferry-param", field[:_MAX_PARAM_CHARS]))
    if isinstance(error, RateLimitError):
        # gRPC's retry policies consume the first trailer and hide it from the caller.
        trailers += [
            (name, str(error.retry_after_ms)) for name in ("grpc-retry-pushback-ms", "retry-after-ms")
        ]
    message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(_STATUS_CODES.get(error.status, grpc.StatusCode.INTERNAL), message, tuple(trailers))
