"""Hands images to worker processes, and remembers the latest, as chats send theirs again."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from hashlib import sha256
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

from octavo.errors import InvalidRequest
from octavo.frontend.images.refusal import image_refusal
from octavo.messages import Image

_NUM_WORKERS = 4
_CACHE_BYTES = 256 << 20
_TIMEOUT_S = 120


class _Worker:
    def __init__(self, folder: str) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            arguments = str(theirs.fileno()), folder
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "octavo.frontend.images.worker", *arguments],
                env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it: it ends when its connection does
            )
        self.end = weakref.finalize(self, _end, process, self.connection)


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


class Workers:
    """One starts at once in the background, and the others when needed. Safe across threads."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for _ in range(min(_NUM_WORKERS, os.cpu_count() or 1) - 1):
            self._idle.put(None)
        self._idle.put(_Worker(folder))
        self._cache: OrderedDict[bytes, tuple[Image, str]] = OrderedDict()
        self._num_bytes, self._lock = 0, threading.Lock()

    def process(
        self, source: Any, settings: Mapping[str, Any], param: str, salt: str | None
    ) -> tuple[Image, str]:
        """`source` is a file's bytes or a Pillow image. Each `salt` has its own entries."""
        if not isinstance(source, bytes):
            from octavo.frontend.images.decoding import decode_image  # A server needs no Pillow.

            source = decode_image(source, param)  # Pickling would lose a palette's transparency.
        key = sha256(pickle.dumps((source, settings, salt))).digest()
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        result = self._ask(source, settings, param)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = result
                self._num_bytes += len(result[0].pixels)
            while self._num_bytes > _CACHE_BYTES:
                self._num_bytes -= len(self._cache.popitem(last=False)[1][0].pixels)
        return result

    def _ask(self, source: Any, settings: Mapping[str, Any], param: str) -> tuple[Image, str]:
        worker, is_usable = self._idle.get(), False
        try:
            if worker is None or worker.connection.poll():  # readable while idle: it has died
                worker = _Worker(self._folder)
            worker.connection.send((source, dict(settings), param))
            if not worker.connection.poll(_TIMEOUT_S):
                raise image_refusal(param, "it took too long to decode")
            answer, is_usable = worker.connection.recv(), True
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The process that was decoding {param} died") from None
        finally:
            if worker and not is_usable:
                worker.end()
            self._idle.put(worker if is_usable else None)
        if isinstance(answer, str):
            raise InvalidRequest(answer, param)
        return answer
