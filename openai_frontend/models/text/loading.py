"""Loads the tokenizer that a checkpoint means, as a transformers object, under any supported transformers.

transformers picks a tokenizer class by name, and some classes rebuild the pipeline in their own way. So
what it loads is compared with the folder's tokenizer.json, and the file wins where they differ.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from engine.files import read_json_object
from openai_frontend.errors import StartupError
from openai_frontend.models.text import tekken
from openai_frontend.models.text.ranks import from_tiktoken_class
from openai_frontend.models.text.reference import STAGES, agrees, read_reference
from openai_frontend.models.text.samples import samples

logger = logging.getLogger(__name__)

_SMALLEST_VOCABULARY = 32

# Warnings of transformers that are no use here: torch is hidden on purpose, and the rest is checked below.
_NOISE = ("Models won't be available", "The tokenizer class you load", "incorrect regex pattern")


def hide_torch() -> None:
    """Make torch look uninstalled to this process, since transformers imports it wherever it finds it.

    Call this before transformers is imported. Spawned children are not affected. Once either library
    is loaded it is too late, and nothing is done.
    """
    modules: dict[str, Any] = sys.modules
    if "transformers" not in modules and "torch" not in modules:
        modules.update(torch=None, torchvision=None, torchaudio=None)


def load_pretrained(folder: str, trust_remote_code: bool) -> Any:
    if not Path(folder).is_dir():
        raise StartupError(f"Cannot load a tokenizer: {folder} is not a folder.")
    try:
        with _quiet():
            hf = _load(Path(folder), trust_remote_code)
            _check_vocabulary(hf)
    except Exception as error:
        raise unusable(folder, error) from error
    return hf


def unusable(folder: str, error: Exception) -> StartupError:
    if _needs_trust(error):
        advice = "it runs code of its own. If you trust that code, pass --trust-remote-code."
    else:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if not isinstance(error, ValueError | StartupError):
            reason = f"{type(error).__name__}: {reason}"
        advice = f"{reason}. Check its files, or name another with --tokenizer."
    return StartupError(f"Cannot load the tokenizer in {folder}: {advice}")


def _load(folder: Path, trust_remote_code: bool) -> Any:
    config = read_json_object(folder / "tokenizer_config.json", missing_ok=True)
    if not (folder / "tokenizer.json").is_file():
        if (folder / tekken.FILE).is_file():
            return tekken.load_tokenizer(folder)
        hf = _load_named_class(folder, config, trust_remote_code)
        return from_tiktoken_class(hf) or hf

    reference = read_reference(folder, config)
    try:
        hf = _load_named_class(folder, config, trust_remote_code)
    except Exception as error:
        if _needs_trust(error):
            raise
        logger.info("Using tokenizer.json as it is, since its class does not load: %r", error)
        return _load_reference(folder, config, reference, {})

    # A class that comes with the checkpoint overrides its tokenizer.json.
    if type(hf).__module__.startswith("transformers_modules."):
        return hf
    added_tokens = [token.content for token in reference.get_added_tokens_decoder().values()]
    try:
        if agrees(hf, reference, samples(added_tokens)):
            return hf
    except ValueError as error:  # Code Llama's class refuses a text that has <FILL_ME> twice.
        logger.info("%s cannot encode every text: %s", type(hf).__name__, error)
    logger.info("Using tokenizer.json as it is, since %s tokenizes differently", type(hf).__name__)
    return _load_reference(folder, config, reference, _class_settings(hf, reference))


def _load_named_class(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PretrainedConfig

    options: dict[str, Any] = {}
    if config.get("tokenizer_class") or config.get("auto_map"):
        # Otherwise transformers reads config.json too. It fails on many that are newer than itself, and
        # for some model types it passes over the checkpoint's own tokenizer code.
        options["config"] = PretrainedConfig()
    if trust_remote_code:
        _restore_moved_function()
    hf = AutoTokenizer.from_pretrained(
        str(folder), trust_remote_code=trust_remote_code, local_files_only=True, **options
    )
    if type(hf).__name__.startswith("MistralCommon"):
        # transformers prefers this class wherever mistral-common is installed, as it is beside TensorRT-LLM.
        raise ValueError("mistral-common's tokenizer cannot encode a rendered chat template")
    return hf


def _restore_moved_function() -> None:
    """Kimi K2's code imports `bytes_to_unicode` from a module that lost it in transformers 5."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    old_home = import_module("transformers.models.gpt2.tokenization_gpt2")
    vars(old_home).setdefault("bytes_to_unicode", bytes_to_unicode)


def _class_settings(hf: Any, reference: Any) -> dict[str, Any]:
    """What a tokenizer class supplies where the config is silent, such as GPT-2's EOS and BERT's type ids."""
    settings = {"model_input_names": hf.model_input_names}
    for name in ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token"):
        token = hf.special_tokens_map.get(name)
        if token and reference.token_to_id(token) is not None:
            settings[name] = token
    return settings


def _load_reference(folder: Path, config: dict[str, Any], reference: Any, settings: dict[str, Any]) -> Any:
    """Load tokenizer.json into transformers' generic class, with the config's tokens and template."""
    import transformers

    extra_tokens = config.get("extra_special_tokens")
    if isinstance(extra_tokens, list) and transformers.__version__.startswith("4."):
        # transformers 5 saves this list under a key where transformers 4 expects a mapping.
        settings = {**settings, "extra_special_tokens": {}, "additional_special_tokens": extra_tokens}
    hf = transformers.PreTrainedTokenizerFast.from_pretrained(
        str(folder), trust_remote_code=False, local_files_only=True, **settings
    )
    for stage in STAGES:
        setattr(hf.backend_tokenizer, stage, getattr(reference, stage))
    # Added tokens are left out of this check, because the config may rightly change how they match.
    if not agrees(hf, reference, samples([])):
        raise ValueError("transformers gives other ids or text than its tokenizer.json")
    return hf


def _check_vocabulary(hf: Any) -> None:
    ids = hf.encode("a cat", add_special_tokens=False, verbose=False)
    # Given a config.json alone, transformers 5 builds a tokenizer that knows only its special tokens.
    if set(ids) <= set(hf.all_special_ids) or len(hf) < _SMALLEST_VOCABULARY:
        raise ValueError("it holds no vocabulary")

    # A byte-level vocabulary spells a space as "Ġ". A pipeline of another kind loses every space with it,
    # and transformers 5 has saved such pipelines into fine-tuned checkpoints.
    pieces = ["Ġa", "Ġt"]
    piece_ids = hf.convert_tokens_to_ids(pieces)
    if None in piece_ids or hf.unk_token_id in piece_ids:
        return
    if "a cat" not in hf.convert_tokens_to_string(hf.convert_ids_to_tokens(ids)):
        raise ValueError("its vocabulary is byte-level and its pipeline is not, so it would lose every space")


def _needs_trust(error: Exception) -> bool:
    return "trust_remote_code" in str(error)


@contextmanager
def _quiet() -> Iterator[None]:
    def is_useful(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return not any(noise in message for noise in _NOISE)

    modules = ("", ".tokenization_utils_base", ".tokenization_utils_tokenizers")
    loggers = [logging.getLogger(f"transformers{module}") for module in modules]
    for each in loggers:
        each.addFilter(is_useful)
    try:
        yield
    finally:
        for each in loggers:
            each.removeFilter(is_useful)
