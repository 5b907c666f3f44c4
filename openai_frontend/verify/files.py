"""The files that users give: prompts, and known answers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from openai_frontend.errors import StartupError
from openai_frontend.verify.answers import Answer

VERSION = 1
MAX_FILE_BYTES = 64 * 2**20

TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Known(_Strict):
    prompt: Annotated[str, Field(min_length=1)]
    text: str = ""
    token_ids: list[TokenId] = []
    logprobs: list[dict[TokenId, float]] = []
    prompt_logprobs: list[float] = []

    @model_validator(mode="after")
    def _can_be_checked(self) -> _Known:
        if not self.token_ids and not self.text.strip():
            raise ValueError("give the text that must follow the prompt, or token_ids")
        if self.logprobs and len(self.logprobs) != len(self.token_ids):
            raise ValueError("logprobs must have one entry for each of token_ids")
        if any(token not in scores for token, scores in zip(self.token_ids, self.logprobs, strict=False)):
            raise ValueError("each entry of logprobs must score its token")
        return self


class _Expectations(_Strict):
    version: Literal[1]
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    answers: Annotated[list[_Known], Field(min_length=1)]


def read_prompts(path: str) -> list[str]:
    prompts = []
    for where, entry in _entries(path):
        prompt = entry.get("prompt") if isinstance(entry, dict) else entry
        if not isinstance(prompt, str) or not prompt:
            raise StartupError(f'{path}, {where}: expected a string, or an object with a "prompt".')
        prompts.append(prompt)
    if not prompts:
        raise StartupError(f"{path} holds no prompts.")
    return prompts


def _entries(path: str) -> Iterator[tuple[str, Any]]:
    text, suffix = _read_text(path), Path(path).suffix.lower()
    if suffix == ".json":
        if not isinstance(content := _parse(text, path), list):
            raise StartupError(f"{path} must hold a list of prompts.")
        yield from ((f"item {number}", entry) for number, entry in enumerate(content, 1))
        return
    # Not splitlines(): a prompt may hold U+2028 and its like.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield f"line {number}", _parse(line, path, number) if suffix in (".jsonl", ".ndjson") else line


def read_expectations(path: str) -> tuple[list[Answer], str]:
    """The known answers, and the dtype of the engine that gave them."""
    text = _read_text(path)
    content = _parse(text, path)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise StartupError(
            f'{path} must be an object with "version": {VERSION}, as --write-expect writes it.'
        )
    try:
        expectations = _Expectations.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        raise StartupError(f"{path}, {where.lstrip('.') or 'the top'}: {problem}.") from error
    return [Answer(**known.model_dump()) for known in expectations.answers], expectations.dtype


def write_expectations(path: str, answers: list[Answer], dtype: str) -> None:
    """One answer a line, so that a change shows as a short diff."""
    try:
        known = [_Known(**asdict(answer)).model_dump_json(exclude_defaults=True) for answer in answers]
        lines = ",\n".join(known)
        text = f'{{"version": {VERSION}, "dtype": "{dtype}", "answers": [\n{lines}\n]}}\n'
        Path(path).write_text(text, encoding="utf-8")
    except ValidationError as error:
        raise StartupError(
            f"The engine's answers are not fit to record: {error.errors()[0]['msg']}."
        ) from error
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from error


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise StartupError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB. Use fewer prompts.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise StartupError(f"Cannot read {path}: save it as UTF-8.") from error


def _parse(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})."
        ) from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"Cannot read {path}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key[:40]!r} appears twice in one object")
        found[key] = value
    return found
