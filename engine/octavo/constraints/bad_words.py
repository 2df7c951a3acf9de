"""Token sequences that the output must not contain."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


class BadWords:
    """A trie of the words' beginnings, read backwards. Any number of sequences may share it."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._children: dict[int, int] = {}  # by `_edge`, since a dict for each node is large
        self._endings: dict[int, list[int]] = defaultdict(list)
        for *beginning, last in words:
            node = 0
            for token in reversed(beginning):
                node = self._children.setdefault(_edge(node, token), len(self._children) + 1)
            self._endings[node].append(last)

    def banned_after(self, output: Sequence[int]) -> list[int]:
        """The tokens that would complete a word of two tokens or more."""
        banned: list[int] = []
        node = 0
        for token in reversed(output):
            if not (node := self._children.get(_edge(node, token), 0)):
                break
            banned += self._endings.get(node, ())
        return banned


def _edge(node: int, token: int) -> int:
    return node << 32 | token
