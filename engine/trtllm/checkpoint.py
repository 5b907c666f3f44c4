"""What a model folder's configuration says about how TensorRT-LLM must load it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from packaging.version import Version

from engine.errors import StartupError
from engine.trtllm.library import installed_version

# Earlier workers load config.json with remote code trusted, whatever the constructor was told. The change
# was made during the 1.3 pre-releases, and this is the first one that is known to be later than it.
HEEDS_TRUST_REMOTE_CODE = Version("1.3.0rc22")


def check_checkpoint(folder: Path, trust_remote_code: bool) -> None:
    """Raise `StartupError` if the installed release cannot load the checkpoint in `folder` as asked.

    It reads no weights, so it can be called before they are downloaded.
    """
    auto_map = read_model_config(folder).get("auto_map")
    has_config_code = isinstance(auto_map, dict) and "AutoConfig" in auto_map
    if trust_remote_code or not has_config_code:
        return
    version = installed_version()
    if version < HEEDS_TRUST_REMOTE_CODE:
        raise StartupError(
            f"This model's config.json names Python code of its own, which TensorRT-LLM {version} always "
            f"runs. Add --trust-remote-code if you trust it, or use {HEEDS_TRUST_REMOTE_CODE} or later."
        )


def read_model_config(folder: Path) -> dict[str, Any]:
    """Empty for a folder without one: some checkpoint formats have none, and the engine is the judge."""
    path = folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"Cannot read {path}: {error}.") from error
