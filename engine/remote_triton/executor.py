"""TensorRT-LLM's inflight batcher: the token-level model, and the ensemble and BLS models in front of it.

None of them gives a finish reason, and the executor leaves `end_id` out of its output, though it keeps stop
words. So output that ends short of the limit has ended on `end_id`.
"""

from __future__ import annotations

import secrets
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import EngineError
from engine.protocol import Feature, Request, Sampling, Step
from engine.remote_triton.backend import Backend, Reader, TextReader, filters
from engine.remote_triton.model import Outputs, RemoteModel, Values

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_END_ID = -1
GUIDE_TYPES = MappingProxyType({"json_schema": "json_schema", "regex": "regex", "grammar": "ebnf_grammar"})


def _end_id(sampling: Sampling) -> int:
    return NO_END_ID if sampling.ignore_eos or not sampling.eos_token_ids else sampling.eos_token_ids[0]


def _stop_ids(sampling: Sampling) -> list[int]:
    """The other ending ids. The executor would stop on them before `min_tokens`, so then it is not told."""
    return [] if sampling.min_tokens else sorted(sampling.ending_ids - {_end_id(sampling)})


class Executor(Backend):
    def features(self) -> frozenset[Feature]:
        needs: dict[Feature, tuple[str, ...]] = {
            "top_k": ("top_k", "runtime_top_k"),
            "top_p": ("top_p", "runtime_top_p"),
            "seed": ("seed", "random_seed"),
            "min_tokens": ("min_tokens", "min_length"),
            "presence_penalty": ("presence_penalty",),
            "frequency_penalty": ("frequency_penalty",),
            "repetition_penalty": ("repetition_penalty",),
            "ignore_eos": ("end_id",),
        }
        if self.model.parameters.get("guided_decoding_backend", "").lower() == "xgrammar":
            guide = ("guided_decoding_guide",)
            needs |= {"json_schema": guide, "regex": guide, "grammar": guide}
        return self.with_inputs(needs)

    def values(self, request: Request) -> Values:
        sampling, constraint = request.sampling, request.constraint
        temperature, top_k, top_p = filters(sampling)
        # Left to itself, the executor gives every request the same seed.
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        return {
            "temperature": temperature,
            **dict.fromkeys(("top_k", "runtime_top_k"), top_k),
            **dict.fromkeys(("top_p", "runtime_top_p"), top_p),
            **dict.fromkeys(("seed", "random_seed"), seed),
            **dict.fromkeys(("min_tokens", "min_length"), sampling.min_tokens or None),
            **dict.fromkeys(("stream", "streaming"), self.streams),
            "presence_penalty": sampling.presence_penalty or None,
            "frequency_penalty": sampling.frequency_penalty or None,
            "repetition_penalty": None if sampling.repetition_penalty == 1 else sampling.repetition_penalty,
            "end_id": _end_id(sampling),
            "exclude_input_in_output": True,
            "guided_decoding_guide_type": constraint and GUIDE_TYPES[constraint.kind],
            "guided_decoding_guide": constraint and constraint.source,
        }

    def echoes(self) -> bool:
        setting = "exclude_input_in_output"
        return not (self.streams or setting in self.model.inputs or self.model.flag(setting, False))


class TokenModel(Executor):
    kind = "TensorRT-LLM's token-level model"
    marks = frozenset({"input_ids", "request_output_len", "end_id"})
    outputs = ("output_ids", "sequence_length")
    text_level = False

    def features(self) -> frozenset[Feature]:
        # Stop ids are also matched here, so they hold even where the model has no `stop_words_list`.
        needs: dict[Feature, tuple[str, ...]] = {
            "stop_token_ids": ("input_ids",),
            "logit_bias": ("embedding_bias",),
        }
        return super().features() | self.with_inputs(needs)

    def values(self, request: Request) -> Values:
        sampling = request.sampling
        values = super().values(request) | {
            "input_ids": np.array(request.prompt_ids),
            "input_lengths": len(request.prompt_ids),
            "request_output_len": sampling.max_tokens,
        }
        if stops := _stop_ids(sampling):  # a row of words, and a row of where each ends
            values["stop_words_list"] = np.array([stops, range(1, len(stops) + 1)])
        if sampling.logit_bias:
            values["embedding_bias"] = bias = np.zeros(self.vocab_size, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        return values

    def reader(self, request: Request) -> Reader:
        return TokenReader(request.sampling, self.vocab_size)


class TokenReader:
    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        self._sampling, self._vocab_size = sampling, vocab_size
        self._ending_ids = sampling.ending_ids
        self._count = 0

    def read(self, outputs: Outputs) -> Step:
        ids = outputs.get("output_ids", [])
        step = Step([])
        for token in ids[: min(outputs.get("sequence_length") or [len(ids)])]:  # the rest is padding
            if not 0 <= token < self._vocab_size:
                raise EngineError(
                    f"The Triton model gave the token id {token}, so the tokenizer is not its own."
                )
            step.token_ids.append(token)
            self._count += 1
            if token in self._ending_ids and self._count > self._sampling.min_tokens:
                step.finish = "stop"
                break
            if self._count == self._sampling.max_tokens:
                step.finish = "length"
                break
        return step

    def end(self) -> Step:
        end_id = _end_id(self._sampling)
        return Step([], "length") if end_id == NO_END_ID else Step([end_id], "stop")


class Pipeline(Executor):
    kind = "TensorRT-LLM's ensemble or BLS model"
    marks = frozenset({"text_input", "max_tokens"})
    outputs = ("text_output", "num_output_tokens")

    def __init__(self, model: RemoteModel, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        super().__init__(model, tokenizer, vocab_size)
        self._accumulates = model.flag("accumulate_tokens", False)
        # Otherwise it decodes each token alone, which under SentencePiece loses every word's leading space.
        ids = tokenizer.encode("one two", add_special_tokens=False)
        keeps_spaces = " " in "".join(str(tokenizer.decode([token])) for token in ids).strip()
        self.streams = model.decoupled and (self._accumulates or keeps_spaces)

    def values(self, request: Request) -> Values:
        return super().values(request) | {
            "text_input": self._prompt(request),
            "max_tokens": request.sampling.max_tokens,
            "stop_words": self._stop_words(request.sampling) or None,
            "return_num_output_tokens": True,
        }

    def reader(self, request: Request) -> Reader:
        return PipelineReader(self, request, self._stop_words(request.sampling), cumulative=self._accumulates)

    def caveats(self) -> list[str]:
        found = super().caveats()
        if self.model.flag("skip_special_tokens", True):
            found.append(
                "drops special tokens, so tool calls or reasoning that they mark cannot be parsed; "
                "set skip_special_tokens to false in the postprocessing model"
            )
        if self.model.decoupled and not self._accumulates:
            harm = (
                "garbles characters that span tokens"
                if self.streams
                else "loses spaces, so it is not streamed"
            )
            found.append(
                f"decodes each streamed token alone, which {harm}; "
                "use the token-level model, or the BLS model with accumulate_tokens"
            )
        return found

    def _prompt(self, request: Request) -> str:
        """The caller leaves the first token to the server's tokenizer, which may be set not to add it."""
        text, start = request.prompt_text or "", str(self.tokenizer.bos_token or "")
        if (
            self.model.flag("add_special_tokens", True)
            or request.prompt_ids[0] != self.tokenizer.bos_token_id
        ):
            return text
        return text if text.startswith(start) else start + text

    def _stop_words(self, sampling: Sampling) -> list[str]:
        return [word for token in _stop_ids(sampling) if (word := str(self.tokenizer.decode([token])))]


class PipelineReader(TextReader):
    def __init__(
        self, backend: Backend, request: Request, stop_words: list[str], *, cumulative: bool
    ) -> None:
        super().__init__(backend, request, cumulative=cumulative)
        self._stop_words = stop_words
        self._told = 0  # tokens, where the server counts them
        self._responses = 0
        self._last_was_empty = False

    def read(self, outputs: Outputs) -> Step:
        held = self._held
        step = super().read(outputs)
        self._told += sum(outputs.get("num_output_tokens", ()))
        if "text_output" in outputs:
            self._responses += 1
            self._last_was_empty = not step.text and self._held == held
        for word in self._stop_words:
            if step.text.endswith(word):
                return Step([], "stop", text=step.text.removesuffix(word))
        return step

    def count_tokens(self) -> int:
        if self._told:
            return self._told
        # A response holds one token, or several under speculative decoding; the one for `end_id` holds none.
        streamed = self._responses - self._last_was_empty if self._backend.streams else 0
        return max(streamed, super().count_tokens())
