"""The files that users give: prompts, and known answers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from engine.files import parse_json, read_json, read_json_lines, read_lines, read_text
from openai_frontend.errors import StartupError
from openai_frontend.verify.answers import GreedyAnswer

VERSION = 1
MAX_FILE_BYTES = 64 * 2**20

TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _KnownAnswer(_Strict):
    prompt: Annotated[str, Field(min_length=1)]
    text: str = ""
    token_ids: list[TokenId] = []
    logprobs: list[dict[TokenId, float]] = []
    prompt_logprobs: list[float] = []

    @model_validator(mode="after")
    def _can_be_checked(self) -> _KnownAnswer:
        if not self.token_ids and not self.text.strip():
            raise ValueError("give the text that must follow the prompt, or token_ids")
        if self.logprobs and len(self.logprobs) != len(self.token_ids):
            raise ValueError("logprobs must have one entry for each of token_ids")
        for token, logprobs in zip(self.token_ids, self.logprobs, strict=False):
            if token not in logprobs:
                raise ValueError("each entry of logprobs must score its token")
        return self


class _Expectations(_Strict):
    version: Literal[1]
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    answers: Annotated[list[_KnownAnswer], Field(min_length=1)]


def read_prompts(path: str) -> list[str]:
    prompts = []
    for place, entry in _prompt_entries(path):
        prompt = entry
        if isinstance(entry, dict):
            prompt = entry.get("prompt")
        if not isinstance(prompt, str) or not prompt:
            raise StartupError(f'{path}, {place}: expected a string, or an object with a "prompt".')
        prompts.append(prompt)
    if not prompts:
        raise StartupError(f"{path} holds no prompts.")
    return prompts


def _prompt_entries(path: str) -> Iterator[tuple[str, Any]]:
    """Each entry of a prompts file, after the words that tell a user where it is."""
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        content = read_json(path, unique_keys=True, max_bytes=MAX_FILE_BYTES)
        if not isinstance(content, list):
            raise StartupError(f"{path} must hold a list of prompts.")
        for number, entry in enumerate(content, 1):
            yield f"item {number}", entry
    elif suffix in (".jsonl", ".ndjson"):
        for number, entry in read_json_lines(path, unique_keys=True, max_bytes=MAX_FILE_BYTES):
            yield f"line {number}", entry
    else:
        for number, line in read_lines(path, max_bytes=MAX_FILE_BYTES):
            yield f"line {number}", line


def read_expectations(path: str) -> tuple[list[GreedyAnswer], str]:
    """The known answers, and the dtype of the engine that gave them."""
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    content = parse_json(text, path, unique_keys=True)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise StartupError(
            f'{path} must be an object with "version": {VERSION}, as --write-expect writes it.'
        )
    try:
        # Strict validation reads keys such as "42" as token ids only when it is given JSON text.
        expectations = _Expectations.model_validate_json(text)
    except ValidationError as error:
        raise StartupError(f"{path}, {_first_problem(error)}.") from error
    answers = [GreedyAnswer(**known.model_dump()) for known in expectations.answers]
    return answers, expectations.dtype


def write_expectations(path: str, answers: list[GreedyAnswer], dtype: str) -> None:
    """One answer a line, so that a change shows as a short diff."""
    try:
        known_answers = [_KnownAnswer(**asdict(answer)) for answer in answers]
    except ValidationError as error:
        raise StartupError(f"The engine's answers are not fit to record: {_first_problem(error)}.") from error
    lines = ",\n".join(known.model_dump_json(exclude_defaults=True) for known in known_answers)
    text = f'{{"version": {VERSION}, "dtype": "{dtype}", "answers": [\n{lines}\n]}}\n'
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from error


def _first_problem(error: ValidationError) -> str:
    """For example: "answers[0].text: Input should be a valid string"."""
    first = error.errors()[0]
    place = ""
    for part in first["loc"]:
        if isinstance(part, int):
            place += f"[{part}]"
        else:
            place += f".{part}"
    problem = first["msg"].removeprefix("Value error, ")
    return f"{place.lstrip('.') or 'the top'}: {problem}"
