"""What completions and chat answers have in common: the envelope, usage and the stream."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from octavo.dispatch.generation import Generation
from octavo.frontend.output.delta import Delta
from octavo_server.api.delta_log import ChoiceLog, DeltaLog
from octavo_server.api.lazy_json import LazyList, json_pieces
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.openai.fields import ChoiceFields, StreamOptions
from octavo_server.api.reply import Writer
from octavo_server.api.schema import ResponseModel
from octavo_server.api.sending import Json, data_event, encode_json
from octavo_server.errors import ApiError

_DONE = b"data: [DONE]\n\n"


def token_ids(deltas: Iterable[Delta]) -> list[int]:
    return [delta.token for delta in deltas if delta.token is not None]


class ChoicesWriter(Writer):
    """A stream has an event for each token, and none before the first: load testers time each."""

    whole_model: type[ResponseModel]

    def __init__(
        self, generation: Generation, body: ChoiceFields, answer_id: str, kind: str
    ) -> None:
        super().__init__(generation)
        self.repeats_prompt = body.repeats_prompt
        self._head = {
            "id": answer_id,
            "object": kind,
            "created": int(time.time()),
            "model": generation.model_name,
        }
        # Every event starts with these fields, so they are encoded once, without the last brace.
        self._event_opening = b"data: %b," % encode_json(self._head)[:-1]
        options = body.stream_options or StreamOptions()
        self._wants_usage = options.include_usage
        self._wants_running_usage = options.include_usage and options.continuous_usage_stats
        self._num_tokens_written = 0

    @abstractmethod
    def for_delta(self, delta: Delta) -> Json:
        """The choice in a stream's event."""

    @abstractmethod
    def for_deltas(self, deltas: ChoiceLog) -> ResponseModel:
        """A whole choice."""

    def about_prompt(self, first: Delta) -> Json:
        """More fields for the envelope around a choice's first delta."""
        return {}

    def write_whole(self, deltas: DeltaLog) -> ResponseModel:
        fields = {
            "choices": LazyList(lambda: map(self.for_deltas, deltas.choices), batch_size=1),
            "usage": self._usage(self.generation.num_output_tokens),
        }
        return self.whole_model(
            **self._head, **fields, **self.about_prompt(deltas.choices[0].first)
        )

    def write_events(self, deltas: list[Delta]) -> Iterator[bytes]:
        for delta in deltas:
            chunk: Json = {"choices": (self.for_delta(delta),)}
            if delta.start:
                chunk |= self.about_prompt(delta)
            if self._wants_running_usage:
                self._num_tokens_written += delta.token is not None
                chunk["usage"] = self._usage(self._num_tokens_written)
            if delta.start and self.repeats_prompt:
                yield self._event_opening
                yield from json_pieces(chunk, skip=1)
                yield b"\n\n"
            else:
                yield b"%b%b\n\n" % (self._event_opening, encode_json(chunk)[1:])

    def write_ending(self, error: ApiError | None) -> Iterator[bytes]:
        if error:
            yield data_event(ErrorResponse.of(error))
        elif self._wants_usage:
            usage = self._usage(self.generation.num_output_tokens)
            yield data_event({**self._head, "choices": (), "usage": usage})
        yield _DONE

    def _usage(self, num_output_tokens: int) -> Json:
        num_prompt_tokens = self.generation.num_prompt_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.generation.num_cached_tokens},
        }
