"""Makes constraints, and computes a step's masks for all of them at once."""

from collections import defaultdict, deque
from concurrent.futures import Future
from functools import cached_property
from itertools import chain
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.constraints.bitmask import allows_any, num_words
from octavo.constraints.compiler import CompiledGrammar, GrammarCompiler
from octavo.constraints.constraint import Constraint
from octavo.constraints.token_sets import TokenSets
from octavo.messages import EngineRequest, Vocabulary

if TYPE_CHECKING:
    from octavo.constraints.mask_filler import MaskFiller

_MAX_CHECKS_S = 0.5  # for all the answers of one request that end in one step
_TOO_SLOW = "The grammar is too slow to follow: make it unambiguous, or ask for fewer choices."

_TokenLists = tuple[frozenset[int], list[int] | None, list[list[int]] | None]


class ConstraintManager:
    """Used from one thread. Nothing is loaded until a request has a grammar."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._compiler = GrammarCompiler(vocab_size)
        self._grammar_words = 0  # the width of llguidance's masks, known once a grammar compiles
        self._recent_sets: deque[tuple[_TokenLists, TokenSets]] = deque(maxlen=4)

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._compiler.vocabulary = vocabulary

    def prepare(self, request: EngineRequest) -> Future[Constraint]:
        """Returns at once, finished unless a grammar has to be compiled. It can be cancelled."""
        rules = request.rules
        assert rules is not None
        tokens = self._token_sets(
            (request.stop_token_ids, rules.allowed_token_ids, rules.bad_words)
        )
        if rules.grammar is None:
            prepared: Future[Constraint] = Future()
            prepared.set_result(Constraint(request, tokens))
            return prepared

        def constrain(grammar: CompiledGrammar) -> Constraint:
            self._grammar_words = num_words(grammar.tokenizer.vocab_size)
            return Constraint(request, tokens, grammar)

        return self._compiler.compile(rules.grammar, request.group, constrain)

    def fill_masks(self, constraints: list[Constraint], bits: NDArray[np.int32]) -> None:
        """`bits` has a `bitmask` of the allowed tokens for each constraint.

        No row is empty, not even that of a constraint whose `error` this call sets.
        """
        self._fill_from_grammars(constraints, bits)
        masks = bits.view(np.uint32)
        if num_spare_bits := -self._vocab_size % 32:
            masks[:, -1] &= 0xFFFFFFFF >> num_spare_bits
        ends = {each.end_tokens for each in constraints if each.is_plain}
        may_end = allows_any(masks, set(chain.from_iterable(ends)))
        for row, constraint in enumerate(constraints):
            if may_end[row] or not constraint.is_plain:
                constraint.narrow(mask := masks[row])
                if not mask.max():
                    constraint.leave_dead_end(mask)

    def fill_masks_with_drafts(
        self, constraints: list[Constraint], drafts: list[list[int]], bits: NDArray[np.int32]
    ) -> None:
        """For each constraint in turn, its mask and then one more after each of its drafts.

        After a draft that is not allowed, or that ends the answer, the masks are empty. The draw
        under such a mask fails, and that ends the run of accepted drafts.
        """
        rows = np.cumsum([0, *(1 + len(each) for each in drafts)])[:-1]
        live, depth = list(enumerate(constraints)), 0
        bits[:] = 0
        while live:
            masks = np.empty((len(live), bits.shape[1]), np.int32)
            self.fill_masks([constraint for _, constraint in live], masks)
            onward = []
            for mask, (index, constraint) in zip(masks, live, strict=True):
                if not (depth and constraint.error):
                    bits[rows[index] + depth] = mask
                if depth < len(drafts[index]) and not constraint.error:
                    word, bit = divmod(drafts[index][depth], 32)
                    if mask[word] >> bit & 1:
                        onward.append((index, constraint if depth else constraint.fork()))
            self._consume([(constraint, drafts[index][depth]) for index, constraint in onward])
            live = [(i, each) for i, each in onward if not (each.error or each.is_complete)]
            depth += 1

    def advance(self, drawn: list[tuple[Constraint, int]]) -> None:
        """Commits a token to each constraint, whether or not it was drawn under a mask."""
        self._consume(drawn)
        spent_s: dict[object, float] = defaultdict(float)
        for constraint, _ in drawn:
            if constraint.is_complete:
                owner, started_at = _owner(constraint), thread_time()
                constraint.check_answer(started_at + _MAX_CHECKS_S - spent_s[owner])
                spent_s[owner] += thread_time() - started_at

    def _consume(self, drawn: list[tuple[Constraint, int]]) -> None:
        work = {each: (matcher, token) for each, token in drawn if (matcher := each.take(token))}
        if work:
            self._filler.consume(list(work.values()))
            for constraint in work:
                constraint.note_grammar_state()

    def _token_sets(self, lists: _TokenLists) -> TokenSets:
        """A request's sequences come together and hold the same lists, which compare at once."""
        for known, sets in self._recent_sets:
            if known == lists:
                return sets
        sets = TokenSets(*lists, self._vocab_size)
        self._recent_sets.appendleft((lists, sets))
        return sets

    def _fill_from_grammars(self, constraints: list[Constraint], bits: NDArray[np.int32]) -> None:
        matchers = [constraint.matcher for constraint in constraints]
        # A tokenizer may have more tokens than the model, which are cut off again below.
        is_wider = self._grammar_words > bits.shape[1]
        masks = np.empty((len(bits), self._grammar_words), np.int32) if is_wider else bits
        work = [(matcher, row) for row, matcher in enumerate(matchers) if matcher]
        if len(work) < len(matchers):
            masks[[row for row, matcher in enumerate(matchers) if matcher is None]] = -1
        by_request = defaultdict(list)
        for matcher, row in work:
            by_request[_owner(constraints[row])].append((matcher, row))
        for row in self._filler.fill(list(by_request.values()), masks) if work else ():
            constraints[row].error = _TOO_SLOW
            masks[row] = -1
        if is_wider:
            bits[:] = masks[:, : bits.shape[1]]

    @cached_property
    def _filler(self) -> "MaskFiller":
        from octavo.constraints.mask_filler import MaskFiller

        return MaskFiller()


def _owner(constraint: Constraint) -> object:
    """The same for all the sequences of one request."""
    return constraint if constraint.group is None else constraint.group
