"""`Placement` as one of Ray's request routers. It runs in the ingress's process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from octavo.dispatch.placement import Placement


@dataclass(frozen=True)
class Query:
    """What the router is told of a request."""

    prefix_keys: list[bytes]
    load_of: Callable[[ReplicaID], int]
    lost: set[ReplicaID] = field(default_factory=set)  # Serve lists a dead replica for a while


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._placement: Placement[ReplicaID] = Placement()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        query: Query = pending_request.args[0]
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {id_: query.load_of(id_) for id_ in replicas}
        ranked = self._placement.rank(query.prefix_keys, loads)
        for id_ in sorted(ranked, key=query.lost.__contains__):
            if loads[id_] < replicas[id_].max_ongoing_requests:
                self._placement.record(query.prefix_keys, id_)
                return [[replicas[id_]]]
        pending_request.routing_context.should_backoff = True  # or Ray spins while all are full
        return []
