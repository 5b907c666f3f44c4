"""Reads tekken.json, the tokenizer file of Mistral's own checkpoint format."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import processors

from engine.files import read_json_object
from openai_frontend.models.text.ranks import as_fast_tokenizer, control_token, pipeline_from_ranks

FILE = "tekken.json"

# How Tekken vocabularies split text: into words by their case, single digits, punctuation and spaces.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
USUAL_PATTERN = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# Files up to version 7 may leave out their control tokens, which are then these, in the order of their ids.
_EARLY_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def load_tokenizer(folder: Path) -> Any:
    """A fast tokenizer of transformers. Control tokens take the first ids, and ordinary tokens follow."""
    tekken = read_json_object(folder / FILE)
    config = tekken["config"]
    control_count = config["default_num_special_tokens"]

    spellings = dict(enumerate(_EARLY_CONTROL_TOKENS))
    if tekken.get("special_tokens"):
        spellings = {entry["rank"]: entry["token_str"] for entry in tekken["special_tokens"]}
    added = {}
    for token_id in range(control_count):
        added[token_id] = control_token(spellings.get(token_id, f"<SPECIAL_{token_id}>"))

    # The file lists more tokens than the model uses.
    ids = {}
    for entry in tekken["vocab"][: config["default_vocab_size"] - control_count]:
        ids[base64.b64decode(entry["token_bytes"])] = control_count + entry["rank"]

    pipeline = pipeline_from_ranks(ids, config["pattern"], added)
    bos = ("<s>", pipeline.token_to_id("<s>"))
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    return as_fast_tokenizer(pipeline, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
