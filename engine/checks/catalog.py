"""Every check, in the order in which it runs. The check of a feature has that feature's name."""

from __future__ import annotations

from functools import partial

from engine.checks import aborts, constraints, endings, logprobs, protocol, sampling
from engine.checks.outcome import Check
from engine.protocol import ConstraintKind, Feature


def _filter(name: Feature, *, narrow: float, narrowest: float) -> Check:
    return Check(name, partial(sampling.check_filter, name=name, narrow=narrow, narrowest=narrowest), name)


def _penalty(name: Feature, *, reward: float, penalty: float) -> Check:
    return Check(name, partial(sampling.check_penalty, name=name, reward=reward, penalty=penalty), name)


def _constraint(kind: ConstraintKind) -> Check:
    return Check(kind, partial(constraints.check_constraint_kind, kind=kind), kind)


# These send only valid requests, and leave the engine as they found it.
CHECKS = (
    Check("max_tokens", endings.check_max_tokens),
    Check("one_token_prompt", protocol.check_one_token_prompt),
    Check("temperature", sampling.check_temperature),
    Check("seed", sampling.check_seed, "seed"),
    _filter("top_k", narrow=2, narrowest=1),
    _filter("top_p", narrow=1e-4, narrowest=0.0),
    _filter("min_p", narrow=0.99, narrowest=1.0),
    _penalty("presence_penalty", reward=-2.0, penalty=2.0),
    _penalty("frequency_penalty", reward=-2.0, penalty=2.0),
    _penalty("repetition_penalty", reward=0.5, penalty=2.0),
    Check("logit_bias", sampling.check_logit_bias, "logit_bias"),
    Check("eos", endings.check_eos),
    Check("stop_token_ids", endings.check_stop_token_ids, "stop_token_ids"),
    Check("ignore_eos", endings.check_ignore_eos, "ignore_eos"),
    Check("min_tokens", endings.check_min_tokens, "min_tokens"),
    Check("logprobs", logprobs.check_logprobs, "logprobs"),
    Check("logprob_counts", logprobs.check_logprob_counts, "logprobs"),
    Check("prompt_logprobs", logprobs.check_prompt_logprobs, "prompt_logprobs"),
    _constraint("json_schema"),
    _constraint("regex"),
    _constraint("grammar"),
    _constraint("structural_tag"),
    Check("adapters", logprobs.check_adapters),
    Check("options_together", protocol.check_options_together),
    Check("abort_spares_others", aborts.check_abort_spares_others),
    Check("abort", aborts.check_abort),
)

# These are for an engine that nobody else uses: they send bad input, overfill it, and at last close it.
DISRUPTIVE_CHECKS = (
    Check("plain_data", protocol.check_plain_data),
    Check("late_reader", protocol.check_late_reader),
    Check("bad_constraint", constraints.check_bad_constraint, "regex"),
    Check("overfull_batch", protocol.check_overfull_batch),
    Check("abort_while_queued", aborts.check_abort_while_queued),
    Check("close", protocol.check_close),
)
