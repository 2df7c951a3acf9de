"""The front end's handle on the engine's process."""

import asyncio
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NoReturn

import msgspec
import zmq
import zmq.asyncio

from octavo.errors import StartupError
from octavo.messages import EngineInfo
from octavo.options import EngineOptions
from octavo_server.process.wire import Command, Started, Step, open_sockets

# Steps that have piled up are taken together, so that each stream writes them at one go.
_MAX_STEPS_AT_ONCE = 32


class EngineProcess:
    """Starts the process and returns at once. Leaving the `with` block ends it."""

    def __init__(self, options: EngineOptions) -> None:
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
        command = [sys.executable, "-P", "-m", "octavo_server.process.worker", self._folder]
        with far_end:
            self._process = subprocess.Popen(
                [*command, msgspec.json.encode(options).decode()],
                stdin=far_end.fileno(),
                start_new_session=True,  # Ctrl-C is for the front end alone
            )

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        for each in (self._reports, self._commands, self._lifeline):
            each.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def wait_until_started(self) -> EngineInfo:
        ready, _, _ = zmq.select([self._reports, self._lifeline], [], [])
        if self._reports not in ready:
            raise StartupError(f"{self._cause_of_death()} while it was loading.")
        started = msgspec.msgpack.decode(self._reports.recv(), type=Started)
        if started.info is None:
            raise StartupError(started.error)
        return started.info

    def send(self, command: Command) -> None:
        self._commands.send(msgspec.msgpack.encode(command))

    async def listen(self, on_step: Callable[[Step], None]) -> NoReturn:
        reports = zmq.asyncio.Socket.from_socket(self._reports)
        decode = msgspec.msgpack.Decoder(Step).decode
        while True:
            for _ in range(_MAX_STEPS_AT_ONCE):
                on_step(decode(await reports.recv()))  # does not yield if a message is waiting
            await asyncio.sleep(0)

    async def wait_until_dead(self) -> str:
        """Returns a clause that says how it died."""
        self._lifeline.setblocking(False)
        await asyncio.get_running_loop().sock_recv(self._lifeline, 1)
        return self._cause_of_death()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "The engine was killed, perhaps for lack of memory,"
        if status < 0:
            return f"The engine died of a signal ({signal.strsignal(-status)})"
        return f"The engine exited with status {status}"
