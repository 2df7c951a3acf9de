"""`Placement` as one of Ray's request routers. It runs in the ingress's process."""

import asyncio
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from octavo.dispatch.placement import Placement

_ACCEPTANCE_S = 1  # a request that no replica has accepted by then was probably cancelled


class PrefixRouter(RequestRouter):
    """A call's first argument has its `prefix_keys`."""

    def initialize_state(self, **_: Any) -> None:
        self._placement: Placement[ReplicaID] = Placement()
        # Ray counts a request once it is sent, so all of a burst would see the same loads.
        self._unaccepted: dict[str, ReplicaID] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        request_id = pending_request.metadata.internal_request_id
        keys = pending_request.args[0].prefix_keys
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        self._unaccepted.pop(request_id, None)
        coming = Counter(self._unaccepted.values())
        loads = {
            id_: (self.replica_queue_len_cache.get(id_) or 0) + coming[id_] for id_ in replicas
        }
        ranked = self._placement.rank(keys, loads)

        self._placement.record(keys, ranked[0])
        self._unaccepted[request_id] = ranked[0]
        asyncio.get_running_loop().call_later(_ACCEPTANCE_S, self._unaccepted.pop, request_id, None)
        pending_request.routing_context.should_backoff = True  # or Ray spins while all are full
        return [[replicas[id_]] for id_ in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        if self._unaccepted.pop(pending_request.metadata.internal_request_id, None) != replica_id:
            self._placement.record(pending_request.args[0].prefix_keys, replica_id)
