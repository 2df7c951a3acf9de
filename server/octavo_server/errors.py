"""A request's failure, apart from the shape that each protocol gives it."""

from octavo.errors import InvalidRequest, Overflow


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
    def from_invalid(cls, error: InvalidRequest) -> "ApiError":
        return cls(400, str(error), error.param, error.overflow)
