"""`/v1/responses`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from octavo_server.api.bodies import BodyRoute, in_thread, lane_of
from octavo_server.api.description import failing, streaming
from octavo_server.api.openai.answers import (
    ErrorResponse,
)
from octavo_server.api.openai.responses.answers import ResponseEvent, ResponseObject
from octavo_server.api.openai.responses.request import ResponsesRequest, to_job
from octavo_server.api.openai.responses.tools import Tools
from octavo_server.api.openai.responses.writer import ResponseWriter
from octavo_server.api.reply import Reply
from octavo_server.api.sending import answer_id

router = APIRouter(route_class=BodyRoute, responses=failing(ErrorResponse))


@router.post("/v1/responses", response_model=ResponseObject, responses=streaming(ResponseEvent))
async def create_response(request: Request, body: ResponsesRequest) -> Response:
    """Answers a text or a list of items. Nothing is stored."""
    response_id, tools = f"resp_{answer_id(request, body)}", Tools()
    writer = partial(ResponseWriter, response_id=response_id, body=body, tools=tools)
    # A long history takes a while to go through, and other streams must go on meanwhile.
    is_large = lane_of(request) == "large"
    job = await in_thread(request, to_job, body, tools) if is_large else to_job(body, tools)
    return Reply(job, writer, body.stream)
