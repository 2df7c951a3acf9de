"""Rank 0's handle on the other ranks' processes. The end of any one ends them all.

A worker sends lists of numbers for `minimum`, and text as its last words.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import TYPE_CHECKING

import msgspec

from octavo.child_options import pack_options
from octavo.children import EXIT_TIMEOUT_S, describe_exit
from octavo.distributed.rendezvous import Rendezvous
from octavo.distributed.shard import Shard
from octavo.errors import StartupError
from octavo.options import EngineOptions

if TYPE_CHECKING:
    import torch

    from octavo.distributed.group import Group

_NOTICE_S = 1  # a broken collective may be noticed this long before the death that broke it


class WorkerPool(Rendezvous):
    """Starts the processes and returns at once."""

    def __init__(self, options: EngineOptions) -> None:
        self.num_ranks = options.tensor_parallel_size
        self._ending: Future[str] = Future()  # why the ranks have ended
        self._report: Callable[[str], None] | None = None
        self._inbox: SimpleQueue[list[int] | None] = SimpleQueue()  # None is the end
        self._releases: list[Callable[[], None]] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Connection] = []
        self._keepers: list[threading.Thread] = []
        for rank in range(1, self.num_ranks):
            channel, far_end = Pipe()
            self._channels.append(channel)
            arguments = rank, options, channel, far_end
            self._keepers.append(threading.Thread(target=self._keep, args=arguments, daemon=True))
            self._keepers[-1].start()

    def send(self, message: bytes) -> None:
        for channel in self._channels:
            channel.send_bytes(message)

    def join(self, device: torch.device) -> Shard:
        self.minimum()
        with tempfile.TemporaryDirectory(prefix="octavo-") as folder:
            self.send(os.fsencode(store_path := os.path.join(folder, "store")))
            group = self._connect(store_path, device)
            self.before_disconnect(group.abort)
            self.minimum()
        return Shard(0, self.num_ranks, group)

    def minimum(self, *values: int) -> list[int]:
        smallest = list(values)
        for _ in self._channels:
            if (theirs := self._inbox.get()) is None:
                raise RuntimeError(self._ending.result())
            smallest = list(map(min, smallest, theirs))
        self.send(msgspec.msgpack.encode(smallest))
        return smallest

    def before_disconnect(self, release: Callable[[], None]) -> None:
        self._releases.append(release)

    def on_loss(self, report: Callable[[str], None]) -> None:
        self._report = report
        if self._ending.done():
            report(self._ending.result())

    @contextmanager
    def watched(self, error_type: type[Exception] = RuntimeError) -> Iterator[None]:
        """Raises if a rank is lost before the block is over: what it computed is then worthless."""
        try:
            yield
            self.check()
        except BaseException as error:
            is_own = isinstance(error, StartupError | KeyboardInterrupt)
            lost = not is_own and wait([self._ending], _NOTICE_S).done
            self.end("Rank 0 failed in an earlier step.")  # the ranks are out of step
            if lost:
                raise error_type(self._ending.result()) from None
            raise

    def end(self, reason: str = "The engine has ended.") -> None:
        self._kill(reason)
        for keeper in self._keepers:
            if keeper is not threading.current_thread():
                keeper.join(EXIT_TIMEOUT_S)

    def check(self) -> None:
        if self._ending.done():
            raise RuntimeError(self._ending.result())

    def _connect(self, store_path: str, device: torch.device) -> Group:
        """In a thread, because it waits without end for a rank that dies meanwhile."""
        from octavo.distributed.group import Group

        connected: Future[Group] = Future()

        def connect() -> None:
            try:
                connected.set_result(Group(store_path, 0, self.num_ranks, device))
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        outcomes: list[Future] = [connected, self._ending]
        wait(outcomes, return_when=FIRST_COMPLETED)
        self.check()
        return connected.result()

    def _keep(
        self, rank: int, options: EngineOptions, channel: Connection, far_end: Connection
    ) -> None:
        """A worker's whole life. It dies with the thread that starts it, so that is this one."""
        try:
            with far_end:
                process = _spawn(rank, options, far_end)
        except Exception as error:  # or rank 0 would wait for it without end
            self._lose(f"Rank {rank} could not be started ({error}).")
            return
        self._processes.append(process)
        if self._ending.done():
            process.kill()
        try:
            while isinstance(message := msgspec.msgpack.decode(channel.recv_bytes()), list):
                self._inbox.put(message)
            self._lose(f"Rank {rank} failed: {message}")
        except (EOFError, OSError):
            self._lose(f"Rank {rank} {describe_exit(process)} and the engine cannot go on.")
        process.wait()

    def _lose(self, reason: str) -> None:
        if self._report and not self._ending.done():
            self._report(reason)
        self._kill(reason)
        with suppress(IndexError):  # each is taken by one keeper
            while True:
                self._releases.pop()()

    def _kill(self, reason: str) -> None:
        with suppress(InvalidStateError):  # the first reason is the true one
            self._ending.set_result(reason)
        self._inbox.put(None)
        for process in self._processes:
            process.kill()


def _spawn(rank: int, options: EngineOptions, channel: Connection) -> subprocess.Popen[bytes]:
    # -P keeps the working directory's files from shadowing modules.
    command = [sys.executable, "-P", "-m", "octavo.workers.worker", str(os.getpid()), str(rank)]
    packed, environment = pack_options(options)
    return subprocess.Popen(
        [*command, packed],
        env=environment,
        stdin=channel.fileno(),
        process_group=0,  # Ctrl-C is for rank 0 alone
    )
