"""Formats a `RequestError` as the error body of each API."""

from kvferry.core.errors import RequestError
from kvferry.gateway.http.call import JsonObject

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def format_openai_error(error: RequestError) -> JsonObject:
    error_type = (
        "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    )
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def format_anthropic_error(error: RequestError) -> JsonObject:
    error_type = (
        "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    )
    fields: JsonObject = {"type": error_type, "message": error.message}
    if error.param == "thread":  # Makes the SDK's tool runner continue without a thread.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}
