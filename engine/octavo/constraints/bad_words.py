"""Token sequences that the output must not contain."""

from collections import defaultdict, deque


class BadWords:
    """Bans the token that would complete a word."""

    def __init__(self, words: list[list[int]]) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for *prefix, last in words:
            self._endings[tuple(prefix)].add(last)
        self._prefix_lengths = {len(prefix) for prefix in self._endings}
        self._recent: deque[int] = deque(maxlen=max(self._prefix_lengths, default=0))

    def advance(self, token: int) -> None:
        self._recent.append(token)

    def banned_tokens(self) -> list[int]:
        recent = tuple(self._recent)
        prefixes = (recent[len(recent) - n :] for n in self._prefix_lengths if n <= len(recent))
        return [token for prefix in prefixes for token in self._endings.get(prefix, ())]
