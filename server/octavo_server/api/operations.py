"""Routes for whoever runs the server."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from octavo_server.api.description import failing
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.schema import ResponseModel
from octavo_server.api.sending import service_of
from octavo_server.metrics import CONTENT_TYPE, render

router = APIRouter()


class Version(ResponseModel):
    version: str


@router.get("/health", response_class=Response, responses=failing(ErrorResponse, 503))
async def health(request: Request) -> Response:
    """200 while the server answers requests, and 503 if it is stuck, failed or shutting down."""
    await service_of(request).llm.check_health()
    return Response()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics, under vLLM's names."""
    return Response(render(service_of(request).metrics), media_type=CONTENT_TYPE)


@router.get("/version", responses=failing(ErrorResponse, 401, 403))
async def version(request: Request) -> Version:
    return Version(version=request.app.version)
