"""What Octavo's child processes have in common."""

import atexit
import ctypes
import gc
import os
import signal
import subprocess
import sys
from importlib import import_module

EXIT_TIMEOUT_S = 5  # a process that is stuck inside the GPU's driver never ends
_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_id: int) -> None:
    """Has Linux kill this process when the thread that started it ends, however that ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_id:  # it has ended already
        os._exit(0)


def keep_terminal_output() -> None:
    """Under `stty tostop`, a process outside the foreground group is stopped when it logs."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def import_torch_and_triton() -> None:
    """With the collector off, which would take a third of the time. It is for a child alone."""
    gc.disable()
    import_module("octavo_kernels")
    freeze_objects()
    gc.enable()


def freeze_objects() -> None:
    """Keeps full collections from walking all that was loaded, in the middle of a step.

    Nothing that exists by now is ever collected, so this is only for a process of Octavo's own.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    """What became of a process that is ending, as the predicate of a clause."""
    try:
        status = process.wait(EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return "died"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory,"
    if status < 0:
        return f"died of a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"
