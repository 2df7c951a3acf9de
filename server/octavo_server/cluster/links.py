"""An ingress's links to the replicas. Serve chooses a request's replica, and a link carries it.

Serve has no public way to choose without a call, nor to call a given replica. This file holds
every use of its private parts for that, and `serve_check.py` lists them.
"""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, ReplicaID
from starlette.types import Send

from octavo_server.cluster.link import HttpRequest, Link, Parts, ReplicaLost, Submission
from octavo_server.cluster.router import Query

_RETRY_S = 0.1


class Links:
    def __init__(self, replicas: DeploymentHandle) -> None:
        self._replicas: Any = replicas
        self._links: dict[ReplicaID, Link] = {}

    async def relay(self, request: HttpRequest, prefix_keys: list[bytes], send: Send) -> None:
        """Raises `ReplicaLost` unless the request can go to another replica."""
        query = Query(prefix_keys, self._load_of)
        while True:
            async with self._replicas.choose_replica(query, _reserve=False) as selection:
                replica_id = selection._replica.replica_id
            # Serve's autoscaler goes by this count, which its own calls would have kept.
            counts = self._replicas._router._asyncio_router._metrics_manager
            counts.inc_num_running_requests_for_replica(replica_id)
            try:
                return await self._link_to(replica_id, selection).relay(request, send)
            except ReplicaLost as lost:
                if not lost.can_retry:
                    raise
            finally:
                counts.dec_num_running_requests_for_replica(replica_id)
            query.lost.add(replica_id)
            await asyncio.sleep(_RETRY_S)

    def _load_of(self, replica_id: ReplicaID) -> int:
        link = self._links.get(replica_id)
        return link.num_open if link and not link.is_closed else 0

    def _link_to(self, replica_id: ReplicaID, selection: Any) -> Link:
        if replica_id not in self._links or self._links[replica_id].is_closed:
            self._links = {id_: link for id_, link in self._links.items() if not link.is_closed}
            link = Link(partial(_submit, selection), partial(_answers, selection))
            self._links[replica_id] = link
        return self._links[replica_id]


async def _submit(selection: Any, link: str, requests: Submission, delay_s: float) -> None:
    with _call(selection, "submit", link, requests, delay_s, is_streaming=False) as result:
        await result.get_async()


async def _answers(selection: Any, link: str) -> AsyncGenerator[Parts, None]:
    with _call(selection, "answers", link, is_streaming=True) as result:
        while parts := await anext(result, None):
            yield parts


@contextmanager
def _call(selection: Any, method: str, *arguments: Any, is_streaming: bool) -> Iterator[Any]:
    """Unlike a handle's call, this also reaches a replica that Serve is draining."""
    metadata = replace(
        selection._request_metadata,
        call_method=method,
        is_streaming=is_streaming,
        internal_request_id=uuid.uuid4().hex,
        _by_reference=True,  # Serve's gRPC would refuse a message of over 4 MB
    )
    request = PendingRequest(list(arguments), {}, metadata)
    result = selection._replica.try_send_request(request, with_rejection=False)
    try:
        yield result
    except RayActorError as error:
        raise ConnectionError from error
    except BaseException:
        result.cancel()
        raise
