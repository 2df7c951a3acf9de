"""The cluster's one API. It guards a request, and passes it as it is to a replica's app."""

import asyncio
import contextlib
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from ray import serve
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from octavo_server.api.app import add_guards
from octavo_server.api.auth import TENANT
from octavo_server.api.root_path import route_path
from octavo_server.cluster.client_answer import ClientAnswer
from octavo_server.cluster.link import HttpRequest, ReplicaLost
from octavo_server.cluster.links import Links
from octavo_server.cluster.prefixes import prefix_keys
from octavo_server.cluster.ray_patches import keep_actor_on_loopback
from octavo_server.errors import ApiError
from octavo_server.metrics import CONTENT_TYPE, render_engines
from octavo_server.settings import Settings

_SCOPE_FIELDS = ("type", "method", "scheme", "path", "root_path", "query_string", TENANT)
_ASKING_TIMEOUT_S = 3
_SHUTTING_DOWN = "The server is shutting down."
_NO_REPLICA = "No replica is running: try again shortly."


@serve.ingress()
class Ingress:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        keep_actor_on_loopback()
        self._replicas = replicas
        self._links = Links(replicas)
        self._settings = settings
        self._num_open = 0
        self._is_draining = False

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.router.default = self._pass_on
        # The ingress does not know the model. A replica without images has a lower limit on bodies.
        add_guards(app, self._settings, takes_images=True)
        return app

    async def drain(self) -> None:
        """Refuses new requests, waits for the open ones, and fails those that take too long."""
        self._is_draining = True
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while self._num_open and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        with contextlib.suppress(TimeoutError):
            await self._ask_all("fail_all", _SHUTTING_DOWN)

    async def _health(self, _: Request) -> Response:
        if self._is_draining:
            raise ApiError(503, _SHUTTING_DOWN)
        # One silent replica must not take the others out of service. Ray will replace it.
        with contextlib.suppress(TimeoutError):
            stalls = await self._ask_all("describe_stall")
            if all(stalls):
                raise ApiError(503, stalls[0] if stalls else _NO_REPLICA)
        return Response()

    async def _metrics(self, _: Request) -> Response:
        try:
            by_rank = dict(await self._ask_all("metrics"))
        except TimeoutError:
            raise ApiError(503, "A replica does not answer.") from None
        return Response(render_engines(by_rank), media_type=CONTENT_TYPE)

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of the replicas that are alive. Raises `TimeoutError` if one is silent."""
        try:
            asking = self._replicas.broadcast(method, *arguments)
            answers = await asking.results_async(
                timeout_s=_ASKING_TIMEOUT_S, return_exceptions=True
            )
        except DeploymentUnavailableError:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        if self._is_draining:
            raise ApiError(503, _SHUTTING_DOWN)
        self._num_open += 1
        try:
            body = await Request(scope, receive).body()
            await self._relay(HttpRequest(_for_replica(scope), body), send)
        except ClientDisconnect:
            raise ApiError(499, "The client closed the connection.") from None
        finally:
            self._num_open -= 1

    async def _relay(self, request: HttpRequest, send: Send) -> None:
        """When the client leaves, Ray cancels this."""
        answer = ClientAnswer(send, route_path(request.scope))
        try:
            keys = prefix_keys(request.body, request.scope.get(TENANT, b""))
            await self._links.relay(request, keys, answer.send)
        except BackPressureError:
            raise ApiError(503, "The server's queue is full: try again shortly.") from None
        except DeploymentUnavailableError:
            raise ApiError(503, _NO_REPLICA) from None
        except ReplicaLost:
            await answer.fail(ApiError(503, "The replica that had this request has stopped."))


def _for_replica(scope: Scope) -> dict[str, Any]:
    """Without the headers that the ingress has dealt with: it checks origins and picks replicas."""
    handled = b"origin", b"x-data-parallel-rank"
    headers = [(name, value) for name, value in scope["headers"] if name not in handled]
    return {name: scope[name] for name in _SCOPE_FIELDS if name in scope} | {"headers": headers}
