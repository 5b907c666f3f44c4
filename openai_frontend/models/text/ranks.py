"""Builds a fast tokenizer from a vocabulary in tiktoken's form: byte strings, ranked by merge order.

Kimi and Mistral publish their vocabularies so. A fast tokenizer can be cached by piece, keeps escaped
control tokens as text, and can be sent to an engine's process without the checkpoint's own code.
"""

import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from openai_frontend.models.text.samples import samples

logger = logging.getLogger(__name__)


def pipeline_from_ranks(ids: Mapping[bytes, int], pattern: str, added: Mapping[int, Any]) -> Any:
    """A pipeline of the tokenizers library. A token with a lower id is merged first."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = bytes_to_unicode()  # type: ignore[no-untyped-call, unused-ignore]
    vocabulary = {data.decode("latin-1").translate(alphabet): token_id for data, token_id in ids.items()}

    # tiktoken joins any two neighbours that make a token, so every such split of a token is a merge.
    merges = []
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in vocabulary and token[cut:] in vocabulary:
                merges.append((token[:cut], token[cut:]))

    # An added token keeps its id only if the vocabulary has it.
    vocabulary.update({token.content: token_id for token_id, token in added.items()})
    pipeline = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    pipeline.pre_tokenizer = byte_level_splitter(pattern)
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_tokens([added[token_id] for token_id in sorted(added)])
    return pipeline


def byte_level_splitter(pattern: str) -> Any:
    """The pre-tokenizer that splits text as tiktoken does with this pattern."""
    split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


def control_token(spelling: str) -> Any:
    return AddedToken(spelling, special=True, normalized=False)


def as_fast_tokenizer(pipeline: Any, **settings: Any) -> Any:
    """The pipeline inside transformers' generic tokenizer class."""
    import transformers

    generic_class: Any = transformers.PreTrainedTokenizerFast
    return generic_class(tokenizer_object=pipeline, **settings)


def from_tiktoken_class(hf: Any) -> Any | None:
    """A fast equivalent of a checkpoint's own tiktoken class, or None if there is no exact one."""
    encoding: Any = getattr(hf, "model", None)
    pattern = getattr(hf, "pat_str", None)
    if not hasattr(encoding, "token_byte_values") or not isinstance(pattern, str):
        return None

    ids = {data: encoding.encode_single_token(data) for data in encoding.token_byte_values()}
    added = {encoding.encode_single_token(text): control_token(text) for text in encoding.special_tokens_set}
    # The config says which of the named tokens are special. Markers of tool calls often are not.
    for token_id, token in hf.added_tokens_decoder.items():
        if token_id in added:
            added[token_id] = AddedToken(token.content, special=token.special, normalized=False)
    try:
        pipeline = pipeline_from_ranks(ids, pattern, added)
    except Exception as error:  # The two libraries' regular expressions differ a little.
        logger.info("The checkpoint's own tokenizer code is used, since it cannot be converted: %s", error)
        return None

    for text in samples([token.content for token in hf.added_tokens_decoder.values()]):
        if pipeline.encode(text).ids != hf.encode(text):
            logger.info("The checkpoint's own tokenizer code is used, since its conversion gives other ids")
            return None
    named = {name: token for name, token in hf.special_tokens_map.items() if isinstance(token, str)}
    return as_fast_tokenizer(pipeline, chat_template=hf.chat_template, **named)
