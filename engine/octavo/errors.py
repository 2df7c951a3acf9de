"""The failures that a caller may meet."""

from typing import NamedTuple


class StartupError(RuntimeError):
    """The engine cannot start. The message is one line and names the remedy."""


class Overflow(NamedTuple):
    """A request needs more tokens than the context holds. Agents then shorten their history."""

    num_tokens: int
    limit: int


class InvalidRequest(ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, overflow: Overflow | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.overflow = overflow


class EngineGenerateError(RuntimeError):
    """One request failed. The engine goes on with the others."""


class OverloadedError(RuntimeError):
    """The request may be sent again once others have ended."""


class EngineAsleepError(RuntimeError):
    """The engine sleeps, or lacks the weights that it dropped for its sleep."""


class EngineDeadError(RuntimeError):
    """The engine is stuck, has failed or is shutting down."""
