"""Follows one sequence's updates and decides where its text ends."""

from octavo.frontend.output.detokenizer import Detokenizer
from octavo.frontend.output.stop_strings import StopStrings, stop_strings
from octavo.frontend.tokenizer import Tokenizer
from octavo.messages import EngineRequest, FinishReason, Update
from octavo.sampling_params import SamplingParams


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

    @property
    def _wants_json(self) -> bool:
        wanted = self._params.structured_outputs
        return bool(wanted and wanted.is_json)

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
            is_whole = finish_reason == "stop" and self._params.include_stop_str_in_output
            # Half of a JSON value fits no schema, so it must not pass for a finished answer.
            self.finish_reason = "length" if self._wants_json and not is_whole else "stop"
            self.stop_reason = stops.match
        elif finish_reason:
            text += stops.held
        return text
