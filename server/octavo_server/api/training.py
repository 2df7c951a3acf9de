"""vLLM's routes for trainers. They exist only if asked for, since any of them stops all clients."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from octavo_server.api.bodies import BodyRoute
from octavo_server.api.description import failing
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.schema import RequestModel, ResponseModel
from octavo_server.api.sending import json_response, service_of

router = APIRouter(route_class=BodyRoute, responses=failing(ErrorResponse, 400, 401, 403, 503))

Mode = Literal["abort", "wait", "keep"]


class Success(ResponseModel):
    success: bool


class Sleeping(ResponseModel):
    is_sleeping: bool


class Paused(ResponseModel):
    is_paused: bool


class Status(ResponseModel):
    status: Literal["paused", "resumed"]


class RpcRequest(RequestModel):
    method: str
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    timeout: float | None = None


class RpcResults(ResponseModel):
    results: list[None]


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request, reset_running_requests: bool = False) -> Success:
    """Fails while requests run, unless they may be computed anew."""
    llm = service_of(request).llm
    return Success(success=await llm.reset_prefix_cache(reset_running_requests))


@router.post("/sleep", response_class=Response)
async def sleep(request: Request, level: int = 1, mode: Mode = "abort") -> Response:
    """Frees the GPU. Level 1 keeps the weights on the host, and level 2 drops them."""
    await service_of(request).llm.sleep(level, mode)
    return Response()


@router.post("/wake_up", response_class=Response)
async def wake_up(request: Request, tags: Annotated[list[str] | None, Query()] = None) -> Response:
    await service_of(request).llm.wake_up(tags)
    return Response()


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Sleeping:
    return Sleeping(is_sleeping=await service_of(request).llm.is_sleeping())


@router.post("/pause")
async def pause(
    request: Request,
    mode: Mode = "abort",
    wait_for_inflight_requests: bool = False,
    clear_cache: bool = True,
) -> Status:
    """New requests wait for `/resume`. `mode` says what becomes of the open ones."""
    await service_of(request).llm.pause_generation(
        mode=mode, wait_for_inflight_requests=wait_for_inflight_requests, clear_cache=clear_cache
    )
    return Status(status="paused")


@router.post("/resume")
async def resume(request: Request) -> Status:
    await service_of(request).llm.resume_generation()
    return Status(status="resumed")


@router.get("/is_paused")
async def is_paused(request: Request) -> Paused:
    return Paused(is_paused=await service_of(request).llm.is_paused())


@router.post("/collective_rpc", response_model=RpcResults)
async def collective_rpc(request: Request, body: RpcRequest) -> Response:
    """Only `reload_weights`, which reads the model's files again."""
    llm = service_of(request).llm
    results = await llm.collective_rpc(body.method, body.timeout, body.args, body.kwargs)
    return json_response(RpcResults(results=results))
