"""A request's failure, apart from the shape that each protocol gives it."""

from octavo.errors import (
    EngineAsleepError,
    EngineDeadError,
    EngineGenerateError,
    InvalidRequest,
    Overflow,
    OverloadedError,
)


class ApiError(Exception):
    """`status` is HTTP's. Clients retry a 5xx, so a client's own mistake is never one."""

    def __init__(
        self, status: int, message: str, param: str | None = None, overflow: Overflow | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.overflow = overflow

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """For any of `REQUEST_ERRORS`."""
        match error:
            case ApiError():
                return error
            case InvalidRequest():
                return cls(400, str(error), error.param, error.overflow)
        return cls(503 if isinstance(error, _UNAVAILABLE) else 500, str(error))


_UNAVAILABLE = EngineAsleepError, EngineDeadError, OverloadedError
# Their messages are meant for the client.
REQUEST_ERRORS = ApiError, InvalidRequest, EngineGenerateError, *_UNAVAILABLE
