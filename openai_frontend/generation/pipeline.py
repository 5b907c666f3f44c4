"""The one road: a job is checked against its model, prepared, and queued."""

from __future__ import annotations

import hashlib
from functools import partial

from engine.config import Task
from openai_frontend.errors import InvalidRequest, Unavailable
from openai_frontend.generation.constraints import callable_tools, is_constrained
from openai_frontend.generation.generation import Generation
from openai_frontend.generation.job import Job
from openai_frontend.generation.limits import check_limits
from openai_frontend.generation.pacing import Pacer
from openai_frontend.generation.plan import Plan, make_plan
from openai_frontend.generation.prompts import TokenizedPrompt, input_size, tokenize
from openai_frontend.generation.sampling import choose_sampling
from openai_frontend.generation.workers import INLINE_SIZE, Workers
from openai_frontend.models.conversation import Conversation
from openai_frontend.models.registry import Registry
from openai_frontend.models.served import GeneratingModel, ServedModel
from openai_frontend.operations.exchange import Exchange
from openai_frontend.operations.lifetime import Operations
from openai_frontend.operations.rates import OPEN_ENDED_TOKENS
from openai_frontend.settings import Settings

ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


def wrong_task(name: str, model: ServedModel) -> InvalidRequest:
    return InvalidRequest(f"The model `{name}` does not serve this route. Use {ROUTES[model.task]}.", "model")


class Pipeline:
    def __init__(self, settings: Settings, registry: Registry, operations: Operations) -> None:
        self.settings = settings
        self._registry = registry
        self._operations = operations
        self._pacer = Pacer()
        self.workers = Workers()
        self.draining = False

    async def acquire(self, name: str, exchange: Exchange) -> tuple[ServedModel, str | None]:
        """The named model and adapter, held against unloading until the exchange ends, if rates allow."""
        if self.draining:
            raise Unavailable(
                "The server is shutting down.", headers={"retry-after": "1", "connection": "close"}
            )
        model, adapter = self._registry.find(name, exchange.caller.models)
        model.users += 1
        exchange.cleanups.append(model.release)
        exchange.model, exchange.requested_model = model, name
        await self._operations.check_rates(exchange)
        return model, adapter

    async def reserve_tokens(self, exchange: Exchange, tokens: int) -> None:
        """Hold tokens against the caller's rate, or raise. Call it before joining the queue."""
        await self._operations.reserve_tokens(exchange, tokens)

    async def start(self, job: Job, exchange: Exchange) -> Generation:
        """Check and queue a job. Whatever is wrong with it is raised here, before the engine sees it."""
        exchange.operation = "chat" if isinstance(job.input, Conversation) else "text_completion"
        model, adapter = await self.acquire(job.model, exchange)
        if not isinstance(model, GeneratingModel):
            raise wrong_task(job.model, model)
        check_limits(job, self.settings)
        sampling = choose_sampling(job, model)
        tools = callable_tools(job)
        exchange.parameters = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_tokens,
        }
        if model.replies is None:
            model.admission.check_room(exchange.caller.id)
        size = input_size(job) + INLINE_SIZE * is_constrained(job, tools)
        plan = await self.workers.run(
            size, partial(make_plan, job, model, adapter, sampling, tools, _salt(job, exchange))
        )
        if exchange.caller.tokens_per_minute:
            await self.reserve_tokens(exchange, _expected_tokens(plan, sampling.max_tokens))
        observe_gap = self._operations.gap_observer(model)
        generation = Generation(plan, exchange, observe_gap, self._pacer, self.settings.max_backlog_tokens)
        generation.start(_cache_key(plan) if model.replies else None)
        return generation

    async def tokenize(self, job: Job, exchange: Exchange) -> tuple[ServedModel, list[TokenizedPrompt]]:
        """The prompts that `start` would make, even if they are somewhat too long for the model."""
        model, _ = await self.acquire(job.model, exchange)
        check_limits(job, self.settings)
        work = partial(tokenize, job, model, _salt(job, exchange))
        return model, await self.workers.run(input_size(job), work)


def _expected_tokens(plan: Plan, max_tokens: int) -> int:
    most = max_tokens if max_tokens < plan.model.context_length else OPEN_ENDED_TOKENS
    replies = sum(min(request.sampling.max_tokens, most) for request in plan.requests)
    return sum(len(prompt.ids) for prompt in plan.prompts) + replies


def _salt(job: Job, exchange: Exchange) -> str:
    if job.cache_salt is None:
        return exchange.caller.id
    return hashlib.sha256(f"{exchange.caller.id}\0{job.cache_salt}".encode()).hexdigest()


def _cache_key(plan: Plan) -> bytes | None:
    """All that a greedy job's updates depend on. Its requests hold the adapter and the caller's salt."""
    job, sampling = plan.job, plan.requests[0].sampling
    if sampling.temperature and sampling.top_p and sampling.top_k != 1:
        return None
    reading = (job.stop, job.include_stop, job.tool_choice, job.options.max_tokens == 0, job.n)
    parsing = (plan.tools, plan.parsed, plan.prompt_tail, sorted(plan.hidden_ids))
    return hashlib.sha256(repr((plan.requests[:: job.n], reading, parsing)).encode()).digest()
