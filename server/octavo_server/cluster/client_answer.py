"""Passes an answer on to its client, and ends it as well as it can if its replica is lost."""

from starlette.datastructures import Headers
from starlette.types import Message, Send

from octavo_server.api.anthropic.answers import MessagesError
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.sending import data_event
from octavo_server.errors import ApiError


class ClientAnswer:
    def __init__(self, send: Send, path: str) -> None:
        self._send, self._path = send, path
        self._content_type: str | None = None  # once the headers have been sent
        self._is_finished = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._content_type = Headers(raw=message["headers"]).get("content-type", "")
        else:
            self._is_finished = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: ApiError) -> None:
        """Raises `error` if nothing has been sent, and gives a stream a last event.

        A long JSON body has no place for an error. It stays unfinished, so that the proxy cuts the
        connection and the client does not take a part for the whole.
        """
        if self._content_type is None:
            raise error from None
        if self._content_type.startswith("text/event-stream") and not self._is_finished:
            await self._send({"type": "http.response.body", "body": _last_event(error, self._path)})


def _last_event(error: ApiError, path: str) -> bytes:
    if path == "/v1/messages":
        return b"event: error\n" + data_event(MessagesError.of(error))
    body = ErrorResponse.of(error).members()
    if path == "/v1/responses":
        problem = {"type": "error", "code": "server_error", "message": str(error), "param": None}
        return b"event: error\n" + data_event(problem | body)
    return data_event(body) + b"data: [DONE]\n\n"
