"""Follows a model through its think block, token by token."""

from collections import deque
from copy import copy
from enum import Enum, auto

from octavo.messages import TokenRules


class Phase(Enum):
    BEFORE = auto()  # the first token decides whether the model thinks
    THINKING = auto()
    GAP = auto()  # just after the end marker, where models put a blank line
    ANSWER = auto()


class Thinking:
    def __init__(self, rules: TokenRules) -> None:
        self._start = rules.think_start
        self._end = rules.think_end or []
        self._other_ends = rules.other_think_ends or []
        self._gap = rules.think_gap or []
        self._budget = rules.thinking_token_budget
        self._num_tokens = 0
        self._recent: deque[int] = deque(maxlen=len(self._end))
        if not self._end:
            self.phase = Phase.ANSWER
        else:
            self.phase = Phase.THINKING if self._start is None else Phase.BEFORE

    @property
    def may_be_cut_off(self) -> bool:
        return self._budget is not None and self.phase in (Phase.BEFORE, Phase.THINKING)

    @property
    def forced_token(self) -> int | None:
        """The end marker's next token, once the budget is spent."""
        if self._budget is None or self.phase is not Phase.THINKING:
            return None
        return self._end[self._num_end_tokens_seen()] if self._num_tokens >= self._budget else None

    @property
    def extra_tokens(self) -> list[int]:
        """What may come next besides the answer's first token."""
        if self.phase is Phase.BEFORE and self._start is not None:
            return [self._start]
        return self._gap if self.phase is Phase.GAP else []

    def fork(self) -> "Thinking":
        forked = copy(self)
        forked._recent = self._recent.copy()
        return forked

    def take(self, token: int) -> bool:
        """Moves past `token`. False if it belongs to the answer."""
        if self.phase is Phase.THINKING:
            self._num_tokens += 1
            self._recent.append(token)
            if list(self._recent) == self._end or token in self._other_ends:
                self.phase = Phase.GAP
            return True
        is_extra = token in self.extra_tokens
        self.phase = Phase.THINKING if is_extra and self.phase is Phase.BEFORE else Phase.ANSWER
        return is_extra

    def _num_end_tokens_seen(self) -> int:
        recent = list(self._recent)
        return next((n for n in range(len(recent), 0, -1) if recent[-n:] == self._end[:n]), 0)
