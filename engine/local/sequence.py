"""One request's progress, and the piece of it that a step computes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from engine.protocol import Request, TokenLogprobs

if TYPE_CHECKING:
    from torch import Tensor

    from engine.constraints.guide import Guide
    from engine.local.sampler import Sampler


class Sequence:
    """Once submitted it belongs to the engine's thread, except that the loop may set `aborted`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt_ids)  # the prompt, then the output
        self.aborted = False
        self.guide: Guide | None = None
        self.sampler: Sampler | None = None
        self.computed = 0  # leading tokens whose keys and values are held
        self.cached_tokens = 0
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of the leading full blocks that have been looked up or offered
        self.model_cache: Any = None  # on the plain path, in place of the blocks' contents
        self.prompt_logprobs: list[TokenLogprobs] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt_ids)

    @property
    def scoring(self) -> bool:
        """Whether it needs the logits at every position of its prompt."""
        return self.request.sampling.prompt_logprobs is not None and not self.generated


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` to `end` of a sequence, of which the last `wanted` need logits."""

    sequence: Sequence
    start: int
    end: int
    wanted: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Runner(Protocol):
    """The model's forward pass: token rows in, logits out."""

    @property
    def batched(self) -> bool:
        """Whether it computes all chunks at once, with their keys and values in shareable blocks."""

    @property
    def splits_prompts(self) -> bool:
        """Whether a prompt may be computed in several chunks."""

    def reserve(self, blocks: int) -> None:
        """Make room for this many blocks, in place of any earlier room."""

    def run(self, chunks: list[Chunk]) -> list[Iterable[Tensor]]:
        """For each chunk, its wanted rows of logits: float32 on the CPU, in slabs of bounded size."""
