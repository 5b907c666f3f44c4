"""How requests share an encoder, over a model that returns each input's first id."""

import asyncio
import threading

import numpy as np
import pytest

from engine.encoder.batching import BatchingEncoder
from engine.errors import EngineError, EngineUnavailable
from engine.protocol import EncoderDescription, EncoderInput, Report


class Model:
    def __init__(self, max_tokens=40, max_rows=100):
        self.batches, self.may_run = [], threading.Event()
        self.encoder = BatchingEncoder(self.run, EncoderDescription(64, 1000, 1), max_tokens, max_rows)

    def run(self, inputs):
        self.batches.append([item.token_ids for item in inputs])
        assert self.may_run.wait(30), "the model ran on the event loop"
        if any(item.token_ids[0] < 0 for item in inputs):
            raise IndexError("index out of range")
        return np.array([item.token_ids[:1] for item in inputs], np.float32)

    def start(self, ids, length=10):
        return asyncio.create_task(self.encoder.encode([EncoderInput([n] * length) for n in ids]))

    async def until_running(self):
        while not self.batches:  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def test_rows_keep_their_order_and_batches_keep_the_budget():
    model, lengths = Model(max_rows=5), [3, 64, 1, 9, 10, 2, 2, 20, 1, 1, 2, 2, 19]
    model.may_run.set()
    rows = await model.encoder.encode([EncoderInput([n] * length) for n, length in enumerate(lengths)])
    assert rows[:, 0].tolist() == list(range(len(lengths)))
    shapes = [[len(ids) for ids in batch] for batch in model.batches]
    assert shapes == [[64], [20, 19], [10, 9], [3, 2, 2, 2, 2], [1, 1, 1]]
    assert (await model.encoder.encode([])).shape == (0, 1)


@pytest.mark.parametrize("length", [2, 10, 30])
async def test_a_small_request_waits_only_for_the_running_batch(length):
    model = Model()
    huge = model.start(range(200))
    await model.until_running()
    small = model.start([999], length)
    await asyncio.sleep(0)
    assert model.encoder.report() == Report(running=1, waiting=1)
    model.may_run.set()
    assert (await small).tolist() == [[999]] and [999] * length in model.batches[1]
    assert (await huge)[:, 0].tolist() == list(range(200))
    assert model.encoder.report() == Report()


async def test_requests_share_a_batch_and_a_failure_stays_with_its_own():
    model = Model()
    model.may_run.set()
    first, bad, last = await asyncio.gather(*(model.start([n]) for n in (1, -1, 3)), return_exceptions=True)
    assert len(model.batches[0]) == 3
    assert (first.tolist(), type(bad), last.tolist()) == ([[1]], EngineError, [[3]])


async def test_cancelling_drops_what_has_not_run():
    model = Model()
    huge = model.start(range(200))
    await model.until_running()
    huge.cancel()
    model.may_run.set()
    await model.start([999])
    assert model.batches[1:] == [[[999] * 10]] and model.encoder.report() == Report()


async def test_close_fails_waiting_and_later_requests():
    model = Model()
    waiting = model.start(range(200))
    await model.until_running()
    closing = asyncio.create_task(model.encoder.close())
    with pytest.raises(EngineUnavailable):
        await waiting
    model.may_run.set()
    await closing
    await model.encoder.close()
    with pytest.raises(EngineUnavailable):
        await model.start([1])
    assert len(model.batches) == 1 and not model.encoder.report().alive
