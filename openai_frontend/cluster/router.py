"""Affinity with bounded load, behind Ray Serve's request-router interface."""

from __future__ import annotations

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from openai_frontend.cluster.affinity import ranked, within_bound
from openai_frontend.cluster.wire import Call


class AffinityRouter(RequestRouter):  # type: ignore[misc, unused-ignore]
    queue_len_response_deadline_s = 1.0  # With Ray's 0.1, a busy moment would cost a conversation its cache.

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray tries each rank in turn, and takes the least loaded of a rank."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray would ask again without a pause
        call = pending_request.args[0] if pending_request.args else None
        avoid = call.avoid if isinstance(call, Call) else frozenset()
        usable = [r for r in candidate_replicas if r.replica_id.unique_id not in avoid] or candidate_replicas
        if not isinstance(call, Call) or call.affinity is None:
            return [random.sample(usable, min(2, len(usable))), usable]

        replicas = {replica.replica_id.unique_id: replica for replica in usable}
        loads = {}
        for name in ranked(call.affinity, replicas):
            load = await self._load(replicas[name])
            if load is None:
                continue
            if load < replicas[name].replica_metadata["capacity"]:
                return [[replicas[name]], usable]
            loads[name] = load
        return [[replicas[within_bound(loads)]], usable] if loads else [usable]

    async def _load(self, replica: RunningReplica) -> int | None:
        """Its requests from every ingress, as last heard. None if it does not answer."""
        load: int | None = self.replica_queue_len_cache.get(replica.replica_id)
        if load is None:
            [(_, load)] = await self._probe_queue_lens([replica], 0)
        return load
