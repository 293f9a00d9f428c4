"""Logs unexpected exceptions and converts them to status 500."""

import logging
import traceback

from kvferry.core.errors import RequestError

logger = logging.getLogger(__name__)


def to_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    # An exception's message may quote the prompt, so only its type and traceback are logged.
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, stack_trace)
    return RequestError("The server failed. See its log.", status=500, code="server_error")
