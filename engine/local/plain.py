"""The path for any architecture: one sequence at a time, through the model's own attention and cache."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from engine.local.families import rope_switch
from engine.local.lora import Adapters
from engine.local.sequence import Chunk

_CACHE_NAMES = ("cache", "cache_params", "state", "past_key_values")
_SHORTEST_CACHED = 4  # some convolution caches go wrong on a prompt that is shorter than their kernel


class PlainRunner:
    batched = False

    def __init__(self, model: Any, adapters: Adapters, slab_rows: int, *, splits_prompts: bool) -> None:
        self.splits_prompts = splits_prompts
        self.caches = True  # if not, every step computes the whole sequence again
        self._model, self._adapters, self._slab_rows = model, adapters, slab_rows
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._switch = rope_switch(model.config)
        self._rotaries = [
            (module, dict(vars(module)), dict(module._buffers))
            for module in model.modules()
            if "Rotary" in type(module).__name__
        ]
        adapters.hook()

    def reserve(self, blocks: int) -> None:
        """Nothing to do: the blocks only account for what the model's own caches take."""

    def run(self, chunks: list[Chunk]) -> list[Iterable[Tensor]]:
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk: Chunk) -> Iterable[Tensor]:
        sequence, start = chunk.sequence, chunk.start
        if sequence.model_cache is None or start <= self._switch < chunk.end:
            sequence.model_cache, start = None, 0
        self._adapters.select([chunk])
        self._rewind_rotaries()
        tokens = sequence.tokens[start : chunk.end]
        caches = self.caches and chunk.end >= _SHORTEST_CACHED
        hidden: list[Tensor] = []

        def keep_last_row(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0][:, : len(tokens)])
            return hidden[0][:, -1:]

        # Some recurrent layers take a lone token for a decoding step, and use what the last pass left.
        padded = tokens * 2 if chunk.end == 1 else tokens
        with self._model.get_output_embeddings().register_forward_pre_hook(keep_last_row):
            output = self._model(**self._inputs(padded, start, sequence.model_cache, caches))
        if caches:
            sequence.model_cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
            if sequence.model_cache is None:  # it keeps its state in its layers, where requests would mix
                self.caches = self.splits_prompts = False
        if not chunk.wanted:
            return []
        if chunk.wanted == 1 or not hidden:
            return [output.logits[0, : len(tokens)][-chunk.wanted :].float().cpu()]
        return self._slabs(hidden[0][:, -chunk.wanted :])

    def _inputs(self, tokens: list[int], start: int, cache: Any, caches: bool) -> dict[str, Any]:
        device = self._model.device
        inputs = {
            "input_ids": torch.tensor([tokens], device=device),
            "use_cache": caches,
            "return_dict": True,
        }
        if "cache_position" in self._parameters:
            inputs["cache_position"] = torch.arange(start, start + len(tokens), device=device)
            if cache is None and caches:  # where transformers 4 makes the caches of recurrent models
                prepared = self._model.prepare_inputs_for_generation(**inputs)
                cache = prepared.get(self._cache_name)
                inputs["cache_position"] = prepared.get("cache_position", inputs["cache_position"])
        if cache is not None and self._cache_name:
            inputs[self._cache_name] = cache
        return inputs

    def _slabs(self, hidden: Tensor) -> Iterator[Tensor]:
        """The logits of many positions, a few at a time.

        Models scale or cap their logits after the output layer, each in its own way. So each slab is put
        into that layer during a pass over one dummy token, and the model does the rest.
        """
        dummy = torch.zeros((1, 1), dtype=torch.long, device=self._model.device)
        head = self._model.get_output_embeddings()
        for rows in torch.split(hidden, self._slab_rows, dim=1):
            with head.register_forward_pre_hook(lambda *_, rows=rows: rows):
                logits = self._model(input_ids=dummy, use_cache=False, return_dict=True).logits
            yield logits[0].float().cpu()

    def _rewind_rotaries(self) -> None:
        """Dynamic RoPE remembers the longest sequence that it has seen, which may be another request's."""
        for module, attributes, buffers in self._rotaries:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(buffers)
