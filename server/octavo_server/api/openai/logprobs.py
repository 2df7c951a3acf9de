"""Log probabilities in their three shapes: that of completions, that of chat, and vLLM's."""

from collections.abc import Iterable, Sequence
from typing import Any

from octavo.messages import TokenLogprobs
from octavo.outputs import prompt_logprobs_by_id
from octavo_server.generation.choice import Delta
from octavo_server.generation.generation import Generation

Position = tuple[int, TokenLogprobs | None, int]  # a token, its distribution and its offset

_LOWEST = -9999.0  # JSON has no infinity


class LogprobWriter:
    def __init__(self, generation: Generation, as_ids: bool) -> None:
        self._tokenizer = generation.tokenizer
        self._as_ids = as_ids

    def for_completion(self, positions: Sequence[Position]) -> dict[str, Any]:
        return {
            "tokens": [self._name(token) for token, _, _ in positions],
            "token_logprobs": [found and max(found.logprob, _LOWEST) for _, found, _ in positions],
            "top_logprobs": [
                found and self._by_name(token, found) for token, found, _ in positions
            ],
            "text_offset": [offset for _, _, offset in positions],
        }

    def for_chat(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        return {
            "content": [
                self._entry(delta.token, found.logprob)
                | {"top_logprobs": [self._entry(*other) for other in _top(found)]}
                for delta in deltas
                if delta.token is not None and (found := delta.logprobs)
            ]
        }

    def _by_name(self, token: int, found: TokenLogprobs) -> dict[str, float]:
        """Where tokens have the same text, the likeliest of them stands for it."""
        named: dict[str, float] = {}
        for other, logprob in (*_top(found), (token, found.logprob)):
            named.setdefault(self._name(other), max(logprob, _LOWEST))
        return named

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        content = list(self._tokenizer.token_bytes(token)) if self._tokenizer else None
        return {"token": self._name(token), "logprob": max(logprob, _LOWEST), "bytes": content}

    def _name(self, token: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)


def _top(found: TokenLogprobs) -> Iterable[tuple[int, float]]:
    return zip(found.top_ids, found.top_logprobs, strict=True)


def prompt_logprobs(generation: Generation, index: int) -> list[Any]:
    """vLLM's `prompt_logprobs`, for one choice."""
    positions = prompt_logprobs_by_id(
        generation.prompt_of(index), generation.prompt_logprobs_of(index), generation.tokenizer
    )
    for entry in (entry for position in positions if position for entry in position.values()):
        entry.logprob = max(entry.logprob, _LOWEST)
    return positions
