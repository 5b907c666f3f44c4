"""What the engine needs from each kind of Triton backend, and the reading of text, which three share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from os.path import commonprefix
from typing import TYPE_CHECKING, Protocol

from engine.errors import EngineError
from engine.protocol import Feature, FinishReason, Request, Sampling, Step
from engine.remote_triton.model import Outputs, RemoteModel, Values

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Reader(Protocol):
    """Turns one request's responses into steps."""

    def read(self, outputs: Outputs) -> Step: ...

    def end(self) -> Step:
        """The last step, when the server has closed the stream and no step had a finish reason."""


class Backend(ABC):
    kind: str  # as the log names it
    marks: frozenset[str]  # the inputs by which it is recognised
    outputs: tuple[str, ...]  # what it asks for, of which the first must exist
    text_level = True

    def __init__(self, model: RemoteModel, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self.model, self.tokenizer, self.vocab_size = model, tokenizer, vocab_size
        self.streams = model.decoupled

    @abstractmethod
    def features(self) -> frozenset[Feature]: ...

    @abstractmethod
    def values(self, request: Request) -> Values:
        """Inputs under every name that a version of the backend has used. The model takes those it knows."""

    @abstractmethod
    def reader(self, request: Request) -> Reader: ...

    def echoes(self) -> bool:
        """Whether the prompt cannot be kept out of the output."""
        return False

    def caveats(self) -> list[str]:
        """What the operator should know of this model, as the ends of sentences."""
        return [] if self.model.decoupled else ["is not decoupled, so each reply arrives in one piece"]

    def with_inputs(self, needs: Mapping[Feature, tuple[str, ...]]) -> frozenset[Feature]:
        """The features for which the model has one of the named inputs."""
        return frozenset(feature for feature, names in needs.items() if self.model.inputs.keys() & names)


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_p == 0


def filters(sampling: Sampling) -> tuple[float, int, float]:
    """Temperature, top-k and top-p for TensorRT-LLM, which is greedy when told none of them."""
    return (1.0, 1, 1.0) if is_greedy(sampling) else (sampling.temperature, sampling.top_k, sampling.top_p)


class TextReader:
    """Reads `text_output`, which holds what is new or, if `cumulative`, everything so far."""

    def __init__(self, backend: Backend, request: Request, *, cumulative: bool) -> None:
        self._backend = backend
        self._limit = request.sampling.max_tokens
        self._cumulative = cumulative
        self._sent = ""
        self._held = ""

    def read(self, outputs: Outputs) -> Step:
        text = b"".join(outputs.get("text_output", ())).decode(errors="replace")
        finish = _finish_reason(outputs)
        if not self._cumulative or "text_output" not in outputs:
            self._sent += text
            return Step([], finish, text=text)
        # Half a character shows as U+FFFD until its other tokens come.
        settled = text if finish else text.rstrip("\ufffd")
        shared = self._sent if settled.startswith(self._sent) else commonprefix([self._sent, settled])  # noqa: RUF071
        self._sent, self._held = settled, text[len(settled) :]
        return Step([], finish, text=settled[len(shared) :])

    def end(self) -> Step:
        if "finish_reason" in self._backend.outputs and "finish_reason" in self._backend.model.outputs:
            raise EngineError("The Triton server ended the reply without a finish reason.")
        return Step([], "length" if self.count_tokens() >= self._limit else "stop", text=self._held)

    def count_tokens(self) -> int:
        return len(self._backend.tokenizer.encode(self._sent + self._held, add_special_tokens=False))


def _finish_reason(outputs: Outputs) -> FinishReason | None:
    reason = b"".join(outputs.get("finish_reason", ())).decode(errors="replace")
    if reason in ("", "None"):  # the Python backends send str(None) until the end
        return None
    if reason not in ("stop", "length"):
        raise EngineError(f"The Triton server ended the reply early, with the reason {reason[:40]!r}.")
    return "stop" if reason == "stop" else "length"
