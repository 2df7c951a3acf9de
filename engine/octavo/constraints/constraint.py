"""One request's rules, and how far its output has come through them."""

from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

from octavo.bans import BanTracker, forbidden_by
from octavo.constraints import lark
from octavo.constraints.bitmask import Mask, allow, ban
from octavo.constraints.compiler import CompiledGrammar
from octavo.constraints.repeats import Repeats
from octavo.constraints.thinking import Phase, Thinking
from octavo.constraints.token_sets import TokenSets
from octavo.messages import EngineRequest, token_array

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_PLAIN_STOP_TOKENS = 8  # each is looked for in every row of the batch


class Constraint:
    """The engine reads `is_active`, `is_complete` and `error`.

    The other members serve `ConstraintManager`, which calls them for every row of every step.
    """

    def __init__(
        self, request: EngineRequest, tokens: TokenSets, grammar: CompiledGrammar | None = None
    ) -> None:
        rules = request.rules
        assert rules is not None
        self.error: str | None = None  # why this request must fail
        self.is_complete = False  # the grammar allows nothing more
        self.group = request.group
        self._stop_tokens = tokens.stop
        self._num_tokens_owed = rules.min_tokens
        self._thinking = Thinking(rules)
        self._allowed = tokens.allowed
        self._bad_words = tokens.bad_words
        self._output = token_array(())  # kept only for `_bad_words`
        self._bans = BanTracker(rules.bans, request.prompt) if rules.bans else None
        self._forbidden = forbidden_by(request.sampling.logit_bias)
        self._grammar = grammar
        closing_tokens = grammar and grammar.closing_tokens
        self._repeats = Repeats(closing_tokens) if closing_tokens else None
        self._eos_tokens = [grammar.tokenizer.eos_token] if grammar else []
        self._has_only_grammar = (
            grammar is not None
            and grammar.tokenizer.vocab_size == tokens.vocab_size
            and len(tokens.stop) <= _MAX_PLAIN_STOP_TOKENS
            and self._allowed is None
            and not (self._bad_words or self._bans or self._forbidden or self._repeats)
        )
        # If so, a mask of `matcher` with none of `end_tokens` needs no narrowing: llguidance allows
        # its end token whenever a grammar is met or has failed.
        self.is_plain = self._has_only_grammar and self._thinking.phase is Phase.ANSWER

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self._stop_tokens.union(self._eos_tokens)

    @cached_property
    def _matcher(self) -> "LLMatcher | None":
        """Made at the first step, so that a sequence holds none while it waits."""
        return self._grammar.new_matcher() if self._grammar else None

    @property
    def is_active(self) -> bool:
        """Whether masks are still needed. Once False it stays so, and the engine may run ahead."""
        return (
            self._grammar is not None
            or self._allowed is not None
            or self._num_tokens_owed > 0
            or self._bad_words is not None
            or (self._bans is not None and self._bans.is_active)
            or self._thinking.may_be_cut_off
        )

    def fork(self) -> "Constraint":
        """A copy that can go on through drafts, and leaves this one where it is."""
        forked = copy(self)
        forked._matcher = self._matcher and self._matcher.deep_copy()
        if not self.is_plain:
            forked._thinking, forked._output = self._thinking.fork(), copy(self._output)
            forked._bans = self._bans and self._bans.fork()
            forked._repeats = self._repeats and self._repeats.fork()
        return forked

    def take(self, token: int) -> "LLMatcher | None":
        """Commits a token of the output. Returns the matcher, if that has yet to consume it."""
        if self.error or self.is_complete:
            return None
        self._num_tokens_owed -= 1
        if not self.is_plain:
            if self._bad_words:
                self._output.append(token)
            if self._bans:
                self._bans.advance(token)
            if self._thinking.take(token):
                return None
            if self._repeats:
                self._repeats.advance(token)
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
        elif self._matcher and self._repeats:
            self._repeats.read(self._matcher)

    def check_answer(self, deadline: float) -> None:
        """Sets `error` if the whole answer breaks a part of its schema that no grammar holds."""
        if self._grammar and self._grammar.checks and self._matcher:
            if not self._matcher.is_stopped():  # a number is captured only once it has ended
                self._matcher.consume_tokens(self._eos_tokens)
            self.error = self._grammar.checks.problem(self._matcher.get_captures(), deadline)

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
        ban(mask, self._forbidden)
        if self._allowed is not None:
            mask &= self._allowed
        if self._bad_words:
            ban(mask, self._bad_words.banned_after(self._output))
        if self._bans:
            self._bans.narrow(mask)
        if matcher and self._repeats and (repeating := self._repeats.banned_tokens()):
            narrower = mask.copy()
            ban(narrower, repeating)
            if narrower.max():  # or else the final check will say what went wrong
                mask[:] = narrower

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
