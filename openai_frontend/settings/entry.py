"""A value as the user wrote it, with the place where it stands, before it has a type.

Flags, environment variables and files all become entries, so one converter serves them all. Scalars stay
text until their setting is known: `revision: 1.10` and `name: no` mean what they say.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from openai_frontend.errors import StartupError


@dataclass(frozen=True)
class Entry:
    value: str | list[Entry] | dict[str, Entry] | None
    where: str  # such as "--port" or "server.yaml, line 3: port"
    folder: Path | None = None  # what relative paths start from, when that is not the working directory
    typed: Any = None  # a scalar as YAML or JSON reads it

    def mistake(self, problem: str) -> StartupError:
        return StartupError(" ".join(f"{self.where}: {problem}".splitlines()))

    def holding(self, data: Any) -> Entry:
        """Plain data, at this entry's place."""
        if isinstance(data, Mapping):
            return replace(self, value={str(key): self.holding(item) for key, item in data.items()})
        if isinstance(data, list | tuple):
            return replace(self, value=[self.holding(item) for item in data])
        return replace(self, value=None if data is None else str(data), typed=data)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        return self.typed

    def mapping(self) -> dict[str, Entry]:
        if not isinstance(self.value, dict):
            raise self.mistake("expected keys with values, as in `key: value`.")
        return self.value

    def text(self) -> str:
        if self.value is None:
            raise self.mistake("needs a value.")
        if not isinstance(self.value, str):
            raise self.mistake("expected a single value. Put text that holds [ ] { } or : in quotes.")
        return self.value


def entry_from_data(data: Any, where: str) -> Entry:
    """Plain data that has no lines: each value is placed by its key."""
    if isinstance(data, Mapping):
        return Entry({str(key): entry_from_data(item, f"{where}.{key}") for key, item in data.items()}, where)
    if isinstance(data, list | tuple):
        return Entry([entry_from_data(item, f"{where}[{index}]") for index, item in enumerate(data)], where)
    return Entry(None, where).holding(data)


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""
