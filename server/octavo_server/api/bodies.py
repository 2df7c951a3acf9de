"""Request bodies: within what limits they are read, and on which thread."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from octavo.dispatch.threads import Lane
from octavo.frontend.chat import Conversation
from octavo.frontend.chat.rendering import has_images
from octavo_server.api.body_limits import IMAGE_SPANS, check_structure
from octavo_server.api.image_spans import ImageSpans
from octavo_server.api.invalid import explain_invalid
from octavo_server.api.schema import RequestModel
from octavo_server.api.sending import service_of
from octavo_server.api.unreadable import check_is_plain, explain_syntax
from octavo_server.errors import ApiError

_LARGE_BYTES = 256 * 2**10  # takes a tenth of a second to tokenize

_T = TypeVar("_T")


class BodyRoute(APIRoute):
    """For an endpoint that takes `request` and `body`, and returns a `Response`.

    FastAPI's own handler would parse any body on the event loop, insist on a content type, and
    spend a fifth of the cost of taking a request on looking for parameters to inject.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if (kind := self.endpoint.__annotations__.get("body")) is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await self.endpoint(request, await _read_body(request, kind))

        return handle


async def _read_body(request: Request, kind: type[RequestModel]) -> RequestModel:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
    except ClientDisconnect:
        raise ApiError(499, "The client closed the connection.") from None
    images: ImageSpans = request.scope[IMAGE_SPANS]
    request.state.is_large = len(content) > _LARGE_BYTES
    request.state.has_much_text = len(content) - images.num_bytes > _LARGE_BYTES
    if request.state.is_large:
        return await in_thread(request, _decode, content, images, request.headers, kind)
    return _decode(content, images, request.headers, kind)


def lane_of(request: Request) -> Lane:
    """For the slow work on a body that has been read."""
    return "large" if request.state.is_large else "ordinary"


def planning_lane(request: Request, source: object) -> Lane:
    """For making tokens of a job's source. Text does not wait for a slow host or a large photo."""
    if request.state.has_much_text or not service_of(request).frontend.takes_images:
        return lane_of(request)
    if isinstance(source, Conversation) and has_images(source):
        return "images"
    return lane_of(request)


async def in_thread(request: Request, work: Callable[..., _T], *arguments: Any) -> _T:
    return await service_of(request).llm.threads.run(lane_of(request), work, *arguments)


def _decode(
    content: bytearray, images: ImageSpans, headers: Headers, kind: type[RequestModel]
) -> RequestModel:
    without_images = images.cut_from(content)
    if content.startswith(codecs.BOM_UTF8):  # as in a file from Windows
        del content[: len(codecs.BOM_UTF8)]
    check_is_plain(content, headers)
    check_structure(without_images)
    try:
        body = msgspec.json.decode(content)  # pydantic's parser would take NaN for a number
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, explain_syntax(content, headers, error)) from None
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise explain_invalid(body, error) from None
