"""Reading trtllm-serve's options YAML, with one clear line for each way that it can be wrong."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from engine.errors import StartupError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_options_file(path: str) -> dict[str, Any]:
    """The file's mapping of constructor keywords. An empty file sets nothing."""
    try:
        options = yaml.load(Path(path).read_bytes(), _Loader)  # given bytes, PyYAML heeds a byte-order mark
    except OSError as error:
        raise StartupError(f"Cannot read the engine options file {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Use spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise StartupError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not text that YAML allows. Save it as UTF-8.") from error
    except ValueError as error:  # such as a date that does not exist
        raise StartupError(f"{path}: not valid YAML: {error}.") from error
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise StartupError(f'{path} must hold "name: value" lines, such as "max_batch_size: 64".')
    for key in options:
        if not (isinstance(key, str) and key.isidentifier()):
            raise StartupError(
                f"{path}: {key!r} is no option's name. Names use underscores, and indents use plain spaces."
            )
    return options
