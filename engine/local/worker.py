"""One step of the engine: schedule, run the model, sample. Whatever fails, fails for its own request only."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.local.sampler import Sampler, score
from engine.local.scheduler import Scheduler
from engine.local.sequence import Chunk, Runner, Sequence
from engine.protocol import Description, Step

log = logging.getLogger(__name__)

Outcome = tuple[Sequence, Step | EngineError]


class Worker:
    def __init__(self, description: Description, scheduler: Scheduler, runner: Runner) -> None:
        self.description = description
        self.scheduler = scheduler
        self.runner = runner

    def step(self) -> list[Outcome]:
        chunks = self.scheduler.plan()
        batches = [chunks] if chunks and self.runner.batched else [[chunk] for chunk in chunks]
        with torch.inference_mode():
            return [outcome for batch in batches for outcome in self._run(batch)]

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        try:
            logits = self.runner.run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                return [self._fail(chunks[0].sequence, error)]
            log.warning("A batch failed (%s); running its requests one by one", error)
        else:
            outcomes = map(self._advance, chunks, logits)
            return [outcome for outcome in outcomes if outcome]
        return [outcome for chunk in chunks for outcome in self._run([chunk])]

    def _advance(self, chunk: Chunk, logits: Iterable[Tensor]) -> Outcome | None:
        sequence = chunk.sequence
        self.scheduler.computed(chunk)
        try:
            last = _read_logits(chunk, logits)
            if last is None:
                return None
            step = _next_token(sequence, last)
        except Exception as error:
            return self._fail(sequence, error)
        if step.finish:
            self.scheduler.remove(sequence)
        return sequence, step

    def _fail(self, sequence: Sequence, error: Exception) -> Outcome:
        self.scheduler.remove(sequence)
        if isinstance(error, EngineError):
            return sequence, error.with_traceback(None)  # whose frames would keep the model alive
        log.error("A request failed in the embedded engine", exc_info=error)
        return sequence, EngineError(f"The engine failed on this request: {type(error).__name__}: {error}")


def _read_logits(chunk: Chunk, logits: Iterable[Tensor]) -> Tensor | None:
    """Score the prompt if asked. Returns the row to sample from, once the chunk reaches the last token."""
    sequence, last = chunk.sequence, None
    position = chunk.end - chunk.wanted
    for slab in logits:
        if targets := sequence.tokens[position + 1 : position + 1 + len(slab)]:
            alternatives = sequence.request.sampling.prompt_logprobs or 0
            sequence.prompt_logprobs += score(slab[: len(targets)], targets, alternatives)
        position += len(slab)
        if position == len(sequence.tokens):
            last = slab[-1]
    return last


def _next_token(sequence: Sequence, logits: Tensor) -> Step:
    sampling = sequence.request.sampling
    sampler = sequence.sampler = sequence.sampler or Sampler(sequence.request)
    token = sampler.sample(logits.numpy(), sequence.guide.allowed() if sequence.guide else None)
    step = Step([token])
    if sampling.logprobs is not None:
        step.logprobs = score(logits[None], [token], sampling.logprobs)
    if not sequence.generated:
        step.cached_tokens = sequence.cached_tokens
        if sequence.scoring:
            step.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
    sequence.tokens.append(token)
    if token in sampler.ending_ids:
        step.finish = "stop"
    elif sequence.generated >= sampling.max_tokens:
        step.finish = "length"
    elif sequence.guide:
        sequence.guide.advance(token)
    return step
