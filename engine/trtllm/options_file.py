"""Reading trtllm-serve's options file, whose keys are keywords of the `LLM` constructor."""

from __future__ import annotations

from typing import Any

from engine.errors import StartupError
from engine.files import read_yaml


def read_options_file(path: str) -> dict[str, Any]:
    """An empty file sets nothing."""
    options = read_yaml(path)
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise StartupError(f'{path} must hold "name: value" lines, such as "max_batch_size: 64".')
    for key in options:
        if not (isinstance(key, str) and key.isidentifier()):
            raise StartupError(
                f"{path}: {key!r} is no option's name. Names use underscores, and indents use plain spaces."
            )
    # The frontend reads these two itself, so it must be told them.
    for name, place in (("model", "as MODEL"), ("tokenizer", "with --tokenizer")):
        if name in options:
            raise StartupError(f"{path}: remove {name}, and give it {place}.")
    return options
