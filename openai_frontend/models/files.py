"""Finding a model's files: in a folder, on the Hugging Face Hub, or offline in its cache."""

from __future__ import annotations

import errno
import sys
from http import HTTPStatus
from pathlib import Path

from engine.model_folder import is_mistral_format
from openai_frontend.errors import StartupError

METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.model.v*"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*"]
WEIGHTS = ["*.safetensors", "*.bin", "*.engine"]  # by preference: only the first kind found is fetched

# Many of Mistral's repositories hold the weights twice: in these files, and in transformers' format.
MISTRAL_FILES = "consolidated*"
MISTRAL_WEIGHTS = "consolidated*.safetensors"


def model_folder(source: str, *, revision: str | None = None, weights: bool, code: bool = False) -> Path:
    """The local folder of `source`, downloaded if need be. `weights` and `code` say what else to fetch."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartupError(f"{source} is a file. Give the folder that holds the model's config.json.")
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise StartupError(f"There is no folder {source}. Give a model's folder or its Hugging Face id.")

    patterns = list(METADATA)
    if code:
        patterns.append("*.py")
    if weights:
        return _download_with_weights(source, revision, patterns)
    return _download(source, revision, patterns)


def _download_with_weights(repository: str, revision: str | None, patterns: list[str]) -> Path:
    for pattern in WEIGHTS:
        folder = _download(repository, revision, [*patterns, pattern])
        if is_mistral_format(folder):
            folder = _download(repository, revision, [*patterns, MISTRAL_WEIGHTS], mistral_format=True)
            if any(folder.glob(MISTRAL_WEIGHTS)):
                return folder
            break
        if any(folder.glob(pattern)):
            return folder

    # When the Hub fails, its client falls back on whatever is cached. Ask again, to learn the true reason.
    from huggingface_hub import model_info

    try:
        model_info(repository, revision=revision)
    except Exception as error:
        raise StartupError(_explain(error, repository, revision)) from error
    raise StartupError(
        f"Found no safetensors or PyTorch weights for {repository}. Choose a model in transformers' format."
    )


def _download(
    repository: str, revision: str | None, patterns: list[str], *, mistral_format: bool = False
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()  # They would break up a log that a program reads.
    ignored = list(OTHER_RUNTIMES)
    if not mistral_format:
        ignored.append(MISTRAL_FILES)
    try:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
        )
    except Exception as error:  # Each major version of the Hub's client fails with its own HTTP library.
        raise StartupError(_explain(error, repository, revision)) from error
    return Path(folder)


def _explain(error: Exception, repository: str, revision: str | None) -> str:
    from huggingface_hub import errors

    status = _http_status(error)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"Cannot download {repository}: Hugging Face answered 429 Too Many Requests. "
            "Wait a few minutes, or set HF_TOKEN to get a higher rate limit."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then set HF_TOKEN to your access token."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}. Check --revision."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"The disk is too full for {repository}. Free space or move HF_HOME."
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    if is_unknown or status in (401, 403, 404):
        return (
            f"{repository} is neither a folder nor a model that Hugging Face gives you. "
            "Check the name, and set HF_TOKEN if the model is private or gated."
        )
    if status is not None:
        return f"Cannot download {repository}: Hugging Face answered with status {status}. Try again later."
    return (
        f"{repository} is not in the cache, and Hugging Face could not be reached "
        f"({type(error).__name__}). Check the network and HF_HUB_OFFLINE, or give a local folder."
    )


def _http_status(error: BaseException | None) -> int | None:
    """The status of the response behind an error, which the Hub's client may have wrapped several times."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return int(response.status_code)
        error = error.__cause__
    return None
