"""vLLM's routes for loading and unloading LoRA adapters. They exist only if asked for."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from octavo_server.api.bodies import BodyRoute
from octavo_server.api.description import failing
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.schema import RequestModel
from octavo_server.api.sending import service_of

router = APIRouter(
    route_class=BodyRoute,
    default_response_class=Response,  # FastAPI would describe the errors as plain text too.
    responses=failing(ErrorResponse)
    | {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)


class UnloadAdapterRequest(RequestModel):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(request: Request, body: LoadAdapterRequest) -> Response:
    """Reads an adapter from a folder on the server, or from the hub."""
    service = service_of(request)
    threads = service.llm.threads
    await service.models.load(body.lora_name, body.lora_path, body.load_inplace, threads)
    return PlainTextResponse(f"The adapter {body.lora_name!r} is loaded.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request, body: UnloadAdapterRequest) -> Response:
    service_of(request).models.unload(body.lora_name)
    return PlainTextResponse(f"The adapter {body.lora_name!r} is unloaded.")
