"""Makes constraints, and computes a step's masks for all of them at once."""

from concurrent.futures import Future
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.constraints.bitmask import allows_any, num_words
from octavo.constraints.compiler import CompiledGrammar, GrammarCompiler
from octavo.constraints.constraint import Constraint
from octavo.messages import EngineRequest, Vocabulary

if TYPE_CHECKING:
    from octavo.constraints.mask_filler import MaskFiller


class ConstraintFactory:
    """Used from one thread. Nothing is loaded until a request has a grammar."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._compiler = GrammarCompiler(vocab_size)
        self._grammar_words = 0  # the width of llguidance's masks, known once a grammar compiles

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._compiler.vocabulary = vocabulary

    def prepare(self, request: EngineRequest) -> Future[Constraint]:
        """Returns at once, finished unless a grammar has to be compiled. It can be cancelled."""
        rules, stop_tokens = request.rules, request.stop_token_ids
        assert rules is not None
        if rules.grammar is None:
            prepared: Future[Constraint] = Future()
            prepared.set_result(Constraint(rules, stop_tokens, self._vocab_size))
            return prepared

        def constrain(grammar: CompiledGrammar) -> Constraint:
            self._grammar_words = num_words(grammar.tokenizer.vocab_size)
            return Constraint(rules, stop_tokens, self._vocab_size, grammar)

        return self._compiler.compile(rules.grammar, constrain)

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

    def advance(self, drawn: list[tuple[Constraint, int]]) -> None:
        """Commits a token to each constraint, whether or not it was drawn under a mask."""
        work = {each: (matcher, token) for each, token in drawn if (matcher := each.take(token))}
        if work:
            self._filler.consume(list(work.values()))
            for constraint in work:
                constraint.note_grammar_state()

    def _fill_from_grammars(self, constraints: list[Constraint], bits: NDArray[np.int32]) -> None:
        matchers = [constraint.matcher for constraint in constraints]
        # A tokenizer may have more tokens than the model, which are cut off again below.
        is_wider = self._grammar_words > bits.shape[1]
        masks = np.empty((len(bits), self._grammar_words), np.int32) if is_wider else bits
        work = [(matcher, row) for row, matcher in enumerate(matchers) if matcher]
        if len(work) < len(matchers):
            masks[[row for row, matcher in enumerate(matchers) if matcher is None]] = -1
        for row in self._filler.fill(work, masks) if work else ():
            constraints[row].error = "The grammar is too slow to follow: make it unambiguous."
        if is_wider:
            bits[:] = masks[:, : bits.shape[1]]

    @cached_property
    def _filler(self) -> "MaskFiller":
        from octavo.constraints.mask_filler import MaskFiller

        return MaskFiller()
