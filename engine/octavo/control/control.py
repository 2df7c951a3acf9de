"""Carries out a call on rank 0, and has the other ranks repeat their part of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from octavo.control.calls import (
    Call,
    Derive,
    Freeze,
    Outcome,
    RankCall,
    ResetPrefixCache,
    WakeUp,
)
from octavo.errors import InvalidRequest

if TYPE_CHECKING:
    from octavo.control.residence import Residence


class Control:
    """No step may be in flight during a call."""

    def __init__(
        self,
        residence: Residence,
        reset_prefix_cache: Callable[[bool], bool],
        on_all_ranks: Callable[[RankCall], None] | None = None,
    ) -> None:
        self._residence, self._reset_prefix_cache = residence, reset_prefix_cache
        self._apply = on_all_ranks or residence.apply
        self._is_frozen = False
        self.may_step = True

    def call(self, call: Call) -> Outcome:
        succeeded, error = True, None
        try:
            if isinstance(call, Freeze):
                self._is_frozen = call.is_frozen
            elif isinstance(call, ResetPrefixCache):
                succeeded = self._reset_prefix_cache(call.preempts)
            else:
                if not isinstance(call, WakeUp):  # Running requests will be computed anew.
                    self._reset_prefix_cache(True)
                self._apply(call)
        except InvalidRequest as refusal:
            succeeded, error = False, str(refusal)
        obstacle = self._residence.obstacle
        self.may_step = not (self._is_frozen or obstacle)
        return Outcome(succeeded, error, self._residence.level, obstacle)

    def prepare(self) -> None:
        """Call this before a step."""
        if self._residence.has_changed:
            self._apply(Derive())
