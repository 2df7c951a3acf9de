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


class Constraint:
    """The engine calls `advance` and reads `is_active`, `is_complete` and `error`.

    The other members serve `ConstraintFactory.masks`.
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

    def advance(self, token: int) -> None:
        """Commits a token of the output, whether or not it was drawn under a mask."""
        if self.error or self.is_complete:
            return
        self._num_tokens_owed -= 1
        if self._bad_words:
            self._bad_words.advance(token)
        if self._thinking.take(token) or self._matcher is None:
            return
        is_end = token in self._stop_tokens or token in self._eos_tokens
        if is_end and self._matcher.is_accepting():
            self.is_complete = True
        elif self._matcher.consume_token(token):
            self.is_complete = self._matcher.is_stopped()
        else:
            self._note_grammar_error()

    @property
    def matcher(self) -> "LLMatcher | None":
        """The grammar's state, if the grammar has a say in the next token."""
        return None if self._thinking.phase is Phase.THINKING else self._matcher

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
