"""Each grammar backend, called as TensorRT-LLM calls it, over a vocabulary of single bytes."""

import atexit
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine.constraints.check import prepare_constraint
from engine.constraints.matcher import build_matchers

END = 256
# A walk prefers bytes that close things, or that are near the edge of what is allowed.
WEIGHTS = np.full(END + 1, 0.02)
WEIGHTS[0x20:0x7F] = 0.1
WEIGHTS[list(b"abcx0123456789.-\\u{[ ")] = 2
WEIGHTS[list(b",")] = 8
WEIGHTS[[*b'"]}', END]] = 12


class DeadEnd(AssertionError):
    pass


class Backend:
    """Raises `RequestRejected` for a constraint that the server refuses."""

    def accepts(self, text):
        matcher = self.start()
        return all(self.advance(matcher, byte) for byte in text.encode()) and self.allowed(matcher)[END]

    def walk(self, rng, limit=400):
        """The bytes of a random way to the end, or None if it runs too long."""
        matcher, written = self.start(), bytearray()
        for _ in range(limit):
            weights = self.allowed(matcher) * WEIGHTS
            if not weights.any():
                raise DeadEnd(bytes(written))
            token = int(np.searchsorted(weights.cumsum(), (1 - rng.random()) * weights.sum() * 0.999999))
            if token == END:
                return bytes(written)
            assert self.advance(matcher, token), written
            written.append(token)
        return None


@cache
def _xgrammar_compiler():
    import xgrammar

    atexit.register(_xgrammar_compiler.cache_clear)  # or its bindings report a leak
    tokens = [*(f"<0x{byte:02X}>" for byte in range(END)), "</s>"]
    vocabulary = xgrammar.TokenizerInfo(tokens, xgrammar.VocabType.BYTE_FALLBACK, stop_token_ids=[END])
    return xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)


class XGrammar(Backend):
    name = "xgrammar"

    def __init__(self, constraint):
        import xgrammar

        prepared = prepare_constraint(constraint, self.name)
        compiler = _xgrammar_compiler()
        compilers = {"grammar": compiler.compile_grammar, "structural_tag": compiler.compile_structural_tag}
        self._grammar = compilers[prepared.kind](prepared.source)
        self._mask = xgrammar.allocate_token_bitmask(1, END + 1)

    def start(self):
        import xgrammar

        return xgrammar.GrammarMatcher(self._grammar)

    def advance(self, matcher, token):
        return matcher.accept_token(token)

    def allowed(self, matcher):
        matcher.fill_next_token_bitmask(self._mask, 0)
        return np.unpackbits(self._mask.numpy().view(np.uint8), count=END + 1, bitorder="little")


class LLGuidance(Backend):
    name = "llguidance"

    def __init__(self, constraint):
        prepared = prepare_constraint(constraint, self.name)
        self._tokenizer = LLTokenizer("byte")
        self._matcher = self.compile(prepared)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def compile(self, prepared):
        readers = {"json_schema": LLMatcher.grammar_from_json_schema, "regex": LLMatcher.grammar_from_regex}
        if prepared.kind not in readers:
            return Embedded.compile(self, prepared)
        return LLMatcher(self._tokenizer, readers[prepared.kind](prepared.source), log_level=0)

    def start(self):
        return self._matcher.deep_copy()

    def advance(self, matcher, token):
        return matcher.consume_token(token)

    def allowed(self, matcher):
        mask = np.unpackbits(
            np.frombuffer(matcher.compute_bitmask(), np.uint8), count=END + 1, bitorder="little"
        )
        mask[0xFF] = 0  # the start of a special token's name
        mask[END] = matcher.is_accepting()
        return mask


class Embedded(LLGuidance):
    """llguidance as the embedded engine calls it."""

    def compile(self, prepared):
        (matcher,), _ = build_matchers(prepared, self._tokenizer)
        return matcher


BACKENDS = [XGrammar, LLGuidance, Embedded]
