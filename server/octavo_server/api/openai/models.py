"""`/v1/models`."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from octavo_server.api.sending import json_response, service_of
from octavo_server.generation.model import ServedModel

_STARTED_AT = int(time.time())

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    model = service_of(request).model
    return json_response({"object": "list", "data": [_card(model, name) for name in model.names]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    model = service_of(request).model
    return json_response(_card(model, model.resolve_name(name)))


def _card(model: ServedModel, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "octavo",
        "root": model.root,
        "parent": None,
        "max_model_len": model.info.max_model_len,
    }
