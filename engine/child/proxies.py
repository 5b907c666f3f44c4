"""The `Engine` and `Encoder` in the parent, which pass each call on to the real one in the child."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from engine.child.supervisor import Supervisor
from engine.config import EngineConfig
from engine.errors import EngineError
from engine.protocol import (
    Description,
    Encoder,
    EncoderDescription,
    EncoderInput,
    Engine,
    Report,
    Request,
    Step,
)
from engine.stream import Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from transformers import PreTrainedTokenizerBase


def load_engine_in_child(config: EngineConfig, tokenizer: PreTrainedTokenizerBase) -> Engine:
    """Blocks until the engine is ready, or raises `StartupError`."""
    return ChildEngine(Supervisor(config, pickle.dumps(tokenizer)))


def load_encoder_in_child(config: EngineConfig) -> Encoder:
    """Blocks until the encoder is ready, or raises `StartupError`."""
    return ChildEncoder(Supervisor(config, None))


class _Proxy:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def report(self) -> Report:
        return self._supervisor.report()

    async def close(self) -> None:
        await self._supervisor.close()


class ChildEngine(_Proxy):
    @property
    def description(self) -> Description:
        return cast(Description, self._supervisor.description)

    def generate(self, request: Request) -> Stream:
        def receive(output: Any) -> None:
            if isinstance(output, EngineError):
                stream.fail(output)
            else:
                stream.put(Step(*output))

        def abort() -> None:
            self._supervisor.abort(number)

        stream = Stream(abort)
        number = self._supervisor.submit(request, receive)
        return stream


class ChildEncoder(_Proxy):
    @property
    def description(self) -> EncoderDescription:
        return cast(EncoderDescription, self._supervisor.description)

    async def encode(self, inputs: Sequence[EncoderInput]) -> NDArray[np.float32]:
        answer: asyncio.Queue[NDArray[np.float32] | EngineError] = asyncio.Queue(1)
        number = self._supervisor.submit(list(inputs), answer.put_nowait)
        try:
            output = await answer.get()
        finally:
            self._supervisor.abort(number)  # does nothing if the job has finished
        if isinstance(output, EngineError):
            raise output
        return output
