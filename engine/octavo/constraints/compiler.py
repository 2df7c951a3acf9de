"""Compiles grammars on background threads and shares the results between requests."""

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

from octavo.constraints import lark
from octavo.constraints.repeats import ClosingTokens
from octavo.errors import InvalidRequest
from octavo.messages import Vocabulary
from octavo.schemas.checks import Checks
from octavo.schemas.containers import SET_CAPTURE
from octavo.schemas.grammar import MAX_OPTIONAL_PROPERTIES

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_THREADS = 16  # enough that a few slow grammars leave threads for the quick ones
_MAX_CACHED = 64
_QUICK_S = 0.02
_LEXER_FUEL = 600_000  # for one mask. The default is too little for a length and four patterns.
# A quick grammar is compiled several times, so that masks can be computed in parallel. A lexer may
# grow to 40 MiB, which is why one request gets few. The larger number is prime, so that threads
# which take equal slices of a batch seldom meet at one lexer.
_COPIES_FOR_A_REQUEST = 4
_COPIES_FOR_ALL = 61
_USES_BEFORE_RENEWAL = 8_192  # under steady load a shared lexer would otherwise grow for ever
# Where a grammar fixes the text, llguidance would allow only the tokenizer's own spelling of it:
# a dead end if another rule bans that token, or if the text looks like a special token.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'
# llguidance allows a slice of the vocabulary at once if the grammar takes all that it matches.
# Its own are for 10 and 30 characters, which leaves much to try as a string nears its `maxLength`.
_MORE_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (7, 14)]

_T = TypeVar("_T")


@dataclass
class CompiledGrammar:
    """A matcher at its start, to be copied for each sequence.

    Copies share one lexer. That spares each the work of warming it, but they take turns at its
    lock, and when one exhausts its limits it fails for all.
    """

    matcher: "LLMatcher"
    tokenizer: "LLTokenizer"
    checks: Checks
    closing_tokens: ClosingTokens | None  # only if it has arrays of unique items
    compile_again: Callable[[], "LLMatcher"] | None  # only if that is quick
    is_spoiled: bool = False
    # Other compilations of the same grammar, for as long as any sequence uses them.
    copies: WeakValueDictionary[Hashable, "CompiledGrammar"] = field(
        default_factory=WeakValueDictionary
    )
    uses: Iterator[int] = field(default_factory=itertools.count)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def new_matcher(self) -> "LLMatcher":
        if self.is_spoiled and self.compile_again:
            self.matcher, self.is_spoiled = self.compile_again(), False
        return self.matcher.deep_copy()

    def copy_for(self, group: int | None) -> "CompiledGrammar":
        """The compilation that the next sequence of `group` is to use."""
        if self.compile_again is None:
            return self
        with self.lock:
            use = next(self.uses)
            key: Hashable = (use % _COPIES_FOR_ALL, use // _USES_BEFORE_RENEWAL, None)
            if group is not None:
                key = (use % _COPIES_FOR_A_REQUEST, group)
            if (copy := self.copies.get(key)) is None:
                matcher = self.compile_again()
                copy = CompiledGrammar(
                    matcher, self.tokenizer, self.checks, self.closing_tokens, self.compile_again
                )
                self.copies[key] = copy
            return copy


class GrammarCompiler:
    def __init__(self, vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="grammar")
        # A grammar that is cached never waits behind new ones, which may be slow.
        self._copiers = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="cached-grammar")
        self._tokenizer_lock = threading.Lock()
        self._cache_lock = threading.Lock()
        self._cache: dict[str, Future[CompiledGrammar]] = {}  # least recently used first

    def compile(
        self, grammar: str, group: int | None, use: Callable[[CompiledGrammar], _T]
    ) -> Future[_T]:
        """What `use` makes of a sequence's grammar. Cancelled, it skips what has not begun."""
        own: Future[_T] = Future()

        def lead_or_follow() -> None:
            if own.cancelled():
                return
            first, is_new = self._first_compilation(grammar)
            if is_new:
                _settle(first, lambda: self._compile(grammar))
            first.add_done_callback(lambda done: self._copiers.submit(follow, done))

        def follow(first: Future[CompiledGrammar]) -> None:
            _settle(own, lambda: use(first.result().copy_for(group)))

        cached = self._cache.get(grammar)
        (self._copiers if cached and _is_usable(cached) else self._threads).submit(lead_or_follow)
        return own

    def _first_compilation(self, grammar: str) -> tuple[Future[CompiledGrammar], bool]:
        """And whether it is new, in which case the caller must settle it."""
        with self._cache_lock:
            cached = self._cache.pop(grammar, None)
            self._cache[grammar] = first = cached if cached and _is_usable(cached) else Future()
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        return first, first is not cached

    def _compile(self, grammar: str) -> CompiledGrammar:
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        from llguidance import LLMatcher, LLParserLimits

        started_at = time.thread_time()
        limits = LLParserLimits(
            max_items_in_row=3 * MAX_OPTIONAL_PROPERTIES,
            step_lexer_fuel=_LEXER_FUEL,
            verbose_errors=False,
        )
        source = grammar + _ANY_SPELLING
        compile_once = partial(LLMatcher, tokenizer, source, log_level=0, limits=limits)
        matcher = compile_once()
        # The first mask is often the dearest, and it shows up a grammar that cannot even start.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise InvalidRequest(
                f"The grammar cannot be enforced: {lark.summarize(trial.get_error())}",
                "structured_outputs",
            )
        is_quick = time.thread_time() - started_at < _QUICK_S
        checks = Checks(grammar)
        has_sets = checks and f'[capture="{SET_CAPTURE}"]' in grammar
        closing_tokens = self._closing_tokens if has_sets else None
        compile_again = compile_once if is_quick else None
        return CompiledGrammar(matcher, tokenizer, checks, closing_tokens, compile_again)

    @cached_property
    def _closing_tokens(self) -> ClosingTokens:
        return ClosingTokens(self._tokenizer)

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
