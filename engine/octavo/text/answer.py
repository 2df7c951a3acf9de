"""Follows one sequence's updates and decides where its text ends."""

from collections.abc import Sequence

from octavo.messages import EngineRequest, FinishReason, Update
from octavo.sampling_params import SamplingParams
from octavo.text.detokenizer import Detokenizer
from octavo.text.tokenizer import Tokenizer


def stop_strings(params: SamplingParams) -> list[str]:
    return [params.stop] if isinstance(params.stop, str) else list(params.stop or ())


class StopStrings:
    """Finds the first stop string in a text that arrives in pieces.

    Only text that could still become a stop string is held back.
    """

    def __init__(self, stops: Sequence[str], keep_match: bool) -> None:
        self._stops = stops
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
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, num_seen - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start, self.match = min(matches)
                self.held = ""
                return text[: end if self._keep_match else start]
        cut = next((at for at in range(len(text)) if self._opens_stop(text, at)), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _opens_stop(self, text: str, at: int) -> bool:
        if text[at] not in self._first_chars:
            return False
        rest = text[at:]
        return any(stop.startswith(rest) for stop in self._stops)


class Answer:
    """When `finish_reason` is set but the update's is not, the caller must abort the request."""

    def __init__(
        self,
        request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        kept_ids: frozenset[int] = frozenset(),  # special tokens that are never skipped
    ) -> None:
        self.num_tokens = 0
        self.num_chars = 0  # decoded so far, whether shown or held back
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._params = params
        self._stop_token_ids = request.stop_token_ids
        self._detokenizer: Detokenizer | None = None
        self._skipped_ids: frozenset[int] = frozenset()
        self._kept_ids = kept_ids
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, request.prompt)
            if params.skip_special_tokens:
                self._skipped_ids = tokenizer.special_ids
        stops = stop_strings(params)
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None

    def push(self, update: Update) -> str:
        """The text that this update adds to the answer."""
        token = update.token
        finish_reason = self.finish_reason = update.finish_reason
        if token is not None:
            self.num_tokens += 1
        # A grammar can end an answer on a token that belongs to the text.
        if finish_reason and token in self._stop_token_ids:
            if token in (self._params.stop_token_ids or ()):
                self.stop_reason = token
            if not self._params.include_stop_str_in_output:
                token = None
        if (detokenizer := self._detokenizer) is None:
            return ""

        is_skipped = token in self._skipped_ids and token not in self._kept_ids
        text = "" if token is None or is_skipped else detokenizer.push(token)
        if finish_reason:
            text += detokenizer.flush()
        self.num_chars += len(text)
        if (stops := self._stops) is None:
            return text

        text = stops.push(text, may_stop=self.num_tokens > self._params.min_tokens)
        if stops.match is not None:
            self.finish_reason, self.stop_reason = "stop", stops.match
        elif finish_reason:
            text += stops.held
        return text
