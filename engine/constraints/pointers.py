"""Following a schema's `$ref`. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote


def is_local(reference: object) -> bool:
    """Whether the reference is a JSON pointer into its own schema."""
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def follow(root: Any, reference: str) -> Any:
    """What a local reference points at, or None."""
    target = root
    try:
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)]
            else:
                target = target[step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
