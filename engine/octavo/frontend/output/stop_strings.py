"""The texts at which an answer ends."""

from bisect import bisect_left
from collections.abc import Sequence

from octavo.sampling_params import SamplingParams


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else list(params.stop or ())


class StopStrings:
    """Finds the first stop string in a text that arrives in pieces.

    Only text that could still become a stop string is held back.
    """

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._keep_match = keep_match
        self._first_chars = frozenset(stop[0] for stop in stops)
        self.held = ""
        self.match: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to show. Once `match` is set, it was the last."""
        if not self.held and self._first_chars.isdisjoint(piece):
            return piece
        text, num_seen = self.held + piece, len(self.held)
        if may_stop:
            # The one that ends first wins, so the result does not depend on the pieces.
            for end in range(num_seen + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    matches = (stop for stop in self._stops if text.endswith(stop, 0, end))
                    self.match, self.held = max(matches, key=len), ""
                    return text[: end if self._keep_match else end - len(self.match)]
        cut = next((at for at in range(len(text)) if self._opens_stop(text, at)), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _opens_stop(self, text: str, at: int) -> bool:
        if text[at] not in self._first_chars:
            return False
        rest = text[at:]
        # If any stop string starts with it, then so does the next one in sorted order.
        place = bisect_left(self._stops, rest)
        return place < len(self._stops) and self._stops[place].startswith(rest)
