"""What keeps `LLM` from changing the process that it runs in, which is its caller's."""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FrameType
from typing import Any, NamedTuple

from octavo.logs import log_to_stderr, logger


@contextmanager
def default_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables that are unset, for a library that reads them within the block."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def few_collections() -> Iterator[None]:
    """A start makes many objects that stay, and by default they would be walked again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 50_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def import_rich() -> None:
    """Importing it draws a number from the global generator, which the caller may have seeded."""
    if "rich.style" not in sys.modules:
        state = random.getstate()
        import_module("rich.style")
        random.setstate(state)


@contextmanager
def log_shown() -> Iterator[None]:
    """Logs to standard error within the block, so that the caller can still set up logging."""
    if logger.hasHandlers():
        yield
        return
    level, propagate = logger.level, logger.propagate
    log_to_stderr()
    added = list(logger.handlers)
    try:
        yield
    finally:
        for handler in added:
            logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def signals_held() -> Iterator[Mapping[int, object]]:
    """Puts the caller's signal handlers off until the block ends, and yields the signals that came.

    A handler may raise, as the one for Ctrl-C does. In the middle of a step that would break the
    engine.
    """
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    arrived: dict[int, FrameType | None] = {}
    try:
        if threading.current_thread() is threading.main_thread():  # handlers run in no other
            for number in range(1, signal.NSIG):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, arrived.__setitem__)
        yield arrived
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)


class TorchSettings(NamedTuple):
    """The global settings that an engine may change as it starts, and then relies on."""

    num_threads: int
    gpu: int | None  # the current one, once CUDA is in use

    @classmethod
    def current(cls) -> "TorchSettings":
        import torch

        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        return cls(torch.get_num_threads(), gpu)

    def apply(self) -> None:
        import torch

        if torch.get_num_threads() != self.num_threads:
            torch.set_num_threads(self.num_threads)
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)


@contextmanager
def torch_isolated() -> Iterator[TorchSettings]:
    """Yields the caller's settings, and restores them afterwards. Its modes are off meanwhile."""
    import torch

    callers = TorchSettings.current()
    with ExitStack() as stack:
        stack.callback(callers.apply)
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield callers


def release_memory() -> None:
    """Hands what is no longer used back to the system. Both allocators would keep it otherwise."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
