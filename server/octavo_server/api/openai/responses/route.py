"""`/v1/responses`."""

from fastapi import APIRouter, Request, Response

from octavo_server.api.bodies import read_body, takes
from octavo_server.api.openai.responses.answer import ResponseWriter
from octavo_server.api.openai.responses.request import ResponsesRequest, to_job
from octavo_server.api.sending import answer_id, service_of

router = APIRouter()


@router.post("/v1/responses", openapi_extra=takes(ResponsesRequest))
async def create_response(request: Request) -> Response:
    """Answers a text or a list of items. Nothing is stored."""
    body = await read_body(request, ResponsesRequest)
    generation = await service_of(request).start(to_job(body))
    writer = ResponseWriter(generation, f"resp_{answer_id(request, body)}", body)
    return await writer.respond(request, body.stream)
