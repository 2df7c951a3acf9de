"""Compiles a new grammar in a process of its own, before the server or the engine touches it.

llguidance recurses without a limit, so a chain of some thousand `$ref`s overflows the stack and
kills the process, and a few short grammars compile for minutes. Here they cost only their request.
This file is also the child's script, so it imports little.
"""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from octavo.children import die_with_parent

MAX_CPU_S = 10
_MAX_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # a quarter of a usual thread's, so what passes here has room to spare


@lru_cache(maxsize=128)
def try_grammar(source: str, may_be_gbnf: bool) -> tuple[str, str]:
    """The grammar in Lark, and what is wrong with it or ""."""
    child = subprocess.run(
        [sys.executable, "-P", __file__, str(os.getpid())],
        input=json.dumps([source, may_be_gbnf]).encode(),
        capture_output=True,
    )
    if child.returncode < 0:
        return source, "it is too deep or takes too long to compile. Simplify it."
    child.check_returncode()
    grammar, problem = json.loads(child.stdout)
    return grammar, problem


def _compile(source: str, may_be_gbnf: bool) -> tuple[str, str]:
    from llguidance import LLMatcher, grammar_from

    try:
        grammar = grammar_from("grammar" if may_be_gbnf else "lark", source)
    except ValueError as error:
        return source, str(error)
    if grammar != source:
        # GBNF without recursion fits in one terminal. As a rule, `[^.]*` would be parsed character
        # by character, which is too slow for a large vocabulary.
        terminal = grammar.replace("\nstart:", "\nstart: WHOLE_OUTPUT\nWHOLE_OUTPUT:", 1)
        if not LLMatcher.validate_grammar(terminal):
            return terminal, ""
    return grammar, LLMatcher.validate_grammar(grammar)


def _main() -> None:
    import resource

    die_with_parent(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_compile, *json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
