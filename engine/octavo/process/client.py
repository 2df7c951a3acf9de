"""The front end's handle on the engine's process."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn

import msgspec
import zmq

from octavo.child_options import pack_options
from octavo.children import EXIT_TIMEOUT_S, describe_exit
from octavo.control.calls import Call
from octavo.errors import StartupError
from octavo.logs import logger
from octavo.options import EngineOptions
from octavo.process.watchdog import Watchdog
from octavo.process.wire import Command, Ping, Started, Step, open_sockets
from octavo.reports import EngineInfo

# Steps that have piled up are taken together, so that each stream writes them at one go.
_MAX_STEPS_AT_ONCE = 32


class EngineProcess:
    """Starts the process and returns at once. Leaving the `with` block ends it."""

    def __init__(self, options: EngineOptions, variables: Mapping[str, str]) -> None:
        """`variables` are added to its environment."""
        is_alone = options.data_parallel_size == 1
        self._name = "The engine" if is_alone else f"Engine {options.data_parallel_rank}"
        self._is_first = options.data_parallel_rank == 0
        self._folder = tempfile.mkdtemp(prefix="octavo-")
        try:
            self._reports, self._commands = open_sockets(
                self._folder, inbox="reports", outbox="commands"
            )
        except zmq.ZMQError as error:
            shutil.rmtree(self._folder)
            raise StartupError(
                f"Cannot open a socket in {self._folder} ({error}): set TMPDIR to a short path."
            ) from None
        # Nothing is sent on this pair. Each side learns from its closing that the other has died.
        self._lifeline, far_end = socket.socketpair()
        # -P keeps the working directory's files from shadowing modules.
        command = [sys.executable, "-P", "-m", "octavo.process.main", str(os.getpid())]
        packed, environment = pack_options(options)
        command += [self._folder, packed]
        environment |= variables
        self._closed = threading.Event()
        spawned: Future[subprocess.Popen[bytes]] = Future()
        arguments = command, environment, far_end, spawned, self._closed
        threading.Thread(target=_keep, args=arguments, daemon=True).start()
        self._process = spawned.result()
        self._num_steps = self._num_calls = 0
        self._stall: str | None = None
        self.send(Ping())

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        self._process.kill()

    def wait_until_dead(self) -> None:
        """Returns once its memory is free."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)

    def close(self) -> None:
        self.kill()
        self.wait_until_dead()
        self._closed.set()
        for each in (self._reports, self._commands, self._lifeline):
            each.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def wait_until_started(self) -> EngineInfo:
        ready, _, _ = zmq.select([self._reports, self._lifeline], [], [])
        if self._reports not in ready:
            raise StartupError(f"{self._name} {describe_exit(self._process)} while it was loading.")
        started = msgspec.msgpack.decode(self._reports.recv(), type=Started)
        if started.info is None:
            raise StartupError(("" if self._is_first else f"{self._name}: ") + str(started.error))
        return started.info

    def send(self, command: Command) -> None:
        if not self._closed.is_set():
            self._num_calls += isinstance(command, Call)
            self._commands.send(msgspec.msgpack.encode(command))

    async def listen(self, on_step: Callable[[Step], None]) -> NoReturn:
        reports, decode = self._reports, msgspec.msgpack.Decoder(Step).decode
        loop, has_changed = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := reports.fileno(), has_changed.set)
        try:
            while True:
                for _ in range(_MAX_STEPS_AT_ONCE):
                    while not reports.get(zmq.EVENTS):
                        has_changed.clear()
                        await has_changed.wait()
                    self._num_steps += 1
                    self._stall = None
                    step = decode(reports.recv())
                    self._num_calls -= step.outcome is not None
                    on_step(step)
                await asyncio.sleep(0)
        finally:
            loop.remove_reader(descriptor)

    def describe_stall(self) -> str | None:
        """None, unless the engine has been silent for the timeout of `wait_until_failed`."""
        return self._stall

    async def wait_until_failed(self, timeout_s: float, device: str) -> str:
        """Returns a clause that says how it failed. By then it is dead, or has been killed."""
        watchdog = Watchdog(self._process.pid, timeout_s, device)
        self._lifeline.setblocking(False)
        while True:
            num_steps = self._num_steps
            with suppress(TimeoutError):
                async with asyncio.timeout(watchdog.interval_s):
                    await asyncio.get_running_loop().sock_recv(self._lifeline, 1)
                return f"{self._name} {describe_exit(self._process)}"
            if self._num_steps > num_steps or self._num_calls:  # Reading weights takes minutes.
                watchdog.reset()
            elif silence_s := watchdog.note_silence():
                self._process.kill()
                return f"{self._name} made no step for {silence_s:g} s (see --engine-timeout)"
            else:
                if watchdog.is_overdue and not self._stall:
                    self._stall = f"{self._name} has made no step for {timeout_s:g} s."
                    logger.warning("%s /health fails until it does.", self._stall)
                self.send(Ping())


def _keep(
    command: list[str],
    environment: dict[str, str],
    lifeline: socket.socket,
    spawned: Future[subprocess.Popen[bytes]],
    closed: threading.Event,
) -> None:
    """Linux kills the engine when the thread that started it ends, so this one stays."""
    try:
        with lifeline:
            # In a group of its own, Ctrl-C reaches the front end alone. A session would also get
            # its own share of the CPUs from Linux, and starve the processes that feed the engine.
            spawned.set_result(
                subprocess.Popen(command, stdin=lifeline.fileno(), env=environment, process_group=0)
            )
    except OSError as error:
        spawned.set_exception(error)
    else:
        closed.wait()
