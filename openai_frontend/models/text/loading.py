"""Loads transformers' tokenizer from a folder, quietly, and without torch where no engine needs it."""

import logging
import os
import sys
from typing import Any

from openai_frontend.errors import StartupError


def hide_torch() -> None:
    """Make torch look uninstalled to this process, since transformers imports it wherever it finds it.

    Call this before transformers is imported. Spawned children are not affected. Once either library
    is loaded it is too late, and nothing is done.
    """
    modules: dict[str, Any] = sys.modules
    if "transformers" not in modules and "torch" not in modules:
        modules.update(torch=None, torchvision=None, torchaudio=None)


def load_pretrained(folder: str, trust_remote_code: bool) -> Any:
    if not os.path.isdir(folder):
        raise StartupError(f"Cannot load a tokenizer: {folder} is not a folder.")
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_news)
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
        if type(hf).__name__.startswith("MistralCommon"):
            # Chosen wherever mistral-common is installed, as it is beside TensorRT-LLM. It has no template.
            hf = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    except Exception as error:
        raise unusable(folder, error) from error
    finally:
        logger.removeFilter(_is_news)
    # Given a config.json alone, transformers 5 builds a tokenizer that knows only its special tokens.
    if (
        not set(hf.encode("a cat", add_special_tokens=False, verbose=False)) - set(hf.all_special_ids)
        or len(hf) < 32
    ):
        raise StartupError(f"{folder} holds no vocabulary. Name a model that has one with --tokenizer.")
    return hf


def unusable(folder: str, error: Exception) -> StartupError:
    return StartupError(f"Cannot load the tokenizer in {folder}: {_advice(error)}")


def _is_news(record: logging.LogRecord) -> bool:
    return "Models won't be available" not in record.getMessage()


def _advice(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it runs code of its own. If you trust that code, pass --trust-remote-code."
    reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
    return f"{reason}. Check its files, or name another with --tokenizer."
