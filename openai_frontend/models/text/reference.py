"""The tokenizer that a checkpoint means: its tokenizer.json, with the changes that its config asks for.

Each version of transformers applies a different part of those changes, so they are applied here.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

from engine.files import read_json_object
from openai_frontend.models.text import tekken
from openai_frontend.models.text.ranks import byte_level_splitter

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")  # a pipeline without its vocabulary

# For these classes, `add_bos_token` and `add_eos_token` in the config replace the file's post-processor.
_CLASSES_WITH_BOS_FLAG = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")

# Keys of the config, and the settings of BERT's normalizer that they stand for.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_reference(folder: Path, config: Mapping[str, Any]) -> Any:
    """A pipeline of the tokenizers library. `config` is the content of tokenizer_config.json."""
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    reference.encode_special_tokens = bool(config.get("split_special_tokens"))

    if isinstance(reference.normalizer, normalizers.BertNormalizer):
        for key, setting in _BERT_SETTINGS.items():
            if config.get(key) is not None:
                setattr(reference.normalizer, setting, config[key])
    if config.get("add_prefix_space") is not None:
        _set_prefix_space(reference, bool(config["add_prefix_space"]))
    if str(config.get("tokenizer_class")).startswith(_CLASSES_WITH_BOS_FLAG):
        _set_bos_and_eos(reference, folder, config)
    _mend_mistral_pattern(reference, folder, config)
    return reference


def agrees(hf: Any, reference: Any, texts: Iterable[str]) -> bool:
    """Whether transformers' tokenizer gives the reference's ids for the texts, and its text for those ids."""
    backend = getattr(hf, "backend_tokenizer", None)
    for text in texts:
        for add_special_tokens in (True, False):
            ids = reference.encode(text, add_special_tokens=add_special_tokens).ids
            if hf.encode(text, add_special_tokens=add_special_tokens, verbose=False) != ids:
                return False
        expected = reference.decode(ids, skip_special_tokens=False)
        if hf.convert_tokens_to_string(hf.convert_ids_to_tokens(ids)) != expected:
            return False
        # Two patterns may split a text differently and still give the same ids for it, by chance.
        if backend is not None and _words(backend, text) != _words(reference, text):
            return False
    return True


def _words(pipeline: Any, text: str) -> list[str]:
    """The parts into which a pipeline splits a text before it looks at the vocabulary."""
    if pipeline.normalizer is not None:
        text = pipeline.normalizer.normalize_str(text)
    if pipeline.pre_tokenizer is None:
        return [text]
    return [word for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)]


def _set_prefix_space(reference: Any, wanted: bool) -> None:
    """Make the pipeline put a space before a text, or not."""
    splitter = reference.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = wanted
        return

    # SentencePiece pipelines add the space in their pre-tokenizer or, in older files, in their normalizer.
    if isinstance(splitter, pre_tokenizers.Metaspace):
        adds_space = splitter.prepend_scheme != "never"
        if adds_space == wanted:
            return
        splitter.prepend_scheme = "first" if wanted else "never"
    elif not wanted and _stage_types(reference.normalizer) == ["Prepend", "Replace"]:
        reference.normalizer = normalizers.Replace(" ", "▁")
    else:
        return

    # The decoder takes that space away again.
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if wanted:
        steps.append(decoders.Strip(" ", 1, 0))
    reference.decoder = decoders.Sequence(steps)


def _stage_types(normalizer: Any) -> list[str]:
    if not isinstance(normalizer, normalizers.Sequence):
        return []
    return [stage["type"] for stage in json.loads(normalizer.__getstate__())["normalizers"]]


def _set_bos_and_eos(reference: Any, folder: Path, config: Mapping[str, Any]) -> None:
    """Obey `add_bos_token` and `add_eos_token`. Where one is unset, do as tokenizer.json does."""
    add_bos = config.get("add_bos_token")
    add_eos = config.get("add_eos_token")
    if add_bos is None and add_eos is None:
        return
    named = {**read_json_object(folder / "special_tokens_map.json", missing_ok=True), **config}
    if "bos_token" not in named:
        return
    bos = _known_token(reference, named["bos_token"])
    eos = _known_token(reference, named.get("eos_token"))
    added_by_file = reference.encode("").tokens

    if add_bos is None:
        add_bos = bos in added_by_file
    before = [bos] if bos and add_bos else []
    if add_eos is None:
        # Where BOS and EOS are one token, a file that adds it once adds it as BOS.
        add_eos = eos in added_by_file and added_by_file != before
    after = [eos] if eos and add_eos else []
    if before + after == added_by_file:
        return

    first = [*before, "$A", *after]
    second = [f"{piece}:1" for piece in (*before, "$B", *after)]
    reference.post_processor = processors.TemplateProcessing(
        single=first,
        pair=first + second,
        special_tokens=[(token, reference.token_to_id(token)) for token in {*before, *after}],
    )


def _known_token(reference: Any, entry: Any) -> str | None:
    """The spelling in a config's entry for a token, if the vocabulary has that token."""
    if isinstance(entry, dict):
        entry = entry["content"]
    if entry is None or reference.token_to_id(entry) is None:
        return None
    return str(entry)


def _mend_mistral_pattern(reference: Any, folder: Path, config: Mapping[str, Any]) -> None:
    """Some of Mistral's tokenizer.json files were converted with another model's pattern for splitting."""
    if not isinstance(reference.decoder, decoders.ByteLevel) or reference.token_to_id("[INST]") is None:
        return
    if (folder / tekken.FILE).is_file():
        pattern = read_json_object(folder / tekken.FILE)["config"]["pattern"]
    elif config.get("fix_mistral_regex"):
        pattern = tekken.USUAL_PATTERN
    else:
        return
    reference.pre_tokenizer = byte_level_splitter(pattern)
