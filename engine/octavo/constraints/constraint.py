"""One request's rules, and how far its output has come through them."""

from typing import TYPE_CHECKING

from octavo.constraints import lark
from octavo.constraints.bad_words import BadWords
from octavo.constraints.bitmask import Mask, allow, ban, mask_of
from octavo.constraints.compiler import CompiledGrammar
from octavo.constraints.thinking import Phase, Thinking
from octavo.messages import TokenRules

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_PLAIN_END_TOKENS = 8  # each is looked for in every row of the batch


class Constraint:
    """The engine reads `is_active`, `is_complete` and `error`.

    The other members serve `ConstraintFactory`, which calls them for every row of every step.
    """

    def __init__(
        self,
        rules: TokenRules,
        stop_tokens: frozenset[int],
        vocab_size: int,
        grammar: CompiledGrammar | None = None,
    ) -> None:
        self.error: str | None = None  # why this request must fail
        self.is_complete = False  # the grammar allows nothing more
        self._stop_tokens = [token for token in stop_tokens if token < vocab_size]
        self._num_tokens_owed = rules.min_tokens
        self._thinking = Thinking(rules)
        self._bad_words = BadWords(rules.bad_words) if rules.bad_words else None
        self._allowed: Mask | None = None
        if rules.allowed_token_ids is not None:
            self._allowed = mask_of(rules.allowed_token_ids, vocab_size)
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy() if grammar else None
        self._eos_tokens = [grammar.tokenizer.eos_token] if grammar else []
        self.end_tokens = frozenset(self._stop_tokens + self._eos_tokens)
        self._has_only_grammar = (
            grammar is not None
            and grammar.tokenizer.vocab_size == vocab_size
            and len(self.end_tokens) <= _MAX_PLAIN_END_TOKENS
            and not (self._bad_words or self._allowed is not None)
        )
        # If so, a mask of `matcher` with none of `end_tokens` needs no narrowing: llguidance allows
        # its end token whenever a grammar is met or has failed.
        self.is_plain = self._has_only_grammar and self._thinking.phase is Phase.ANSWER

    @property
    def is_active(self) -> bool:
        """Whether masks are still needed. Once False it stays so, and the engine may run ahead."""
        return (
            self._matcher is not None
            or self._allowed is not None
            or self._num_tokens_owed > 0
            or self._bad_words is not None
            or self._thinking.may_be_cut_off
        )

    def take(self, token: int) -> "LLMatcher | None":
        """Commits a token of the output. Returns the matcher, if that has yet to consume it."""
        if self.error or self.is_complete:
            return None
        self._num_tokens_owed -= 1
        if not self.is_plain:
            if self._bad_words:
                self._bad_words.advance(token)
            if self._thinking.take(token):
                return None
            self.is_plain = self._has_only_grammar
        if token in self.end_tokens and self._matcher and self._matcher.is_accepting():
            self.is_complete = True
            return None
        return self._matcher

    def note_grammar_state(self) -> None:
        """After the matcher has consumed a token."""
        if self._matcher and self._matcher.is_stopped():
            self._note_grammar_error()
            self.is_complete = self.error is None

    @property
    def matcher(self) -> "LLMatcher | None":
        """The grammar's state, if the grammar has a say in the next token."""
        is_thinking = not self.is_plain and self._thinking.phase is Phase.THINKING
        return None if is_thinking else self._matcher

    def narrow(self, mask: Mask) -> None:
        """Applies the other rules to the mask of `matcher`, or to a full one if there is none."""
        if (forced := self._thinking.forced_token) is not None:
            mask[:] = 0
            allow(mask, [forced])
            return
        may_stop = self._matcher is None
        if matcher := self.matcher:
            self._note_grammar_error()
            may_stop = matcher.is_accepting()
            # llguidance knows the tokenizer's end token, but the request's own are what count.
            ban(mask, self._eos_tokens)
            allow(mask, self._thinking.extra_tokens)
        if may_stop and self._num_tokens_owed <= 0:
            allow(mask, self._stop_tokens)
        else:
            ban(mask, self._stop_tokens)
        if self._allowed is not None:
            mask &= self._allowed
        if self._bad_words:
            ban(mask, self._bad_words.banned_tokens())

    def leave_dead_end(self, mask: Mask) -> None:
        """Fills an empty mask. The request ends if its grammar is met, and fails if not."""
        if (matcher := self.matcher) and matcher.is_accepting():
            allow(mask, self._stop_tokens or self._eos_tokens)
        else:
            self.error = self.error or "The request's rules together allow no next token."
            allow(mask, [0])  # the sampler needs something to draw

    def _note_grammar_error(self) -> None:
        if self._grammar and self._matcher and self._matcher.is_error():
            self._grammar.is_spoiled = True
            self.error = f"The grammar failed: {lark.summarize(self._matcher.get_error())}"
