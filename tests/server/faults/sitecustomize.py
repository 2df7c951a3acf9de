"""Faults for a real server. Python imports this when a test puts its folder on `PYTHONPATH`."""

import ctypes
import signal
import sys
import time
from functools import wraps

SLOW_S = 4.5  # over twice the `--engine-timeout` of these tests


def take_a_moment():
    """For a tenth of the processor time."""
    until = time.process_time() + 0.01
    while time.process_time() < until:
        pass
    time.sleep(0.09)


def take_long():
    for _ in range(int(SLOW_S / 0.1)):
        take_a_moment()


def dawdle(*_):
    """Holds up the engine's loop as a long step would."""
    print("dawdling", file=sys.stderr, flush=True)
    take_long()


def hold_with(work):
    """A handler that repeats `work` until its signal comes again."""
    is_held = False

    def toggle(*_):
        nonlocal is_held
        is_held = not is_held
        while is_held:
            work()

    return toggle


spin = hold_with(lambda: None)  # keeps a core busy, as the wait for a hung GPU does
linger = hold_with(take_a_moment)  # The watchdog would kill an engine that was idle.


def lose_the_thread(*_):
    """The engine's loop goes round and hears commands, but computes nothing."""
    from octavo.engine import Engine

    Engine.step = lambda _: time.sleep(0.1) or []
    print("lost", file=sys.stderr, flush=True)


def crawl(*_):
    """Each step takes a tenth of a second, until the signal comes again."""
    from octavo.engine import Engine

    step = Engine.step
    slowed = wraps(step)(lambda engine: time.sleep(0.1) or step(engine))
    Engine.step = getattr(step, "__wrapped__", slowed)


def wedge(*_):
    """Never returns and keeps the interpreter's lock, as a deadlock in a library would."""
    print("wedged", file=sys.stderr, flush=True)
    while True:
        ctypes.PyDLL(None).pause()


if "octavo.process.main" in sys.orig_argv:
    import llguidance

    def compile_slowly(tokenizer, grammar, compile_grammar=llguidance.LLMatcher, **options):
        if "slow" in grammar:
            take_long()
        return compile_grammar(tokenizer, grammar, **options)

    llguidance.LLMatcher = compile_slowly
    signal.signal(signal.SIGUSR1, dawdle)
    signal.signal(signal.SIGPROF, spin)
    signal.signal(signal.SIGVTALRM, linger)
    signal.signal(signal.SIGUSR2, wedge)
    signal.signal(signal.SIGWINCH, crawl)
    signal.signal(signal.SIGALRM, lose_the_thread)
elif "octavo_server" in sys.orig_argv:
    from octavo_server import connection

    connection.MAX_SILENCE_S = 2
