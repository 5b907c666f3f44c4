"""What each step computes.

First come, first served. Every decoding sequence gets its token, and prompts share what is left of the
step's budget. When the cache is full the newest sequence gives up its blocks and returns to the head of the
queue, to be computed again. The oldest always fits, so every request ends.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from engine.local.blocks import Blocks
from engine.local.sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True)
class StepLimits:
    sequences: int
    tokens: int
    scored_tokens: int  # prompt positions that need logits, which are as wide as the vocabulary
    splits_prompts: bool = True  # if not, a prompt is computed whole even when it exceeds the limits


class Scheduler:
    def __init__(self, blocks: Blocks, limits: StepLimits) -> None:
        self.blocks = blocks
        self._limits = limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def plan(self) -> list[Chunk]:
        self._drop_aborted()
        self._make_room()
        chunks = []
        tokens, scored = self._limits.tokens, self._limits.scored_tokens
        for sequence in self._candidates():
            start, end = sequence.computed, len(sequence.tokens)
            if self._limits.splits_prompts:
                end = min(end, start + (min(tokens, scored) if sequence.scoring else tokens))
            wanted = end - start if sequence.scoring else int(end == len(sequence.tokens))
            chunks.append(Chunk(sequence, start, end, wanted))
            tokens -= end - start
            scored -= wanted if sequence.scoring else 0
            if tokens <= 0 or scored <= 0:
                break
        return chunks

    def computed(self, chunk: Chunk) -> None:
        chunk.sequence.computed = chunk.end
        self.blocks.offer(chunk.sequence)

    def remove(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        self.running.remove(sequence)

    def _drop_aborted(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.aborted]:
            self.remove(sequence)
        if any(sequence.aborted for sequence in self.waiting):
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.aborted)

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            if self.blocks.grow(self.running[index]):
                index += 1
            else:
                newest = self.running[-1]
                self.remove(newest)
                newest.prompt_logprobs = []
                self.waiting.appendleft(newest)

    def _candidates(self) -> Iterator[Sequence]:
        """Running sequences, then new ones, each admitted only when the step has room to start on it.

        Only the newest can be part-way through its prompt, so those that decode come first.
        """
        yield from self.running
        while self.waiting and len(self.running) < self._limits.sequences:
            sequence = self.waiting[0]
            # A block to spare for each running sequence, or the newcomer would soon be sent back.
            if not self.blocks.admit(sequence, spare=len(self.running)):
                return
            if not sequence.generated:
                sequence.cached_tokens = sequence.computed
            self.running.append(self.waiting.popleft())
            yield sequence
