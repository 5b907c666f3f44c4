"""The steps of `verify`: run the engine, close it, get the right answers, and compare."""

from __future__ import annotations

import argparse
import asyncio
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from engine.errors import EngineError, StartupError, missing_extra
from engine.load import load_engine
from engine.protocol import Engine, Request, Sampling, Step
from openai_frontend.models.files import model_folder
from openai_frontend.models.loading import ModelFiles, plan_model
from openai_frontend.settings.command_line import read_model_settings
from openai_frontend.settings.model import ModelSettings
from openai_frontend.verify import files
from openai_frontend.verify.answers import Answer, built_in_prompts, prompt_ids
from openai_frontend.verify.compare import TOLERANCES, Judge, Tolerance, Verdict
from openai_frontend.verify.report import Report

MAX_TOKENS = 32
RIVALS = 5  # alternatives to compare at each position
SLACK = 4  # tokens beyond an expected text, which the model may spell in more than the tokenizer does


def verify(args: argparse.Namespace) -> int:
    _check_flags(args)
    settings = read_model_settings(args, os.environ)
    with _output_to_stderr():
        report = _verify(args, settings)
    if report is None:
        return 0
    print(report.as_json() if args.json else report.as_table())
    return 0 if report.passed else 1


def _verify(args: argparse.Namespace, settings: ModelSettings) -> Report | None:
    # What can be refused is refused before the engine's long start.
    known, known_dtype = files.read_expectations(args.expect) if args.expect else ([], "float32")
    prompts = files.read_prompts(args.prompts) if args.prompts else []
    plan = plan_model(settings)
    if plan.config.task != "generate":
        raise StartupError(
            f"verify checks models that generate, and {settings.model} is one to {plan.config.task}."
        )
    reference = None if args.expect or args.write_expect else _find_reference(args.reference, settings)
    limit = args.max_tokens or MAX_TOKENS
    questions = [(answer.prompt, _length(answer, plan)) for answer in known] or [
        (prompt, limit) for prompt in prompts or built_in_prompts(plan.tokenizer)
    ]
    answers = _run_engine(plan, questions)

    dtype: str = "bfloat16" if settings.dtype == "auto" else settings.dtype
    if args.write_expect:
        files.write_expectations(args.write_expect, answers, dtype)
        print(f"Wrote {len(answers)} answers to {args.write_expect}. They were not checked.", file=sys.stderr)
        return None
    dtype = max(dtype, known_dtype, key=lambda name: TOLERANCES[name].largest)
    tolerance = TOLERANCES[dtype] if args.tolerance is None else Tolerance.of(args.tolerance)
    judge = Judge(plan.tokenizer, tolerance)
    if reference:
        against = f"{reference[0]} in transformers, in float32"
        verdicts = _against_reference(plan, reference[1], judge, answers, limit)
    else:
        against, verdicts = args.expect, list(map(judge.compare, answers, known))
    notes = _notes(answers, known, guessed_dtype=settings.dtype == "auto" and args.tolerance is None)
    return Report(settings.model, plan.config.kind, against, dtype, tolerance, notes, verdicts)


def _check_flags(args: argparse.Namespace) -> None:
    if args.expect and (args.prompts or args.max_tokens is not None):
        raise StartupError(
            "--expect's file sets the prompts and their lengths. Drop --prompts and --max-tokens."
        )
    if args.max_tokens is not None and args.max_tokens < 1:
        raise StartupError("--max-tokens must be at least 1.")
    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise StartupError("--tolerance must be a number from 0 up.")
    if args.write_expect and not Path(args.write_expect).parent.is_dir():
        raise StartupError(f"Cannot write {args.write_expect}: its folder does not exist.")


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Engines print from C++ and from their workers, and standard output is for the report alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _find_reference(named: str | None, settings: ModelSettings) -> tuple[str, Path]:
    if find_spec("torch") is None:
        raise missing_extra("The reference needs PyTorch, which", "embedded")
    # With a tokenizer beside it, the triton engine's MODEL is only a name on the server.
    name = named or (settings.tokenizer if settings.engine == "triton" else None) or settings.model
    revision = None if named else settings.revision
    return name, model_folder(name, revision=revision, weights=True, code=settings.trust_remote_code)


def _length(answer: Answer, plan: ModelFiles) -> int:
    return len(answer.token_ids) or len(plan.tokenizer.encode(answer.text, False)) + SLACK


def _run_engine(plan: ModelFiles, questions: list[tuple[str, int]]) -> list[Answer]:
    """All at once, as a server would, since batching is where engines go wrong."""
    engine = load_engine(plan.config, plan.tokenizer.hf)

    async def run() -> list[Answer]:
        places = asyncio.Semaphore(engine.description.max_batch_size)

        async def ask(prompt: str, request: Request) -> Answer:
            async with places:
                return await _answer(engine, plan, prompt, request)

        try:
            requests = [(prompt, _request(engine, plan, prompt, limit)) for prompt, limit in questions]
            return await asyncio.gather(*(ask(prompt, request) for prompt, request in requests))
        except EngineError as error:
            raise StartupError(f"The engine failed a prompt: {error}") from error
        finally:
            await engine.close()

    return asyncio.run(run())


def _request(engine: Engine, plan: ModelFiles, prompt: str, limit: int) -> Request:
    description, ids = engine.description, prompt_ids(prompt, plan.tokenizer)
    room = min(description.context_length - limit, description.max_prompt_tokens or len(ids))
    if not 0 < len(ids) <= room:
        raise StartupError(
            f"The prompt {prompt[:30]!r} has {len(ids)} tokens, and with {limit} to generate there is "
            f"room for {max(room, 0)}. Shorten it with --prompts, or raise --max-model-len."
        )
    sampling = Sampling(
        limit,
        temperature=0.0,
        logprobs=min(RIVALS, description.max_logprobs) if "logprobs" in description.features else None,
        prompt_logprobs=0 if "prompt_logprobs" in description.features else None,
        eos_token_ids=plan.eos_token_ids,
    )
    text = plan.tokenizer.without_start(prompt) if description.text_level else None
    return Request(ids, sampling, prompt_text=text)


async def _answer(engine: Engine, plan: ModelFiles, prompt: str, request: Request) -> Answer:
    with engine.generate(request) as stream:
        steps: list[Step] = [step async for step in stream]
    ids = [token for step in steps for token in step.token_ids]
    scores = [entry for step in steps for entry in step.logprobs or ()]
    prompt_scores = [entry.logprob for step in steps for entry in step.prompt_logprobs or ()]
    # A missing score must not pass for an engine that has none.
    if request.sampling.logprobs is not None and len(scores) != len(ids):
        raise EngineError(f"it gave {len(scores)} logprobs for {len(ids)} tokens.")
    if request.sampling.prompt_logprobs is not None and len(prompt_scores) != len(request.prompt_ids) - 1:
        raise EngineError(
            f"it gave {len(prompt_scores)} logprobs for a prompt of {len(request.prompt_ids)} tokens."
        )
    return Answer(
        prompt,
        "".join(step.text for step in steps) or plan.tokenizer.decode(ids),
        ids,
        [{**dict(entry.top), token: entry.logprob} for token, entry in zip(ids, scores, strict=False)],
        prompt_scores,
    )


def _against_reference(
    plan: ModelFiles, folder: Path, judge: Judge, answers: list[Answer], limit: int
) -> list[Verdict]:
    from openai_frontend.verify.reference import Reference

    gc.collect()  # the engine's weights
    reference = Reference(folder, plan.settings.trust_remote_code)
    verdicts = []
    for answer in answers:
        ids = prompt_ids(answer.prompt, plan.tokenizer)
        # The reference follows only the tokens that it is given, so it would not miss those of an early stop.
        given = answer.token_ids
        if given and (len(given) >= limit or given[-1] in plan.eos_token_ids):
            verdicts.append(judge.compare(answer, reference.along(ids, answer), followed=True))
        else:
            verdicts.append(
                judge.compare(answer, reference.alone(answer.prompt, ids, limit, plan.eos_token_ids))
            )
    return verdicts


def _notes(answers: list[Answer], known: list[Answer], *, guessed_dtype: bool) -> list[str]:
    notes = []
    if not any(answer.token_ids for answer in answers):
        notes.append("This engine gives only text, so text was compared, as far as the first divergence.")
    elif not any(answer.logprobs for answer in answers):
        notes.append("This engine gives no logprobs, so only its choice of tokens was compared.")
    if not all(answer.logprobs for answer in known):
        notes.append("Some known answers have no logprobs, so a near tie in one of them counts as a failure.")
    if guessed_dtype:
        notes.append("--dtype is auto, so the loosest tolerance applies. Name the dtype for a closer check.")
    return notes
