"""Compiles grammars on background threads and shares the results between requests."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from octavo.constraints import lark
from octavo.errors import InvalidRequest
from octavo.messages import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_THREADS = 16  # enough that a few slow grammars leave threads for the quick ones
_MAX_CACHED = 64
_QUICK_S = 0.02
# Where a grammar fixes the text, llguidance would allow only the tokenizer's own spelling of it:
# a dead end if another rule bans that token, or if the text looks like a special token.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'
# llguidance allows a slice of the vocabulary at once if the grammar takes all that it matches.
# Its own are for 10 and 30 characters, which leaves much to try as a string nears its `maxLength`.
_MORE_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (7, 14)]

_T = TypeVar("_T")


@dataclass
class CompiledGrammar:
    """A matcher at its start, to be copied for each request.

    Copies share one lexer. That spares each the work of warming it, but they take turns at its
    lock, and when one exhausts its limits it fails for all.
    """

    matcher: "LLMatcher"
    tokenizer: "LLTokenizer"
    is_quick: bool  # to compile
    is_spoiled: bool = False


class GrammarCompiler:
    def __init__(self, vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="grammar")
        self._tokenizer_lock = threading.Lock()
        self._cache_lock = threading.Lock()
        self._cache: dict[str, Future[CompiledGrammar]] = {}  # least recently used first

    def compile(self, grammar: str, use: Callable[[CompiledGrammar], _T]) -> Future[_T]:
        """What `use` makes of a request's grammar. Cancel it, and what has not begun is skipped.

        The request gets a grammar of its own, to be masked in parallel, unless that is slow.
        """
        own: Future[_T] = Future()

        def lead_or_follow() -> None:
            if own.cancelled():
                return
            first, is_new = self._first_compilation(grammar)
            if is_new:
                _settle(first, lambda: self._compile(grammar))
                _settle(own, lambda: use(first.result()))
            else:  # no thread waits for it
                first.add_done_callback(lambda done: self._threads.submit(follow, done))

        def follow(first: Future[CompiledGrammar]) -> None:
            _settle(own, lambda: use(self._again_if_quick(grammar, first.result())))

        self._threads.submit(lead_or_follow)
        return own

    def _first_compilation(self, grammar: str) -> tuple[Future[CompiledGrammar], bool]:
        """And whether it is new, in which case the caller must settle it."""
        with self._cache_lock:
            cached = self._cache.pop(grammar, None)
            self._cache[grammar] = first = cached if cached and _is_usable(cached) else Future()
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        return first, first is not cached

    def _again_if_quick(self, grammar: str, compiled: CompiledGrammar) -> CompiledGrammar:
        return self._compile(grammar) if compiled.is_quick else compiled

    def _compile(self, grammar: str) -> CompiledGrammar:
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        from llguidance import LLMatcher, LLParserLimits

        started_at = time.thread_time()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar + _ANY_SPELLING, log_level=0, limits=limits)
        # The first mask is often the dearest, and it shows up a grammar that cannot even start.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise InvalidRequest(
                f"The grammar cannot be enforced: {lark.summarize(trial.get_error())}",
                "structured_outputs",
            )
        return CompiledGrammar(matcher, tokenizer, time.thread_time() - started_at < _QUICK_S)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        assert self.vocabulary is not None
        spellings, end_token = self.vocabulary.tokenizer_json, self.vocabulary.end_token
        num_tokens = max(self._vocab_size, self.vocabulary.num_tokens)
        slices = LLTokenizer.general_slices() + _MORE_SLICES
        return LLTokenizer(spellings, n_vocab=num_tokens, eos_token=end_token, slices=slices)


def _is_usable(compiled: Future[CompiledGrammar]) -> bool:
    return not compiled.done() or not (compiled.exception() or compiled.result().is_spoiled)


def _settle(future: Future[_T], work: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
