"""Processes that compile kernels. Threads cannot, as a third of that work holds the GIL."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue

# The collector would take a third of the imports' time.
_PROGRAM = "import gc; gc.disable(); from octavo_kernels.compiling.program import main; main()"


class Helpers:
    """They only fill the cache on disk, so one that fails costs nothing but time."""

    def __init__(self, count: int, target: object) -> None:
        self._count, self._target = count, target
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    def start(self) -> None:
        with self._starting, suppress(OSError):
            self._process = self._process or self._spawn()

    def compile(self, call: bytes) -> bool:
        """Waits, and says whether a helper answered. The first call starts the processes."""
        self.start()
        if self._process is None:
            return False
        connection = self._idle.get()
        try:
            connection.send_bytes(call)
            connection.recv_bytes()
        except (EOFError, OSError):
            return False
        finally:
            self._idle.put(connection)
        return True

    def close(self) -> None:
        """Only once no call is running."""
        while not self._idle.empty():
            self._idle.get().close()
        if self._process:
            self._process.wait()

    def _spawn(self) -> subprocess.Popen[bytes]:
        pipes = [Pipe() for _ in range(self._count)]
        descriptors = [theirs.fileno() for _, theirs in pipes]
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for ours, theirs in pipes:
            ours.send_bytes(pickle.dumps(self._target))
            theirs.close()
            self._idle.put(ours)
        return process
