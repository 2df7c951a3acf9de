"""The failure that is the user's to mend."""


class BenchError(Exception):
    """A benchmark cannot run. The message is one line and names the cause."""
