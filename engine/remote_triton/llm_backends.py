"""The Python backends that take text and say why they finished: TensorRT-LLM's LLM API, and vLLM."""

from __future__ import annotations

import json

from engine.protocol import Feature, Request, Sampling
from engine.remote_triton.backend import (
    DROPS_SPECIAL_TOKENS,
    Backend,
    Reader,
    TextReader,
    is_greedy,
    temperature_and_filters,
)
from engine.remote_triton.model import Values

# vLLM's sampling parameters that mean what our fields of the same name do.
VLLM_OPTIONS: tuple[Feature, ...] = (
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
)


class LlmApi(Backend):
    kind = "TensorRT-LLM's LLM API backend"
    signature_inputs = frozenset({"text_input", "sampling_param_max_tokens"})
    outputs = ("text_output", "finish_reason")

    def features(self) -> frozenset[Feature]:
        # The model has inputs for a seed and penalties too. They are not offered, because some releases
        # ignore them, and the server does not say which release it runs.
        return self.features_with_inputs(
            {"top_k": ("sampling_param_top_k",), "top_p": ("sampling_param_top_p",)}
        )

    def values(self, request: Request) -> Values:
        temperature, top_k, top_p = temperature_and_filters(request.sampling)
        return {
            "text_input": request.prompt_text,
            "streaming": self.streams,
            "sampling_param_max_tokens": request.sampling.max_tokens,
            "sampling_param_temperature": temperature,
            "sampling_param_top_k": top_k,
            "sampling_param_top_p": top_p,
            "sampling_param_exclude_input_from_output": True,
            "return_finish_reason": True,
        }

    def reader(self, request: Request) -> Reader:
        return TextReader(self, request, cumulative=True)

    def caveats(self) -> list[str]:
        return [*super().caveats(), DROPS_SPECIAL_TOKENS]


class Vllm(Backend):
    kind = "the vLLM backend"
    signature_inputs = frozenset({"text_input", "sampling_parameters"})
    outputs = ("text_output", "finish_reason")

    def features(self) -> frozenset[Feature]:
        return frozenset((*VLLM_OPTIONS, "stop_token_ids"))

    def values(self, request: Request) -> Values:
        sampling = request.sampling
        defaults = Sampling(max_tokens=1)
        options: dict[str, object] = {}
        for name in VLLM_OPTIONS:
            if getattr(sampling, name) != getattr(defaults, name):
                options[name] = getattr(sampling, name)
        options |= {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        if is_greedy(sampling):  # vLLM refuses a top_p of 0.
            options |= {"temperature": 0.0, "top_p": 1.0}
        if sampling.ending_ids:
            options["stop_token_ids"] = sorted(sampling.ending_ids)
        return {
            "text_input": request.prompt_text,
            "stream": self.streams,
            "sampling_parameters": json.dumps(options),
            "exclude_input_in_output": True,
            "return_finish_reason": True,
        }

    def reader(self, request: Request) -> Reader:
        return TextReader(self, request, cumulative=False)

    def echoes(self) -> bool:
        return "exclude_input_in_output" not in self.model.inputs
