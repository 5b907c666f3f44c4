"""One definition for a setting: its flag, its config key and its environment variable."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Option:
    """What a setting declares beside its type and its default."""

    help: str
    metavar: str | None = None  # stands for the value in --help; "BYTES" also allows units such as MiB
    aliases: tuple[str, ...] = ()  # other servers' names for it, without dashes in front
    minimum: float | None = None
    maximum: float | None = None
    path: bool = False  # a file or folder; in a config file, relative to that file


def option(default: Any, help: str, metavar: str | None = None, **rules: Any) -> Any:
    """A dataclass field `some_name` that is `--some-name`, `some_name:` and `OPENAI_FRONTEND_SOME_NAME`."""
    metadata = {"option": Option(help, metavar, **rules)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)
