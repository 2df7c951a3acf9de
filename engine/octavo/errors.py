"""The two kinds of failure that are the user's to mend."""


class StartupError(RuntimeError):
    """The engine cannot start. The message is one line and names the remedy."""


class InvalidRequest(ValueError):
    """A request is refused. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
