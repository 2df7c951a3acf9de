"""Compiles grammars on background threads and shares the results between requests."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from octavo.constraints import lark
from octavo.errors import InvalidRequest
from octavo.loading.checkpoint import Checkpoint
from octavo.options import EngineOptions

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_THREADS = 16  # enough that a few slow grammars leave threads for the quick ones
_MAX_CACHED = 64
# Where a grammar fixes the text, llguidance would allow only the tokenizer's own spelling of it:
# a dead end if another rule bans that token, or if the text looks like a special token.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'


@dataclass
class CompiledGrammar:
    """A matcher at its start, to be copied for each request.

    Copies share one lexer. That spares each the work of warming it, but they take turns at its
    lock, and when one exhausts its limits it fails for all.
    """

    matcher: "LLMatcher"
    tokenizer: "LLTokenizer"
    is_spoiled: bool = False


@dataclass
class _Entry:
    compiled: Future[CompiledGrammar]
    uses_left: int

    @property
    def is_usable(self) -> bool:
        if not self.uses_left:
            return False
        if not self.compiled.done():
            return True
        return self.compiled.exception() is None and not self.compiled.result().is_spoiled


class GrammarCompiler:
    def __init__(self, options: EngineOptions, vocab_size: int) -> None:
        self._options = options
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="grammar")
        self._tokenizer_lock = threading.Lock()
        self._cache: dict[str, _Entry] = {}  # least recently used first

    def compile(self, grammar: str) -> Future[CompiledGrammar]:
        entry = self._cache.pop(grammar, None)
        if entry is None or not entry.is_usable:
            # Several lexers let a batch under one grammar be masked in parallel. A longer grammar
            # costs more to compile, so more requests share it.
            uses = 16 + len(grammar) // 256
            entry = _Entry(self._threads.submit(self._compile, grammar), uses)
        entry.uses_left -= 1
        self._cache[grammar] = entry
        if len(self._cache) > _MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        return entry.compiled

    def _compile(self, grammar: str) -> CompiledGrammar:
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        from llguidance import LLMatcher, LLParserLimits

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
        return CompiledGrammar(matcher, tokenizer)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer
        from transformers import AutoTokenizer

        options = self._options
        name = options.tokenizer or options.model
        checkpoint = Checkpoint.open(name, options.revision if name == options.model else None)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return from_tokenizer(tokenizer, n_vocab=max(self._vocab_size, len(tokenizer)))
