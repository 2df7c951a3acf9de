"""Makes constraints, and computes a step's masks for all of them at once."""

from concurrent.futures import Future
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.constraints.bitmask import Mask, allows_any, num_words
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

    def masks(self, constraints: list[Constraint]) -> NDArray[np.int32]:
        """[constraints, ceil(vocab_size / 32)]; bit t % 32 of word t // 32 allows token t.

        No row is empty, not even that of a constraint whose `error` this call sets.
        """
        masks = self._grammar_masks(constraints)
        if num_spare_bits := -self._vocab_size % 32:
            masks[:, -1] &= 0xFFFFFFFF >> num_spare_bits
        ends = {each.end_tokens for each in constraints if each.is_plain}
        may_end = allows_any(masks, set(chain.from_iterable(ends)))
        for row, constraint in enumerate(constraints):
            if may_end[row] or not constraint.is_plain:
                constraint.narrow(mask := masks[row])
                if not mask.max():
                    constraint.leave_dead_end(mask)
        return masks.view(np.int32)

    def advance(self, drawn: list[tuple[Constraint, int]]) -> None:
        """Commits a token to each constraint, whether or not it was drawn under a mask."""
        work = {each: (matcher, token) for each, token in drawn if (matcher := each.take(token))}
        if work:
            self._filler.consume(list(work.values()))
            for constraint in work:
                constraint.note_grammar_state()

    def _grammar_masks(self, constraints: list[Constraint]) -> Mask:
        width = num_words(self._vocab_size)
        matchers = [constraint.matcher for constraint in constraints]
        # A tokenizer may have more tokens than the model, which are cut off again below.
        masks = np.empty((len(matchers), max(width, self._grammar_words)), np.int32)
        masks[[row for row, matcher in enumerate(matchers) if matcher is None]] = -1
        if work := [(matcher, row) for row, matcher in enumerate(matchers) if matcher]:
            for row in self._filler.fill(work, masks):
                constraints[row].error = "The grammar is too slow to follow: make it unambiguous."
        return np.ascontiguousarray(masks[:, :width]).view(np.uint32)

    @cached_property
    def _filler(self) -> "MaskFiller":
        from octavo.constraints.mask_filler import MaskFiller

        return MaskFiller()
