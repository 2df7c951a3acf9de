"""Where Octavo's log lines go."""

import logging

logger = logging.getLogger("octavo")


def log_to_stderr() -> None:
    """Shows the log from INFO up, unless the application has set up logging itself."""
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def prefix_log(prefix: str) -> None:
    """Puts it before each line of this process, to tell them from those of others."""

    def add_prefix(record: logging.LogRecord) -> bool:
        record.msg = f"{prefix}{record.msg}"
        return True

    logger.addFilter(add_prefix)
