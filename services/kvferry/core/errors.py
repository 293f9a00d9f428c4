"""Exceptions whose messages are shown to users."""


class StartupError(Exception):
    """The cluster cannot start. The message names the cause and, where known, the fix."""


class RequestError(Exception):
    """A request cannot be served. Each API maps `status` to its own kind of error."""

    def __init__(
        self, message: str, *, status: int = 400, code: str = "invalid_request", param: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
