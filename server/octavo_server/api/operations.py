"""Routes for whoever runs the server."""

from fastapi import APIRouter, Request, Response

from octavo_server.api.sending import json_response, service_of
from octavo_server.errors import ApiError
from octavo_server.metrics import CONTENT_TYPE

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while the server answers requests, and 503 if it is stuck, failed or shutting down."""
    if reason := service_of(request).unavailable or request.app.state.engine_stall():
        raise ApiError(503, reason)
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus metrics, under vLLM's names."""
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE)


@router.get("/version")
async def version(request: Request) -> Response:
    return json_response({"version": request.app.version})
