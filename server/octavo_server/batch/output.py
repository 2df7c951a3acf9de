"""Where results go: a file, from which a job can resume, or a stream."""

import fcntl
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec

from octavo.errors import StartupError
from octavo.logs import logger
from octavo_server.batch.ledger import Ledger
from octavo_server.batch.lines import RESULT_OPENING, is_torn, read_result

_STDIN, _STDOUT, _STDERR = range(3)


class Output(ABC):
    can_resume = False
    num_kept = 0  # results of earlier runs

    @abstractmethod
    def write(self, number: int, result: bytes) -> None:
        """Takes the result for that line of the input."""

    @abstractmethod
    def finish(self) -> None:
        """Afterwards the results are in the input's order."""


@contextmanager
def open_output(place: str, ledger: Ledger, fingerprint: str) -> Iterator[Output]:
    found = _status(place, _STDOUT)
    with ExitStack() as files:
        if found and os.path.samestat(found, os.fstat(_STDOUT)):
            stream = files.enter_context(open(os.dup(_STDOUT), "wb", buffering=0))
            # Whatever the engine's libraries print must not land among the results.
            os.dup2(_STDERR, _STDOUT)
            yield _Stream(stream, ledger)
        elif found and not stat.S_ISREG(found.st_mode):
            yield _Stream(files.enter_context(open(place, "wb", buffering=0)), ledger)
        else:
            yield _File(place, ledger, fingerprint, files)


def check_apart(input_place: str, output_place: str) -> None:
    source = _status(input_place, _STDIN)
    target = _status(output_place, _STDOUT)
    if source and target and stat.S_ISREG(source.st_mode) and os.path.samestat(source, target):
        raise StartupError("The input and the output are the same file: give -o another.")


def _status(place: str, standard: int) -> os.stat_result | None:
    with suppress(OSError):  # opening it will name the cause
        return os.stat(standard if place == "-" else place)
    return None


def _write_all(file: BinaryIO, content: bytes) -> None:
    """Past Python's buffer, so that a kill loses nothing."""
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


class _Stream(Output):
    """A result waits until those of all earlier lines have gone."""

    def __init__(self, stream: BinaryIO, ledger: Ledger) -> None:
        self._stream, self._ledger = stream, ledger
        self._numbers = ledger.numbers()
        self._next = next(self._numbers, None)

    def write(self, number: int, result: bytes) -> None:
        self._ledger.hold(number, result)
        while due := self._ledger.release(self._next):
            _write_all(self._stream, due)
            self._next = next(self._numbers, None)

    def finish(self) -> None:
        assert self._next is None


class _File(Output):
    """It is only ever appended to, or replaced whole, so a kill can tear only its last line."""

    can_resume = True

    def __init__(self, place: str, ledger: Ledger, fingerprint: str, files: ExitStack) -> None:
        self._place, self._ledger, self._fingerprint = place, ledger, fingerprint
        self._path = Path(place).resolve()  # a link stays a link
        self._file = self._path.open("a+b")
        files.callback(lambda: self._file.close())
        self._lock(self._file, self._path)
        if num_failed := self._read():
            logger.info("Lines that had failed, and will be tried again: %d", num_failed)
            self._rewrite()
            ledger.forget_places()
            self._read()

    def write(self, number: int, result: bytes) -> None:
        _write_all(self._file, result)
        self._ledger.place(number, (self._size, len(result)))
        self._size += len(result)

    def finish(self) -> None:
        end = 0
        for start, length in self._ledger.spans():
            if start != end:
                self._rewrite()
                return
            end += length
        os.fsync(self._file.fileno())

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or a job has replaced it
                return
        raise StartupError(f"Another job is writing to {self._place}: wait, or give -o another.")

    def _read(self) -> int:
        """Notes the answers in the ledger, mends the last line, and counts the failures."""
        self._file.seek(0)
        self._size = self.num_kept = num_failed = row = 0
        # The opening comes first, because another program's file may be one line of any length.
        while opening := self._file.readline(len(RESULT_OPENING)):
            row += 1
            if opening.isspace():
                self._size += len(opening)
                continue
            # A power cut can leave zeros after the last whole line.
            if not RESULT_OPENING.startswith(opening.rstrip(b"\0") if row > 1 else opening):
                self._refuse(row, "is not a result of octavo run-batch")
            text = opening + self._file.readline()
            result, is_ended = read_result(text), text.endswith(b"\n")
            if result is None:
                if not is_torn(text):
                    self._refuse(row, "is damaged")
                self._file.truncate(self._size)
                break
            length = len(text) + (not is_ended)
            if result.has_failed:
                num_failed += 1
            else:
                if result.fingerprint != self._fingerprint:
                    self._refuse(row, "was made by another model, or with other settings")
                self._keep(row, msgspec.json.encode(result.custom_id), result.digest, length)
            self._size += length
            if not is_ended:
                _write_all(self._file, b"\n")
                break
        return num_failed

    def _keep(self, row: int, custom_id: bytes, digest: str, length: int) -> None:
        name = f"custom_id {custom_id.decode():.100}"
        if (number := self._ledger.find(custom_id, digest)) is None:
            self._refuse(row, f"answers a request ({name}) that this input does not have")
        if not self._ledger.place(number, (self._size, length)):
            self._refuse(row, f"is a second result for {name}")
        self.num_kept += 1

    def _refuse(self, row: int, problem: str) -> NoReturn:
        raise StartupError(
            f"The job cannot resume from {self._place}, whose line {row} {problem}. "
            "Give -o another file, or remove this one to start anew."
        )

    def _rewrite(self) -> None:
        """Leaves what the ledger has places for, in the input's order."""
        path = self._path.with_name(f".{self._path.name}.sorting")
        path.unlink(missing_ok=True)  # a killed job's
        try:
            with ExitStack() as unless_done:
                copy = unless_done.enter_context(open(path, "xb+", opener=_private))
                self._lock(copy, path)
                for start, length in self._ledger.spans():
                    copy.write(os.pread(self._file.fileno(), length, start))
                copy.flush()
                os.fchmod(copy.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
                os.fsync(copy.fileno())
                path.replace(self._path)
                unless_done.pop_all()
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = copy


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_APPEND, 0o600)
