import os

from ._standin.profile import OLD, with_fields


@with_fields(kw_only=True)
class GuidedDecodingParams:
    def _given(self):
        names = ("json", "regex", "grammar", "json_object", "structural_tag")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


@with_fields(kw_only=True)
class SamplingParams:
    """Raises the early errors. The late ones are the worker's."""

    def __post_init__(self):
        if self.pad_id is None:
            self.pad_id = self.end_id
        self.best_of = self.best_of or self.n
        if self.temperature is not None and (self.temperature < 0 if OLD else not self.temperature >= 0):
            raise ValueError(f"require temperature >= 0, got {self.temperature}")
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise ValueError(f"require 0 <= top_p <= 1, got {self.top_p}")
        if self.top_k is not None and self.top_k < 0:
            raise ValueError(f"require top_k >= 0, got {self.top_k}")
        if not OLD and not 0 <= (self.min_p or 0) <= 1:
            raise ValueError(f"require 0 <= min_p <= 1, got {self.min_p}")
        if not OLD and max(self.logprobs or 0, self.prompt_logprobs or 0) > 100:
            raise ValueError("at most 100 logprobs")
        if self.best_of < self.n:
            raise ValueError("best_of cannot be less than n")
        if self.best_of > 1 and self._greedy and not os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"):
            raise ValueError("greedy decoding returns one sequence")
        if self.guided_decoding is not None and len(self.guided_decoding._given()) > 1:
            raise ValueError("only one guide can be used for a request")

    @property
    def _greedy(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.temperature == 0 or self.top_k == 1
