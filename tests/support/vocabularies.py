"""Small tokenizers of each kind, trained on the spot and saved as a model's folder would hold them."""

import io
import json
from pydoc_data.topics import topics

CORPUS = "\n".join(topics[name] for name in ("assignment", "class", "try")).splitlines()


def llama(folder, *, legacy):
    """SentencePiece BPE with byte fallback. The legacy kind puts a space after every added token."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    trained = json.loads(_trained(pre_tokenizers.Metaspace()).to_str())["model"]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocab = {word: number for number, word in enumerate(dict.fromkeys(words))}
    merges = list(map(tuple, trained["merges"]))
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    backend.enable_truncation(8)
    backend.enable_padding(length=16)
    return _saved(backend, folder, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def byte_level(folder, special=(), added=(), normalizer=None, **named):
    from tokenizers import decoders, pre_tokenizers

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend = _trained(pre_tokenizers.ByteLevel(add_prefix_space=False), initial_alphabet=alphabet)
    backend.decoder = decoders.ByteLevel()
    if normalizer is not None:
        backend.normalizer = normalizer
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    return _saved(backend, folder, **named)


def awkward(folder):
    """Added tokens that strip spaces, overlap, nest, stand only as words, and are normalized."""
    from tokenizers import AddedToken, normalizers

    special = [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True), "<a>", "<a><b>", "<b>", "x<c"]
    special += ["<c>", AddedToken("<w>", single_word=True), "<|end|>"]
    return byte_level(folder, special, ["\n\n", "<n>", "word"], normalizers.NFC(), eos_token="<|end|>")


def word_ends(folder):
    """BPE that marks the end of a word, so that a token's text depends on the one before it."""
    from tokenizers import decoders, pre_tokenizers

    backend = _trained(pre_tokenizers.WhitespaceSplit(), end_of_word_suffix="</w>")
    backend.decoder = decoders.BPEDecoder("</w>")
    return _saved(backend, folder, eos_token="</s>")


def python_sentencepiece(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        user_defined_symbols=["<pad>", "<::::>"],
        minloglevel=2,
        num_threads=1,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    return _configured(folder, "BertGenerationTokenizer")


def python_bytes(folder):
    return _configured(folder, "ByT5Tokenizer")


def _configured(folder, name, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, **settings}))
    return str(folder)


def _trained(pre_tokenizer, **options):
    from tokenizers import Tokenizer, models, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=600, show_progress=False, **options))
    return backend


def _saved(backend, folder, **named):
    backend.save(str(folder / "tokenizer.json"))
    return _configured(folder, "PreTrainedTokenizerFast", **named)
