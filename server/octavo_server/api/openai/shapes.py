"""What completions and chat answers have in common: the envelope, usage, errors and the stream."""

import time
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import Request, Response

from octavo_server.api.openai.fields import ChoiceFields, StreamOptions
from octavo_server.api.sending import EventStream, Json, answer_id, data_event
from octavo_server.errors import ApiError
from octavo_server.generation.choice import Delta
from octavo_server.generation.generation import Generation

_DONE = b"data: [DONE]\n\n"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error"}


def error_body(error: ApiError) -> Json:
    default = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, default)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    }


def envelope(
    request: Request, body: ChoiceFields, generation: Generation, id_prefix: str, kind: str
) -> Json:
    return {
        "id": f"{id_prefix}-{answer_id(request, body)}",
        "object": kind,
        "created": int(time.time()),
        "model": generation.model_name,
    }


def usage(generation: Generation, num_output_tokens: int | None = None) -> Json:
    if num_output_tokens is None:
        num_output_tokens = generation.num_output_tokens
    num_prompt_tokens = generation.num_prompt_tokens
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_output_tokens,
        "total_tokens": num_prompt_tokens + num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
    }


def token_ids(deltas: Sequence[Delta]) -> list[int]:
    return [delta.token for delta in deltas if delta.token is not None]


def stream(
    generation: Generation,
    head: Json,
    options: StreamOptions | None,
    to_choice: Callable[[Delta], Json],
    first_extras: Callable[[Delta], Json] | None = None,
) -> Response:
    """One event for each token, and none before the first: load testers time every event.

    `first_extras` gives more fields for the envelope of a choice's first event.
    """
    wants_usage = bool(options and options.include_usage)
    wants_running_usage = bool(wants_usage and options and options.continuous_usage_stats)

    async def events() -> AsyncIterator[bytes]:
        num_sent = 0
        async for deltas in generation:
            ready = []
            for delta in deltas:
                chunk = {**head, "choices": (to_choice(delta),)}
                if delta.start and first_extras:
                    chunk |= first_extras(delta)
                if wants_running_usage:
                    num_sent += delta.token is not None
                    chunk["usage"] = usage(generation, num_sent)
                ready.append(data_event(chunk))
            yield b"".join(ready)
        total = {**head, "choices": (), "usage": usage(generation)}
        yield data_event(total) + _DONE if wants_usage else _DONE

    return EventStream(generation, events(), lambda error: data_event(error_body(error)) + _DONE)
