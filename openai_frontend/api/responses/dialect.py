"""A response, from its request to its reply and the store."""

from __future__ import annotations

from functools import partial

from openai_frontend.api.common.event_stream import EventStream
from openai_frontend.api.common.replies import Reply, count_logprobs, to_json
from openai_frontend.api.responses.inbound import Turn, refuse_unsupported, turn_of
from openai_frontend.api.responses.items import Item
from openai_frontend.api.responses.response_writer import ResponseWriter
from openai_frontend.api.responses.schema import ItemReference, ResponseRequest
from openai_frontend.api.responses.stored import StoredResponses
from openai_frontend.api.services import Services
from openai_frontend.generation.limits import check_limit
from openai_frontend.operations.exchange import Exchange


async def create_response(services: Services, exchange: Exchange, body: ResponseRequest) -> Reply:
    stored = StoredResponses(services, exchange)
    will_store = stored.will_store(body.store)
    turn = await _read_turn(services, exchange, body)
    generation = await services.pipeline.start(turn.job, exchange)
    writer = ResponseWriter(turn, generation, stored if will_store else None)
    if body.stream:
        return EventStream(generation, writer, services.settings)
    updates = await generation.all_updates()
    await services.workers.write(count_logprobs(updates), lambda: [writer.write(each) for each in updates])
    return to_json(await writer.finish())


async def count_input_tokens(services: Services, exchange: Exchange, body: ResponseRequest) -> Reply:
    turn = await _read_turn(services, exchange, body)
    _, [prompt] = await services.pipeline.tokenize(turn.job, exchange)
    return to_json({"object": "response.input_tokens", "input_tokens": len(prompt.ids)})


async def _read_turn(services: Services, exchange: Exchange, body: ResponseRequest) -> Turn:
    """The request, together with the stored items that it names."""
    refuse_unsupported(body)
    stored = StoredResponses(services, exchange)
    given = body.input if isinstance(body.input, list) else []
    references = [item.id for item in given if isinstance(item, ItemReference)]
    if body.previous_response_id or references:
        # Check the model and the caller's rates before the store does any work.
        await services.pipeline.acquire(body.model, exchange)

    past: list[Item] = []
    if body.previous_response_id:
        past = await stored.past(body.previous_response_id)
    check_limit(len(past) + len(given), services.settings.max_messages, "input", "items, with earlier turns")
    referenced: dict[str, Item] = {}
    if references:
        referenced = await stored.referenced(references)
    return await services.workers.parse(exchange.input_bytes, partial(turn_of, body, past, referenced))
