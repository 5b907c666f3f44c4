"""From one of our requests to calls of `generate_async`."""

from __future__ import annotations

import random
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import RequestRejected
from engine.protocol import Description, Request, Sampling
from engine.trtllm.features import Abilities
from engine.trtllm.library import Library

MAX_LOGPROBS = 20

_NEVER = -1e30  # a bias that rules a token out, and unlike minus infinity cannot lead to NaN
_AS_GOOD_AS_ZERO = 1e-6  # a temperature or top_p; far below it, float32 overflows or rounds to 0
_GUIDE_FIELDS = {"json_schema": "json", "regex": "regex", "grammar": "grammar"}


class Submitter:
    """Used on the event loop only: results attach to the caller's loop, and the socket has no lock."""

    def __init__(
        self,
        library: Library,
        llm: Any,
        abilities: Abilities,
        description: Description,
        adapters: Mapping[str, str],
        tokenizer_eos: int | None,
    ) -> None:
        self.request_error: type[Exception] = library.api.RequestError
        self._api = library.api
        self._llm = llm
        self._abilities = abilities
        self._description = description
        # The engine caches weights by this number, so each stands for one adapter for the engine's life.
        self._adapters = {name: (number, path) for number, (name, path) in enumerate(adapters.items(), 1)}
        self._tokenizer_eos = tokenizer_eos

    def check(self, request: Request) -> None:
        """Refuse what the engine would ignore in silence, or what could harm other requests."""
        description, prompt, sampling = self._description, request.prompt_ids, request.sampling
        longest = min(
            description.max_prompt_tokens or description.context_length, description.context_length - 1
        )
        if not 0 < len(prompt) <= longest:
            raise RequestRejected(f"The prompt has {len(prompt)} tokens; this engine takes 1 to {longest}.")
        named = [*sampling.logit_bias, *sampling.ending_ids]
        if named and not 0 <= min(named) <= max(named) < description.vocab_size:
            raise RequestRejected(f"Token ids must be between 0 and {description.vocab_size - 1}.")
        if request.adapter is not None and request.adapter not in self._adapters:
            raise RequestRejected(f"There is no adapter named {request.adapter}.")
        if request.constraint and request.constraint.kind not in description.features:
            raise RequestRejected(f"This engine cannot enforce a {request.constraint.kind}.")
        if request.constraint and self.masked_tokens(request):
            raise RequestRejected("This engine cannot combine min_tokens with a constraint on the output.")

    def ending_ids(self, request: Request) -> frozenset[int]:
        ending = request.sampling.ending_ids
        if request.constraint and self._tokenizer_eos is not None:
            return ending | {self._tokenizer_eos}  # in 1.2, a grammar can end on no other
        return ending

    def end_id(self, request: Request) -> int:
        """The one ending id that the engine treats as the end of text. The others are its stop ids."""
        own, eos = request.sampling.eos_token_ids, self._tokenizer_eos
        if own and eos not in own and not (request.constraint and eos is not None):
            return own[0]
        return eos or 0

    def masked_tokens(self, request: Request) -> int:
        """How many tokens must come from a first submission that has every ending id biased away.

        The engine's own `min_tokens` holds back `end_id` only, and older releases count the prompt in it.
        """
        sampling = request.sampling
        if not sampling.min_tokens or not (ending := self.ending_ids(request)):
            return 0
        if (
            self._abilities.counts_min_tokens
            and ending == {self.end_id(request)}
            and self._heeds_eos(request)
        ):
            return 0
        return min(sampling.min_tokens, sampling.max_tokens)

    def prepare(self, request: Request, generated: Sequence[int] = ()) -> dict[str, Any]:
        """The arguments that start `request`, or that continue it after its masked tokens."""
        sampling = request.sampling
        masked = 0 if generated else self.masked_tokens(request)
        end_id, ending = self.end_id(request), self.ending_ids(request)
        fields = {
            "max_tokens": masked or sampling.max_tokens - len(generated),
            "end_id": end_id,
            "ignore_eos": not self._heeds_eos(request),
            "stop_token_ids": sorted(ending - {end_id} if self._heeds_eos(request) else ending) or None,
            "include_stop_str_in_output": True,  # or a stop id is cut from the tokens
            "detokenize": False,
            **self._choice(sampling, continued=bool(generated)),
            **self._penalties(request),
            **self._logprobs(sampling, continued=bool(generated)),
        }
        if sampling.min_tokens and ending and not masked and not generated:
            fields["min_tokens"] = sampling.min_tokens
        if bias := {**sampling.logit_bias, **dict.fromkeys(ending if masked else (), _NEVER)}:
            fields["embedding_bias"] = self._dense(bias)
        if constraint := request.constraint:
            guide = {_GUIDE_FIELDS.get(constraint.kind, constraint.kind): constraint.source}
            fields["guided_decoding"] = self._api.GuidedDecodingParams(**guide)

        arguments = {
            "inputs": [*request.prompt_ids, *generated],
            "sampling_params": self._api.SamplingParams(**fields),
            "streaming": True,
            # A prefix that comes from the cache is not scored again.
            "cache_salt": uuid.uuid4().hex if "prompt_logprobs" in fields else request.cache_salt or None,
        }
        if request.adapter is not None:
            arguments["lora_request"] = self._api.LoRARequest(
                request.adapter, *self._adapters[request.adapter]
            )
        return arguments

    def submit(self, arguments: Mapping[str, Any]) -> Any:
        return self._llm.generate_async(**arguments)

    def _heeds_eos(self, request: Request) -> bool:
        return not request.sampling.ignore_eos and self.end_id(request) in self.ending_ids(request)

    def _choice(self, sampling: Sampling, continued: bool) -> dict[str, Any]:
        if min(sampling.temperature, sampling.top_p) <= _AS_GOOD_AS_ZERO or sampling.top_k == 1:
            return {"temperature": 0.0, "top_k": 1}  # a top_p of 0 would fail
        # With none of these three given, the engine would be greedy.
        fields: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k if sampling.top_k < self._description.vocab_size else 0,
        }
        if sampling.min_p and "min_p" in self._description.features:
            fields["min_p"] = sampling.min_p
        if sampling.seed is not None:
            fields["seed"] = sampling.seed ^ continued  # a continuation must not draw the same numbers again
        elif self._abilities.needs_seed:
            fields["seed"] = random.getrandbits(63)
        return fields

    def _penalties(self, request: Request) -> dict[str, Any]:
        sampling, features = request.sampling, self._description.features
        fields: dict[str, Any] = {}
        if sampling.repetition_penalty != 1 and "repetition_penalty" in features:
            fields["repetition_penalty"] = sampling.repetition_penalty
        if (sampling.presence_penalty or sampling.frequency_penalty) and "presence_penalty" in features:
            fields["presence_penalty"] = sampling.presence_penalty
            fields["frequency_penalty"] = sampling.frequency_penalty
            fields["prompt_ignore_length"] = len(request.prompt_ids)
        return fields

    def _logprobs(self, sampling: Sampling, continued: bool) -> dict[str, Any]:
        fields = {}
        if sampling.logprobs is not None:  # on some releases a count of 0 returns nothing
            fields["logprobs"] = (
                max(1, sampling.logprobs) if self._abilities.scores_every_token else MAX_LOGPROBS
            )
        if sampling.prompt_logprobs is not None and not continued:
            fields["prompt_logprobs"] = max(1, sampling.prompt_logprobs)
        return fields

    def _dense(self, bias: Mapping[int, float]) -> Any:
        """As wide as the logits, or every running request fails. An array converts faster than a list."""
        import numpy as np

        vector = np.zeros(self._description.vocab_size, np.float32)
        vector[list(bias)] = list(bias.values())
        return vector
