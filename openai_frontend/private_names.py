"""A start-up check for the names that we use from other libraries and that they do not promise to keep.

Overriding a method that has been renamed, or setting an attribute that nothing reads, raises no error.
Without this check, such a release would switch one of our safeguards off in silence.
"""

from __future__ import annotations

from importlib import metadata

from openai_frontend.errors import StartupError


def require_private_names(package: str, owner: object, *names: str) -> None:
    """Raise unless a module or class has each name. An attribute that its `__init__` sets counts too."""
    for name in names:
        if not hasattr(owner, name) and not _constructor_uses(owner, name):
            raise StartupError(
                f"{package} {metadata.version(package)} is not supported: it no longer has "
                f"`{getattr(owner, '__name__', owner)}.{name}`. Install a version in the range that "
                "openai-frontend declares."
            )


def _constructor_uses(owner: object, name: str) -> bool:
    if not isinstance(owner, type):
        return False
    code = getattr(vars(owner).get("__init__"), "__code__", None)
    return code is not None and name in code.co_names
