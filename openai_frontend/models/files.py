"""Finding a model's files: in a folder, on the Hugging Face Hub, or offline in its cache."""

from __future__ import annotations

import errno
from pathlib import Path

from openai_frontend.errors import StartupError

METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.model.v*"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*", "consolidated*"]
WEIGHTS = ["*.safetensors", "*.bin", "*.engine"]  # by preference: only the first kind found is fetched


def model_folder(source: str, *, revision: str | None = None, weights: bool, code: bool = False) -> Path:
    """The local folder of `source`, after downloading what is needed of it."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartupError(f"{source} is a file. Give the folder that holds the model's config.json.")
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise StartupError(f"There is no folder {source}. Give a model's folder or its Hugging Face id.")
    patterns = METADATA + ["*.py"] * code
    if not weights:
        return _snapshot(source, revision, patterns)
    for pattern in WEIGHTS:
        folder = _snapshot(source, revision, [*patterns, pattern])
        if any(folder.glob(pattern)):
            return folder
    raise StartupError(
        f"Found no safetensors or PyTorch weights for {source}. Choose a model in transformers' format, "
        "and be online the first time that it is served."
    )


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_RUNTIMES
            )
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then set HF_TOKEN to your access token."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{repository} has no revision {revision!r}. Check --revision.") from error
    except Exception as error:  # Each major version of the Hub's client fails with its own HTTP library.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise StartupError(
                f"The disk is too full for {repository}. Free space or move HF_HOME."
            ) from error
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        if unknown or getattr(response, "status_code", None) in (401, 403, 404):
            raise StartupError(
                f"{repository} is neither a folder nor a model that Hugging Face gives you. "
                "Check the name, and set HF_TOKEN if the model is private or gated."
            ) from error
        raise StartupError(
            f"{repository} is not in the cache, and Hugging Face could not be reached "
            f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder."
        ) from error
