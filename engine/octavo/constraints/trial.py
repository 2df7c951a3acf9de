"""Compiles a new grammar in a process of its own, before the server or the engine touches it.

llguidance recurses without a limit, so a chain of some thousand rules overflows the stack and
kills the process, and a few short grammars compile for minutes. Here they cost only their request.
Schemas are written out as grammars here too, under the same limits.
This file is also the child's script, so it imports little.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from typing import NamedTuple

from octavo.children import die_with_parent
from octavo.schemas.checks import Checks
from octavo.schemas.expansion import expand
from octavo.schemas.grammar import Style

MAX_CPU_S = 10
_MAX_MEMORY_BYTES = 256 << 20  # the engine will need as much for the same grammar
_STACK_BYTES = 2 << 20  # a quarter of a usual thread's, so what passes here has room to spare
_MAX_CHECKS_S = 0.5  # the engine reads them in Python, which slows its steps meanwhile
_MAX_EXPANDED_CHARS = 4_000_000
_MAX_REMEMBERED = 128


class Outcome(NamedTuple):
    grammar: str  # in Lark
    problem: str  # what is wrong with it, or ""


TOO_SLOW = Outcome("", "it takes too long to compile. Simplify it.")
_TOO_LARGE = Outcome("", "it is too deep or too large to compile. Simplify it.")


@dataclass(frozen=True)
class Trial:
    source: str
    may_be_gbnf: bool
    style: Style

    def start(self, cpu_s: int = MAX_CPU_S) -> subprocess.Popen[bytes]:
        """The child dies with the calling thread."""
        command = [sys.executable, "-P", __file__, str(os.getpid()), str(cpu_s)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)

    def wait(self, child: subprocess.Popen[bytes]) -> Outcome:
        output, errors = child.communicate(json.dumps(astuple(self)).encode())
        if child.returncode < 0:
            return TOO_SLOW if -child.returncode in (signal.SIGKILL, signal.SIGXCPU) else _TOO_LARGE
        if child.returncode:
            raise RuntimeError(f"The trial of a grammar failed: {errors.decode()}")
        return Outcome(*json.loads(output))


class Untried(Exception):
    """Raised inside `deferring_trials`, in place of waiting for `trial`."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


_lock = threading.Lock()
_remembered: dict[Trial, Outcome] = {}  # least recently used first
_given: ContextVar[Mapping[Trial, Outcome] | None] = ContextVar("outcomes", default=None)


@contextmanager
def deferring_trials(outcomes: Mapping[Trial, Outcome]) -> Iterator[None]:
    """For a caller that runs the trials itself, and then repeats its work with their `outcomes`."""
    token = _given.set(outcomes)
    try:
        yield
    finally:
        _given.reset(token)


def outcome_of(trial: Trial) -> Outcome:
    given = _given.get()
    outcome = _remembered.get(trial) or (given or {}).get(trial)
    if outcome is None:
        if given is not None:
            raise Untried(trial)
        with trial.start() as child:
            try:
                outcome = trial.wait(child)
            finally:
                child.kill()
    with _lock:
        _remembered.pop(trial, None)
        _remembered[trial] = outcome
        if len(_remembered) > _MAX_REMEMBERED:
            del _remembered[next(iter(_remembered))]
    return outcome


def _try(source: str, may_be_gbnf: bool, style: tuple[bool, bool]) -> Outcome:
    try:
        source = expand(source, Style(*style))
        started_at = time.thread_time()
        Checks(source)
        if time.thread_time() - started_at > _MAX_CHECKS_S or len(source) > _MAX_EXPANDED_CHARS:
            return _TOO_LARGE
        return Outcome(*_compile(source, may_be_gbnf))
    except (MemoryError, RecursionError):
        return _TOO_LARGE
    except (ValueError, OverflowError) as error:
        return Outcome("", str(error))


def _compile(source: str, may_be_gbnf: bool) -> tuple[str, str]:
    from llguidance import LLMatcher, grammar_from

    grammar = grammar_from("grammar", source) if may_be_gbnf else source
    if grammar != source:
        # GBNF without recursion fits in one terminal. As a rule, `[^.]*` would be parsed character
        # by character, which is too slow for a large vocabulary.
        terminal = grammar.replace("\nstart:", "\nstart: WHOLE_OUTPUT\nWHOLE_OUTPUT:", 1)
        if not LLMatcher.validate_grammar(terminal):
            return terminal, ""
    return grammar, LLMatcher.validate_grammar(grammar)


def _main() -> None:
    import resource

    parent_id, cpu_s = map(int, sys.argv[1:])
    die_with_parent(parent_id)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    sys.setrecursionlimit(5_000)  # a chain of some hundred definitions is not unusual
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_try, *json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
