"""What the installed release honours. It accepts every sampling field and silently ignores some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.version import Version

from engine.protocol import Feature
from engine.trtllm.library import Library
from engine.trtllm.options import LlmOptions

# The default sampler gained seeds, min_p and penalties one by one during the 1.3 pre-releases. This is the
# first release taken to have them all; for an earlier one, refusing is better than ignoring.
COMPLETE_SAMPLER = Version("1.3.0rc29")

_CONSTRAINTS: Mapping[str | None, frozenset[Feature]] = {
    None: frozenset(),
    "xgrammar": frozenset({"json_schema", "regex", "grammar", "structural_tag"}),
    "llguidance": frozenset({"json_schema", "regex"}),  # its grammars are Lark, and ours are EBNF
}


@dataclass(frozen=True, slots=True)
class Abilities:
    features: frozenset[Feature]
    scores_every_token: bool  # otherwise a token has a logprob only if it is among the top ones asked for
    counts_min_tokens: bool  # otherwise the prompt may count towards `min_tokens`
    needs_seed: bool  # without one, every request draws the same numbers


def detect(library: Library, plan: LlmOptions) -> Abilities:
    cpp_sampler = plan.prebuilt or plan.limits.sampler_type == "TRTLLMSampler"
    complete = cpp_sampler or library.version >= COMPLETE_SAMPLER
    scores_every_token = "logprobs_mode" in library.sampling_fields  # one change brought both

    features: set[Feature] = {"top_p", "top_k", "stop_token_ids", "ignore_eos"}
    features |= _CONSTRAINTS[plan.limits.guided_decoding_backend]
    # Speculative decoding brings samplers of its own, which leave out more, each in its own way.
    if plan.limits.speculative_config is None:
        features |= {"logit_bias", "min_tokens"}
        if complete:
            features |= {"seed", "min_p", "repetition_penalty"}
        if complete and "prompt_ignore_length" in library.sampling_fields:
            features |= {"presence_penalty", "frequency_penalty"}
        # The C++ sampler gives no alternatives, and aborting a stream with logprobs can crash TensorRT.
        if not cpp_sampler:
            features.add("logprobs")
        if not cpp_sampler and scores_every_token:
            features.add("prompt_logprobs")
    return Abilities(frozenset(features), scores_every_token, complete, needs_seed=cpp_sampler)
