"""Log probabilities in their three shapes: that of completions, that of chat, and vLLM's."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from octavo.dispatch.generation import Generation
from octavo.frontend.output.delta import Delta
from octavo.messages import TokenLogprobs
from octavo.outputs import Logprob, prompt_logprobs_by_id
from octavo_server.api.lazy_json import LazyList, list_of

Position = tuple[int, TokenLogprobs | None, int]  # a token, its distribution and its offset

_LOWEST = -9999.0  # JSON has no infinity


class LogprobWriter:
    def __init__(self, generation: Generation, as_ids: bool) -> None:
        self._tokenizer = generation.tokenizer
        self._as_ids = as_ids

    def for_completion(self, positions: Callable[[], Iterable[Position]]) -> dict[str, Any]:
        return {
            "tokens": list_of(lambda: (self._name(token) for token, _, _ in positions())),
            "token_logprobs": list_of(
                lambda: (found and max(found.logprob, _LOWEST) for _, found, _ in positions())
            ),
            "top_logprobs": list_of(
                lambda: (found and self._by_name(token, found) for token, found, _ in positions())
            ),
            "text_offset": list_of(lambda: (offset for _, _, offset in positions())),
        }

    def for_chat(self, deltas: Iterable[Delta]) -> dict[str, Any]:
        """`deltas` may be read again, each time that the result is written."""
        return {"content": list_of(lambda: self._entries(deltas))}

    def _entries(self, deltas: Iterable[Delta]) -> Iterator[dict[str, Any]]:
        for delta in deltas:
            if delta.token is not None and (found := delta.logprobs):
                alternatives = [self._entry(*other) for other in _top(found)]
                yield self._entry(delta.token, found.logprob) | {"top_logprobs": alternatives}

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


def prompt_logprobs(generation: Generation, index: int) -> list[Any] | LazyList:
    """vLLM's `prompt_logprobs`, for one choice."""
    prompt, found = generation.prompt_of(index), generation.prompt_logprobs_of(index)

    def positions() -> Iterator[dict[int, Logprob] | None]:
        for position in prompt_logprobs_by_id(prompt, found, generation.tokenizer):
            for entry in (position or {}).values():
                entry.logprob = max(entry.logprob, _LOWEST)
            yield position

    return list_of(positions)
