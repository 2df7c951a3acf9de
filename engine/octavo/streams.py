"""The standard streams of Octavo's own processes, whose work must not depend on a reader."""

import io
import os
import sys
from typing import Any


def reopen_closed_streams() -> None:
    """Libraries expect all three, and a socket that got one's number would be sent the log."""
    for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, mode, errors="backslashreplace", closefd=False))


def ignore_stderr_failures() -> None:
    """Or a download's progress bar would end the start once the log's reader has left."""
    file = _LossyFile(sys.stderr.fileno(), "w", closefd=False)
    sys.stderr = io.TextIOWrapper(file, sys.stderr.encoding, "backslashreplace", write_through=True)


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)
