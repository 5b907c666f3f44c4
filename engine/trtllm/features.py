"""What the installed release honours. It accepts every sampling field and silently ignores some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

from packaging.version import Version

from engine.protocol import ConstraintKind, Feature
from engine.trtllm.library import Library
from engine.trtllm.options import LlmOptions

# The default sampler gained these one by one during the 1.3 pre-releases. Each is the first release that is
# known to have its feature. For an earlier one, refusing is better than ignoring.
HAS_PENALTIES_AND_MIN_P = Version("1.3.0rc26")
HAS_PROMPT_LOGPROBS = Version("1.3.0rc26")
HAS_SEEDS = Version("1.3.0rc29")

CONSTRAINT_KINDS: tuple[Feature, ...] = get_args(ConstraintKind)
_PENALTIES: tuple[Feature, ...] = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_LOGPROBS: tuple[Feature, ...] = ("logprobs", "prompt_logprobs")
_FILE = "the file given to --extra-llm-api-options"


@dataclass(frozen=True, slots=True)
class Abilities:
    remedies: Mapping[Feature, str]  # for each missing feature, the option or release that provides it
    scores_every_token: bool  # If not, a token has a logprob only if it is among the top ones asked for.
    counts_min_tokens: bool  # If not, the prompt may count towards `min_tokens`.
    needs_seed: bool  # If so, every request without a seed draws the same random numbers.

    @property
    def features(self) -> frozenset[Feature]:
        return frozenset(get_args(Feature)).difference(self.remedies)


def detect(library: Library, options: LlmOptions) -> Abilities:
    cpp_sampler = options.prebuilt or options.limits.sampler_type == "TRTLLMSampler"
    scores_every_token = "logprobs_mode" in library.sampling_fields  # One upstream change brought both.

    remedies = _missing_constraints(options)
    if not scores_every_token:
        remedies["prompt_logprobs"] = _newer_release(HAS_PROMPT_LOGPROBS, library)
    if "prompt_ignore_length" not in library.sampling_fields:
        # Without that field, these two penalties would count the prompt.
        remedies["presence_penalty"] = _newer_release(HAS_PENALTIES_AND_MIN_P, library)
        remedies["frequency_penalty"] = remedies["presence_penalty"]
    if cpp_sampler:
        remedies |= _missing_from_cpp_sampler(options, scores_every_token)
    else:
        remedies = _missing_from_default_sampler(library) | remedies
    if options.limits.speculative_config is not None:
        # Each speculative mode has a sampler of its own, which leaves out some of these.
        lost: tuple[Feature, ...] = ("logit_bias", "min_tokens", "seed", "min_p", *_PENALTIES, *_LOGPROBS)
        for feature in lost:
            remedy = f"Speculative decoding rules it out: remove speculative_config from {_FILE}."
            remedies[feature] = f"{remedy} {remedies.get(feature, '')}".strip()

    # The default sampler stopped counting the prompt in `min_tokens` before it gained the penalties.
    counts_min_tokens = cpp_sampler or library.version >= HAS_PENALTIES_AND_MIN_P
    return Abilities(remedies, scores_every_token, counts_min_tokens, needs_seed=cpp_sampler)


def _missing_constraints(options: LlmOptions) -> dict[Feature, str]:
    remedy = f'Set "guided_decoding_backend: xgrammar" in {_FILE}.'
    if options.limits.guided_decoding_backend is None:
        return dict.fromkeys(CONSTRAINT_KINDS, remedy)
    if options.limits.guided_decoding_backend == "llguidance":
        # The engine gives llguidance no structural tags, and its grammars are Lark where ours are EBNF.
        return {"grammar": remedy, "structural_tag": remedy}
    return {}


def _missing_from_default_sampler(library: Library) -> dict[Feature, str]:
    first_releases: dict[Feature, Version] = {"seed": HAS_SEEDS, "min_p": HAS_PENALTIES_AND_MIN_P}
    first_releases |= dict.fromkeys(_PENALTIES, HAS_PENALTIES_AND_MIN_P)
    remedies = {}
    for feature, release in first_releases.items():
        if library.version >= release:
            continue
        remedies[feature] = _newer_release(release, library)
        if library.is_1_2:
            remedies[feature] += f' On this one, set "sampler_type: TRTLLMSampler" in {_FILE}.'
    return remedies


def _missing_from_cpp_sampler(options: LlmOptions, scores_every_token: bool) -> dict[Feature, str]:
    """That sampler gives no alternatives, and aborting a stream with logprobs can crash a prebuilt engine."""
    if options.prebuilt:
        remedy = "Serve the checkpoint that this TensorRT engine was built from."
    else:
        remedy = f"Remove sampler_type from {_FILE}."
    if scores_every_token:
        return dict.fromkeys(_LOGPROBS, remedy)
    return {
        "logprobs": remedy,
        "prompt_logprobs": f"{remedy} It also needs TensorRT-LLM {HAS_PROMPT_LOGPROBS} or later.",
    }


def _newer_release(release: Version, library: Library) -> str:
    return f"TensorRT-LLM {release} and later have it, and this server runs {library.version}."
