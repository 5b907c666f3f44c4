"""Affinity with bounded load, behind Ray Serve's request-router interface."""

from __future__ import annotations

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from openai_frontend.cluster.affinity import ranked, within_bound
from openai_frontend.cluster.wire import Call


class AffinityRouter(RequestRouter):  # type: ignore[misc, unused-ignore]
    # How long a replica has to report its load. With Ray's 0.1 s, a briefly busy replica would be passed
    # over, and its conversations would lose their KV cache.
    queue_len_response_deadline_s = 1.0

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Groups of replicas, best first. Ray tries each group in turn, and takes its least loaded member."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # Otherwise Ray retries without a pause.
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
        if not loads:
            return [usable]
        return [[replicas[within_bound(loads)]], usable]

    async def _load(self, replica: RunningReplica) -> int | None:
        """The replica's open requests from all ingresses, as last reported. None if it does not answer."""
        load: int | None = self.replica_queue_len_cache.get(replica.replica_id)
        if load is None:
            [(_, load)] = await self._probe_queue_lens([replica], 0)
        return load
